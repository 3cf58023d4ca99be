"""Replay: repeat a CUDA program's launches in place, to measure each kernel's power."""
