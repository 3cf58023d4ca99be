"""One module for each command. They import the library inside the function, so that `--help` stays quick."""
