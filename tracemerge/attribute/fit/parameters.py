"""The fit's tuned constants, each with its origin. `make ablation` measures what the parts that they govern gain.

judgement   chosen by judgement while the method was developed on the H200's captures and the simulator; not derived
size        only limits time and memory
"""

# Classes (classes.py)
FEW_CALLS, LONG_CALL = 20, 6  # if more calls than this are resolvable, only those this many times longer; judgement
MOST_OWN_CLASSES = 200  # calls with a class to themselves; size
COLUMN_BUDGETS = (500, 200, 100)  # columns for classes, then for the rest by name, then by region; size

# The prior (regression.py)
CLASS_SD_W, NAME_SD_W = 80.0, 130.0  # of a class about its name's mean, and of a name about all; judgement
TYPICAL_PEAK_W = (350.0, 700.0)  # outside these, the prior scales with the peak; judgement: Hopper cards' limits
PEAK_OVER_IDLE = 4  # the least peak assumed, since brief work never shows its power in a reading; judgement
FEW_READINGS_SCALE = 1.5  # the prior's least scale where too few readings show the peak; judgement
BELOW_IDLE = 0.1  # how far work may draw less than the idle estimate, beyond two standard deviations; judgement

# Shapes within calls (design.py) and drift
SHAPE_SD_W = (25.0, 15.0, 8.0)  # of the linear, quadratic and cubic shape; judgement
SHAPED_CALL_S = (3e-4, 0.3)  # no sensor sees into shorter calls, and longer ones get their own readings; judgement
MOST_SHAPED_COLUMNS = 40  # size
KNOT_S, KNOT_READINGS, MOST_KNOTS = 1.0, 25, 200  # the least spacing of drift's knots; judgement, judgement, size
DRIFT_SD = (0.01, 0.1)  # the range in which the relative drift's standard deviation is estimated; judgement

# Reweighting (regression.py)
ROUNDS = 5  # judgement
NOISE_GUESS = 0.03  # of the mean power: the noise to start from, which counts as one residual; judgement
HUBER_SD = 2.5  # judgement: milder than the textbook's 1.345
VARIANCE_MODEL_FREEDOM, CONSTANT_VARIANCE = 30, 0.15  # the least degrees of freedom, and constant share; judgement
WINSOR_QUANTILE = 0.995  # of the squared residuals, at which the variance model caps them; judgement
MOST_LAGS = 100  # of the residuals' autocorrelation; size

# Idle power (idle.py)
AWAKE_S = 0.3  # later than this after work, a GPU may have dropped to a deeper sleep; judgement
DEEPEST_SLEEP = 5  # idle with a live context can be this many times the lowest power, on desktop cards; judgement
FOREIGN = 0.2  # more than this fraction above idle is load that the trace does not show; judgement
IDLE_SD = (0.02, 0.1)  # the least relative error, from gaps inside the trace and from those outside it; judgement
UNSEEN_IDLE, UNSEEN_IDLE_SD = 0.6, 0.4  # with no gap: idle over the lowest reading, and its relative error; judgement
FROZEN_S, FROZEN_READINGS = 0.5, 10  # how long a value must repeat for the sensor to be frozen; judgement
SELDOM_REPEATS = 0.8  # the share of readings that differ from the last, for work alone to show that; judgement
LOWEST_QUANTILE = 0.01  # of the readings: the most that is idle beside another process; judgement

