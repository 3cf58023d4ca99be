"""Results and timelines in, files and text out."""
