"""The constants of energy per request. All are judgement, checked by benchmarks/serving.py, unless they say size."""

NOTABLE = 0.02  # of the energy, or of the requests

# The log (repeats.py, outcomes.py, traffic.py)
FINE_S = 1e-3  # times of this resolution are seldom equal by chance
LOCKSTEP = 0.25  # the share of rows that may equal others by chance
SAME_START_S, PROXY_START_S = 1.0, 0.01  # how far two files' starts of one request differ: on two clocks, and on one
COPY_LENGTH_S, PROXY_LENGTH_S = 3e-6, 0.02  # and its lengths: in a copy, and in a proxy's or the server's log
# A client and a server count tokens differently, as by a chat template: by up to this many, and this share.
RECOUNTED = {"input_tokens": (50, 0.05), "output_tokens": (2, 0.05)}
NEIGHBOURS = 9  # requests whose pace stands for that of one between them
TOO_QUICK = 0.05  # of the time that its tokens would take. A request that took less was refused
BROKEN_OFF_SD = 0.1  # of the tokens that a request's time suggests
COARSE_STEPS = 3  # times with a resolution of more decode steps cannot place a prompt

# The times of prefill and decode (timing.py)
PROMPT_KNEES = (0, 128, 512, 2048, 8192)  # tokens from which a prefill's time may rise faster
MOST_ROWS, PROMPT_GROUPS = 50_000, 4  # size
FIRST_TOKEN_SHARE = (0.5, 0.3)  # the prior's mean and standard deviation of prefill over the time that it can have had
GAP_SD = 0.05  # of the median gap between tokens as a measure of a decode step
STALLED = 1.3  # a mean gap this many times the median shows that prompts held up only some steps
DURATION_SD, LEAST_DURATION_SD = 0.05, 0.01  # of a request's decode time about the fit: to start from, and at least
ROUNDS, HUBER_SD = 6, 2.5
OVERHEAD_STEPS = (0.75, 1.5)  # the decode steps within a time to first token that are tried, beside none
CLEARLY_BETTER = 0.95  # each must shrink the residuals to this share
CURVE_SD = 0.06  # what the model of prefill times leaves out
SCATTER = (0.12, 0.8)  # the range in which single prompts' relative standard deviation is estimated
LEAST_ROWS = 25  # for statistics of the requests, such as of hold-ups that no listed prompt explains
LEAST_STALL, LEAST_UNLISTED = (
    0.015,
    0.035,
)  # their least size: of the requests' time, and of the listed prompts' variance
CACHED, CACHED_STALLS = 0.35, 4  # a cached prompt's most share of the curve's time, and what it adds to that least size

# Whether the power follows the log (check/pattern.py)
LEAST_GRAIN_S = 0.02
TREND_GRAINS = 25  # changes that take longer are left out of correlations
STRETCH_GRAINS = 100  # for which one correlation is found
BLOCK_STRETCHES = 32  # size
LONG_PROMPT = 500  # tokens at which a prompt draws half as much more as a long one
FLAT = 0.01  # changes of this relative size show nothing
BETTER_RESPONSE = 0.05  # how much higher a mean correlation another response of the sensor must give
CHANCE_CORRELATION = 0.13  # the standard deviation of a stretch's correlation with an unrelated power
MOST_CORRELATION = 0.4  # that one stretch counts for
FOLLOWS_SDS, MOVED_SDS = 3.5, 5  # beyond chance: at the stated clock, and at the best of all
CLOSELY, LEAST_GRAINS = 0.6, 12  # the share of quick changes to explain where there are few stretches, and in how long

# The clock (check/clock.py). Steps are quarters of a grain, and costs are in squared correlations of one stretch.
SEARCHED_STEPS, DRIFT_STEPS = 3000, 4  # either way: in all, and from one stretch to the next
FIRST_OFFSET_COST, JUMP_COST, DRIFT_COST = 0.2, 1.5, 0.03
LEAST_SKEW_GRAINS, LARGE_SKEW_GRAINS = 0.6, 2  # to be corrected, and to be reported
KEPT_ENERGY = (0.997, 0.985)  # the share of the energy in flight that a small correction must keep, and a large one
BETTER_CLOCK = 1.08  # how many times more the corrected clock must explain

