"""Sum assigned energy into the rows of a result."""
