"""Repeat a CUDA program's launches in place: the library that is injected, and the supervisor's end of its socket."""
