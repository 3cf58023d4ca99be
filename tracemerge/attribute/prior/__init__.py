"""Say what power to expect of a trace's kernels, from what replays have shown of kernels of their kinds.

features.py   describes a kernel by its name, launch shape and duration, and by its operator's counts or GPU metrics
process.py    predicts its load from the measured kernels that are like it
learning.py   learns, from those, how much each sort of likeness counts
"""
