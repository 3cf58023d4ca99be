"""Check that a log explains the power, before any energy is divided by it.

pattern.py   sets what a schedule should make the power do beside a sensor's readings
clock.py     finds how far a log's clock is from the power's, along the run
expected.py  says when the log lets the power work and jump
evidence.py  counts where one sensor's readings do otherwise
unlogged.py  estimates from those counts how much traffic is in no log
sensors.py   chooses the server's sensors, on one host and over many
verdict.py   turns their evidence into wider bounds, or into no figures
"""