# Evidence against the log (check/expected.py, evidence.py, unlogged.py)
SETTLED_S = 0.2  # after a request, until a reading shows idle
PROMPT_SLACK = 2  # a prompt may have begun this many times its length and a step before the schedule has it
QUEUED = 3  # if slow answers take this many times as long for a token as quick ones, requests have queued
BASE_PERCENTILE = 35  # of the readings around, which is taken for decode's power
JUMP, LEAP = (0.04, 4), (0.1, 5)  # their least sizes: relative, and in standard deviations of the noise
LEAST_JUMPS = 3  # with no prompt, to show other traffic
LEAST_VISIBLE = 0.1  # the share of any traffic's prompts that is taken to jump
WORKING, LEAST_WORKING = 0.75, 3  # the way from idle to decode's power at which a GPU works, and in how many readings
FOLLOWS = 0.1  # how far power must rise over idle for that to show
VISIBLE_GRAINS = 1.25  # a prompt that takes so long must show
LIVELY, LEAST_STRETCHES = 0.05, 5  # quick changes of this relative size, for so long, must follow the log
FAINT, PROMPTED = 0.013, 0.1  # and so must faint ones, if the log's own pattern changes by so much
LEAST_CLEAR = 0.15  # and is clear of prompts for this share of the time
LEAST_EXPLAINED = (0.2, 0.03)  # or it must explain this share of them: with first tokens, and without
LEVEL_S, SAMPLES = 0.5, 1000  # over which levels of power are averaged, and at how many times; size
STRAY, LEAST_STRAY = 0.15, 0.05  # how far above the expected level power is another's, and for what share of the time
SPILL = 0.5  # of a run's first requests' energy, if the GPU was already working

# The server's sensors (check/sensors.py)
LEAST_RISE = 0.2  # of the liveliest sensor's rise over idle. A GPU that rises less is not the server's
LEAST_POWER = 0.35  # of the highest mean power: the same, where no reading shows idle
OUTDONE = 0.5  # nor is one of whose changes the log explains so much less than of another's
LEAST_OUTDONE_GRAINS = 60  # the time that it takes to tell
STEADY = 0.1  # the relative standard deviation of levels that count as steady
OUT_OF_STEP = 0.0125  # the mean difference between sensors' relative levels from which GPUs are taken for replicas
DRIFT, SWING_SHARE = 0.04, 0.1  # the difference allowed beside that: in slow changes, and as a share of all changes
ALIKE = 0.75  # the least ratio of mean powers among GPUs that do the same
EVEN = (0.5, 0.85)  # the least ratios, of what the log explains and of mean powers, among evenly loaded replicas

# The verdict (check/verdict.py)
MISFIT = 0.1  # the relative residual of levels from which a log that the power does not follow is refused
MOST_UNLOGGED = 0.25  # the share of other traffic from which there are no figures
MARGIN = 2  # the bounds allow for so many times what shows, where a fit or other requests hide a part
LEAST_PROMPTS, CLEAR_RISE = 6, 0.25  # the visible prompts, and their usual relative rise, needed to miss some
ABSENT, LEAST_ABSENT = 0.2, 0.1  # the share of the usual rise below which a prompt is missed, and of such prompts
MOST_IDLE = 0.6  # of the working power. What is higher is not taken for idle
STALL_ODDS = (0.05, 4)  # the most odds of unlisted to listed traffic: a constant, and a multiple of `unlisted_stalls`
WOULD_SHOW = 6  # the jumps with no prompt that such traffic must have given, for their absence to rule it out
MANY_STALLS = 0.15  # from which listed requests may have run elsewhere, even if unlisted ones are ruled out
MOST_LACK = 0.95  # keeps the upper bounds finite

# Power (power.py)
BATCH_RATIO, PROMPT_RATIO = 2**0.5, 2.0  # between neighbouring classes of decode, and of prefill
MARGIN_S = 30  # around the requests, in which readings may show idle
PART_READINGS = 100_000  # in one fit; size

# Bounds (errors.py, tables.py)
REPLICA_SD = 0.15  # of a request's energy, since the log does not say which replica answered it
LEAST_PROMPT = 0.5  # a prompt's time is no surer than that of one with this share of the mean
MIXING_SD = 0.2  # of what prefill draws over decode: steps that hold both make the two look more alike
LATENCY_SD_S = 1e-3  # between a token's making and its time in the log
DECODE_SD = 0.02  # of a request's decode energy, from where the others' prefills really lay
MISFIT_SD = 0.5  # how much of the residuals during a request counts as its standard deviation
UNSTREAMED_SD = 0.3  # of a request's energy, if the log has no first token
GROUP_BIAS = (0.3, 0.5)  # the part of a request's standard deviation that like ones share: with a first token, without
UNSEPARATED = 0.35  # the relative half-width of prefill or decode past which a warning says so
LEAST_STEPS = 10  # for a row of the table of batch sizes
