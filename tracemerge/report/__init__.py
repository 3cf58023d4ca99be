"""Write results and timelines as files and text."""
