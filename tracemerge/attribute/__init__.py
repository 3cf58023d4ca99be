"""Attribute one host's energy to its calls: fit each sensor's readings, and split them. No I/O."""
