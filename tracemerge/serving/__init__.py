"""Divide energy among the requests that inference servers answered. docs/method.md gives the method.

logs/        reads the clients' and servers' logs
serve.py     takes one host through these steps:
repeats.py     finds requests that are listed twice
outcomes.py    tells those that were served from those that were refused or broke off
binding.py     sorts requests and sensors into servers, by their GPUs
divide.py      takes each server through the next six, and gives a `Server` (server.py):
traffic.py       the log's times, in seconds
timing.py        estimates how long each prompt took, from how it held up the others
schedule.py      lays out prefill and decode, and divides each moment among its requests
check/           tests the schedule against the power, corrects the clock and chooses the sensors
power.py         fits the readings to the schedule
errors.py        gives each request's standard deviation
tables.py    makes the result's tables from the sum of the hosts, with the bounds that the check's verdict leaves
groups.py    sums them by label
"""
