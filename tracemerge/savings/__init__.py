"""Predict what a change to a program would save, and advise on which to make. docs/method.md describes the model.

A merge keeps a bounded sample of the schedule (`sample`, `events`, `origins`), which `program` reads back. `model`
replays it with and without a change, through the launch `queue` and the controller of the power `cap`. The changes come
from `scaling`, for `whatif`, and from the `rules` of `advice`.
"""
