"""Text tables and logs. `rows` splits lines into cells, `cells` parses those, and `table` joins both for readers."""
