"""The calls that commands and notebooks share. They check their arguments, and leave the work to the packages below."""