# The response (select_response.py, retime.py)
EVIDENCE = 40  # the independent readings that a run counts as, since a periodic program repeats its errors; judgement
FIRST_LOG_ODDS = 4.0  # in favour of the likeliest known response; judgement
MEASURED_LOG_ODDS = 20.0  # the same if it was measured; high, since a slow first step can pass for a long lag
HOPELESS_LOG_ODDS, REFINEMENTS = 25.0, 8  # candidates this far behind are not refined; Gauss-Newton steps; size
LEAST_DELAY_SD_S, LEAST_SHAPE_SD = 7e-4, 0.03  # what refinement leaves uncertain at least; judgement
LEAST_EDGE_SD = (2e-4, 0.7)  # the same two for a sensor that shows edges; judgement: simulated tails moved it 0.2 ms
# The size of the fit that chooses the response
EXCERPT_READINGS, EXCERPT_CALLS, EXCERPT_BUDGETS, EXCERPT_SHAPED = 1500, 50_000, (40, 20, 10), 12  # size
RETIMINGS, RETIMED_NOISE = 4, 0.85  # rounds, each of which must shrink the noise to this share; size, judgement
RETIMED_READINGS, PHASE_READINGS = 60, 41  # the fewest to retime, and how many share a phase; judgement
PHASE_GAIN, RETIMED_DELAY_SD_S = 8.0, 2e-3  # the drop in χ² for a local phase, and the error left; judgement

# Bounds (covariance.py; their floor is in model/confidence.py)
OUTLIER_SD = 8  # a residual past this widens the bounds of the calls that get it; judgement

# Induced energy (induced.py, totals/induced.py)
INDUCED_LAGS_S = (0.1, 0.22)  # how long an after-effect may last; judgement: either side of one H100's 0.15 s
INDUCED_SD_W = (27.0, 15.0)  # of a name's after-effect, and of a source about its name; judgement: that H100's is 50 W
INDUCED_BUDGETS = (24, 12, 6)  # sources, as COLUMN_BUDGETS; size
INDUCED_PERIOD_S = 0.25  # readings further apart show no after-effect; judgement
INDUCED_LEFT = 0.5  # a row gets no figure if the readings leave more than this share of the prior's spread; judgement
INDUCED_NEGLIGIBLE = 0.002  # unless what they leave is under this share of the row's energy; judgement
INDUCED_IN_BURST = 0.2  # the part of an after-effect that builds up within a short burst; from INDUCED_LAGS_S

# The check of the fit (check.py). All are judgement. MISFIT_* and MISTIMED_* lie between clean and spoiled captures.
CHECK_S, CHECK_READINGS = 1.0, 30  # the least length of a stretch
THROTTLED_SHARE = 0.1  # of the work under lowered clocks, from which more is tolerated and no induced energy given
CHECK_AGE = 1.5  # how many times the squared residuals that unknown ages explain are allowed for
MISFIT_SIZE = (0.03, 0.06)  # residuals over the peak power that are mild, and large
MISFIT_SHARE = (0.1, 0.4, 0.75)  # of a stretch's variation: mild; failing in two stretches running; failing in one
MISTIMED_SHARE = 0.35  # of the residuals, which a shift in time must explain
MISTIMED_S = 0.002  # the least size of that shift, beyond twice the delay's error
FLAT = 0.05  # the most that an idle GPU's power varies, relatively
IDLE_OF_LIMIT = 0.3  # the most that it draws, over its power limit
UNUSED_S = 2.0  # how much work must have run while its utilisation was 0

# The learned prior (../prior/, evidence.py). Deviations are relative.
PRIOR_VARIANTS = 400  # kernels and launch shapes with the most time, which get it; size
PRIOR_FROM = 0.02  # it is used if this share of the work's time is unresolved, and as much of known kinds; judgement
PRIOR_CLASS_SD = 0.03  # of one class about the others of its kernel and shape; judgement
PRIOR_COMMON_SD = 0.05  # of all kernels, between bursts and a real run; about the closure of replays
UNMET_KIND_SD, UNMET_COMMON_SD = 0.15, 0.4  # on a model of GPU that it has not met; judgement
CLOCK_EXPONENT = 0.85  # power against clock; from two kernels that the cap held to 0.82 of their bursts' clock
CLOCK_EXPONENT_SD = 0.2  # between kernels; judgement
CONFLICT_SD, CONFLICT_ROUNDS = 3.5, 3  # from this many deviations on, the readings overrule it for a kernel; judgement
