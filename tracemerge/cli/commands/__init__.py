"""Each command parses, calls the library and prints. It imports the library only then, so that `--help` is quick."""
