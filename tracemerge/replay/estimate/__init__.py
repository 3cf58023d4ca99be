"""From a replay's bursts to each kernel's power. docs/method.md gives the method.

bursts.py         reads each burst's energy off the sensor
long_bursts.py    reads how power rose within each long burst, and its tail
trials.py         turns bursts into the power of the launch that they repeated, correcting or rejecting unlike repeats
power.py          estimates every site's power from the trials
after_effects.py  estimates every site's after-effect from the long bursts
kernels.py        makes replay's own tables
plan.py           chooses the next trials
"""
