"""Replay's tuned constants, each with its origin. The captures are of training and inference on H100s and H200s.

judgement   chosen by judgement; never optimised
size        only limits time and memory
"""

# Bursts (bursts.py). Lengths are in units of the sensor's resolution, which is 43 ms on an H100.
SHORTEST_UNIT_S = 0.04  # judgement
LEAD, TRAIL = 1.0, 0.9  # idle before and after a burst; judgement
BURST = 0.85  # an H100's power cap began to lower the clock 28 ms or more into a burst
SETTLING_LAGS = 0.5  # readings this soon after earlier work are left out; judgement
READING_SD, JITTER_S, IDLE_SD = 0.015, 7e-4, 0.03  # of a reading, of its time, and of idle between bursts; judgement

# Trials (trials.py)
BURST_SD = 0.015  # between trials of one site, beyond their readings' noise; from their scatter in the captures
FASTEST, SLOWEST = 0.5, 1.5  # a repeat's duration over the original's, past which it is rejected; judgement
UNLIKE_SD, UNLIKE_IDLE_SD = 0.8, 0.2  # of the excess and of idle, per log of that ratio; from warm against cold trials
OVERHEAD_SD = 0.3  # the same where the cache is ruled out: a uniform spread between equal power and equal energy
RESET_IDLE_SHARE = 0.3  # what tiny memsets draw above idle, and the doubt of that, over the idle power; judgement

# The Gaussian process over sites (power.py). Watts scale with the GPU's power limit.
REFERENCE_LIMIT_W, MEAN_EXCESS_W = 700.0, 300.0
# Judgement. Kernels that were left out of real replays in turn lay 1.0 of these deviations from the prediction (RMS),
# and sites 0.8 to 1.4.
ALL_SD_W = 150  # what all sites share
KERNEL_SD_W, NAME_SD_W = 160, 60  # what those of one short name share, and of one full name
SIZE_SD_W, SIZE_SCALE = 90, 1.0  # those of one name whose durations are within about this logarithm of each other
SHAPE_SD_W = 25  # those of one launch shape
PROBLEM_SD_W, PROBLEM_SCALE = 40, 0.15  # those of one shape and nearly one duration, which so solve the same problem
SITE_SD_W = 8  # each one's own
STARTING_S = 4e-6  # a launch this long draws about half of what a long one does above idle; from the captures
BIAS_CORRELATION = 0.5  # between the sites of one kernel; judgement
TRIAL_FREEDOM, REWEIGHTINGS = 4, 6  # of the t distribution of trials about their site; judgement, size
MOST_SITES = 1500  # size

# A burst against the real mix (power.py, ../merge.py)
LEAKAGE_PER_C = 0.0045  # of the idle power; from how that fell as H100s and H200s cooled, by 0.4 to 0.9 W a degree
MIX_SD = 0.025  # of each kernel's power; about the closure of the captures
SHARED_SD = 0.03  # of all kernels' power above idle; the closures of loops of one kernel, at duty cycles of 10 to 100%
SHARED_EXPONENT_SD = 0.4  # of CLOCK_EXPONENT, for all kernels; programs at the cap gave 0.5 to 1.5
WINDOW_IDLE_SD = 0.015  # between bursts and windows, once the temperature is allowed for; judgement
WINDOW_EDGE_S = 0.01  # the sensor blurs so much work across a window's ends; about an H100's lag
RUN_SD, RUN_IDLE_SD = 0.03, 0.05  # of all kernels, and of idle, between the replay and the merged run; judgement
# Where the cap chose both runs' clocks, it held their power alike, so another clock counts only so much; judgement.
CAPPED_CLOCK_WEIGHT = 0.4
CLASS_SD = 0.01  # of one class about the others of its kernel and shape; judgement
UNLIKE_LENGTH = 2.0  # a class's launches this many times longer or shorter than any replayed get no evidence; judgement
POOR_CLOSURE, OTHER_CONDITIONS = 0.05, 0.03  # from which the closure, and another clock or cap, are warned of

# The plan (plan.py)
LEAST_SHARE = 1e-3  # kernels with less of the energy are not worth the risk of a hang; judgement
ALIKE, EVICTION_S = 0.96, 3e-5  # a faster repeat is tried cold, if that is worth an eviction's noise; judgement
COLD_COST = 2.5  # the time of a cold trial, with its three bursts, over that of a warm one
PLANNED_SD, MOST_TRIALS = 0.025, 12  # the noise of a trial in the captures; of one site, judgement
NARROW_SD, NARROW_WORTH = 0.035, 0.2  # a kernel known this well is safely resolved, and its gains count so much
LONGEST_SKIP_S = 0.3  # of the program's work, for which an order lets launches of its site pass; judgement
LEAST_GAIN = 3e-6  # in the mean relative standard deviation, for which a trial is still made; judgement

# Long bursts (long_bursts.py, after_effects.py). On two H100s, tensor work's power stepped up after about 0.2 s.
LONG_TIMING_S = 0.6, 0.9, 0.6  # idle before, the burst, and idle after; that step faded within 0.4 s
FIRST_S, SETTLED_S = 0.06, 0.5  # the start of a burst, which an H100 reads three times; when its power has settled
TAIL_S = 0.06, 0.18  # after the end; before that, the sensor still shows the burst itself
LEAST_TAIL = 0.4  # of the rise, both relative to their power; what a lag of 0.13 s leaves. It was about 1 on the H100s
LONGEST_LAUNCH_S = 0.015  # the start must hold several launches; judgement
NEAR_CAP, STEADY_CLOCK = 0.95, 0.01  # of the cap, and the change of clock, from which a burst shows nothing; judgement
SLOWING = -0.04, 0.015  # past which it shows nothing either. The H100s' tensor work became 1.5% faster with that step
AFTER_REFERENCE_W = 500.0  # the power up to which INDUCED_SD_W holds; that of the kernel which it comes from
AFTER_MIX_SD = 0.25  # of an after-effect in a mix, for each kernel and again for all; judgement
PLANNED_AFTER_SD, MOST_LONG = 0.02, 3  # the noise of a rise, over the power; long bursts of one site; judgement
