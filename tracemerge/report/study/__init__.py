"""Differences and comparisons, as text, JSON, CSV, plots and pages."""
