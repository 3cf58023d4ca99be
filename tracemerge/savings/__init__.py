"""Predict what a change to a program would save, and advise on which to make. docs/method.md describes the model.

A process's *schedule* is the order and times of its launches and waits. A merge stores a sample of it:

sample.py     chooses the *stretches* of the run to keep, which are whole steps where possible
events.py     lists their *events*: launches, waits, and *marks*, which divide the host's own work between those
origins.py    gives each event an *origin*: its name, and the regions, operators and modules that it lies in

A prediction simulates that sample with a change and without it. This needs no GPU, unlike `tracemerge replay`.

program.py    reads the sample back as a `Program`
queue.py      simulates the launch queue, which gives the time
overlaps.py   allows for kernels that run at once
cap.py        simulates the power cap's controller, which gives the clock and the energy
ranks.py      allows for processes that wait for one another
model.py      runs those, and finds the bounds

The changes come from scaling.py, for `whatif`, with the work that names.py finds; and from rules/, for advice.py.
"""
