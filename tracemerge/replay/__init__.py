"""Replay: repeat a CUDA program's launches in place, to measure each kernel's power. docs/method.md gives the method.

run.py            starts the program with the library of inject/ injected
supervisor.py     chooses the process to measure, and ends the program if need be
target.py         takes that process through windows, in which it runs as usual, and trials
orders.py         keeps track of the trials that have been ordered
measurements.py   gathers the results, and has estimate/ plan the next trials
problems.py       words the reasons for stopping early
file.py, reader.py   write and read the file
match.py, merge.py   give a merge's fit the kernels' powers as its prior
"""
