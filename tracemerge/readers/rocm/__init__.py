"""The formats of AMD's profilers, and what they have in common."""
