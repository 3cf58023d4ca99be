"""The learned prior: predict the power of a trace's kernels from similar kernels that replays have measured.

features.py   describes a kernel by its name, launch shape and duration, and by its operator's counts or GPU metrics
process.py    predicts its power from those features, as a Gaussian process
learning.py   fits that process's hyperparameters, for `tracemerge learn`

A *variant* is one kernel in one launch shape, and a *sample* is a variant that a replay measured. A variant's *load*
is its power above idle, as a share of the GPU's power cap above idle, so that it carries over between models of GPU.
That is the prior's own term, and has nothing to do with the fit's `Load`, which lists what ran under a sensor.
"""
