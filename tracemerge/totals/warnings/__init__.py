"""Warnings about one host's figures, and about the hosts as a whole."""
