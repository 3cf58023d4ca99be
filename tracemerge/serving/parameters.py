"""The constants of energy per request. All are judgement, checked by benchmarks/serving.py, unless they say size."""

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

# Power (power.py)
BATCH_RATIO, PROMPT_RATIO = 2**0.5, 2.0  # between neighbouring classes of decode, and of prefill
LEAST_RISE = 0.2  # of the liveliest sensor's rise over idle. A GPU that rises less is not the server's
LEAST_POWER = 0.35  # of the highest mean power: the same, where no reading shows idle
FOLLOWS = 0.1  # how far power must rise over idle to follow the requests
SETTLED_S = 0.5  # after a request, until a reading shows idle

MARGIN_S = 30  # around the requests, in which readings may show idle
PART_READINGS = 100_000  # in one fit; size
STRETCH_S, STRETCHES = 0.5, 400  # in which sensors' powers are compared; size

# Bounds (errors.py, tables.py)
OUT_OF_STEP = 0.025  # the mean difference between sensors' relative powers from which GPUs are taken for replicas
REPLICA_SD = 0.15  # of a request's energy, since the log does not say which replica answered it
LEAST_PROMPT = 0.5  # a prompt's time is no surer than that of one with this share of the mean
MIXING_SD = 0.2  # of what prefill draws over decode: steps that hold both make the two look more alike
LATENCY_SD_S = 1e-3  # between a token's making and its time in the log
DECODE_SD = 0.02  # of a request's decode energy, from where the others' prefills really lay
MISFIT_SD = 0.5  # how much of the residuals during a request counts as its standard deviation
UNSTREAMED_SD = 0.3  # of a request's energy, if the log has no first token
NOTABLE = 0.02  # of the energy, or of the requests
UNSEPARATED = 0.35  # the relative half-width of prefill or decode past which a warning says so
LEAST_STEPS = 10  # for a row of the table of batch sizes
