"""Sweeps that other tools made."""
