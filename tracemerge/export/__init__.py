"""Files for programs to read: JSON, Parquet, CSV and SQLite."""
