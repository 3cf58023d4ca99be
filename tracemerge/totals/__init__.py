"""Sum attributed energy into the tables of a result: first for each host (host.py), then over hosts (combine.py)."""
