"""Layouts of a document. They decide how it looks and how much of it fits, and never what it says."""
