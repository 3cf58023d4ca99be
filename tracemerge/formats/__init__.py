"""What is stored or handed on outside a process. docs/reference/formats.md describes the files."""
