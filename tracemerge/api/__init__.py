"""The calls that commands and notebooks share. Only this package joins the stages."""
