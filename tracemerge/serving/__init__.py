"""Divide a host's energy among the requests that an inference server answered. docs/method.md gives the method.

logs/        reads the clients' and servers' logs
serve.py     takes one host through the next five
traffic.py   the log's times, in seconds
timing.py    estimates how long each prompt took, from how it held up the others
schedule.py  lays out prefill and decode, and divides each moment among its requests
power.py     fits the readings to that schedule
errors.py    gives each request's standard deviation
tables.py    sums the hosts, and gives the result's tables their bounds
"""
