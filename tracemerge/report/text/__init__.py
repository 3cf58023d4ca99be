"""Text for the terminal and for Markdown."""
