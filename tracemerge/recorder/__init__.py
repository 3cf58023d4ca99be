"""Reads sensors while a program runs. It loads nothing heavy until sampling has ended."""
