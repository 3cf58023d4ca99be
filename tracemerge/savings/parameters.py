"""The constants of the model of savings, each with its origin. A rule's own constants stand beside the rule.

judgement   chosen by judgement; never optimised
size        only limits time and memory
"""

# The sample (sample.py, events.py)
SAMPLED_HOSTS, SAMPLED_PROCESSES, SAMPLED_LAUNCHES = 4, 8, 8_000  # of a whole job; size
FEWEST_LAUNCHES, MOST_LAUNCHES = 1_000, 30_000  # in a stretch: shorter steps are joined, and longer ones cut; size
SLICES = 12  # without steps, so many equal parts of the launches stand in for them, to tell what recurs; judgement
LONG_NS = 200_000  # in a gap between the host's calls of this length or more, the edges of ranges are marked; judgement

# The launch queue (queue.py)
QUEUE_DEPTH = 1_024  # launches after which CUDA's calls block; about what traces of H100s show
LONGEST_CALL_S = 15e-6  # a launch that is not blocked; traced ones took 4 to 10 µs on H100s
SKEW_S = 30e-6  # between the host's and the device's times in a trace; judgement

# The profiler's overhead on the host, in durations of a traced launch call, so that it follows the host's speed.
# A launch's is from steps timed with and without Nsight Systems. The others are in the proportions that PyTorch's
# profiler showed on a CPU, where all of it together took about half of the host's time.
LAUNCH_OVERHEAD, RANGE_OVERHEAD, SHAPES_OVERHEAD, PYTHON_OVERHEAD = 1.0, 0.3, 0.3, 0.15
MOST_OVERHEAD = 0.45  # of the host's time
OVERHEAD_BOUNDS = 0.3, 1.5  # as factors; judgement

# The power cap's controller (cap.py). The clock is the one that the GPU reports.
HELD = 0.985  # of the cap: the mean power of H100s that ran against theirs
NEAR_CAP = 0.9  # of the cap: the power from which a lowered clock is taken for the controller's doing; judgement
CONTROL_S = 0.1  # the time over which it holds the mean; an H100's clock began to fall 28 ms into a load
ENERGY_EXPONENT = 0.7  # a kernel's energy above idle goes as the clock to this power; from replay's 0.85 for watts
SLOWEST = 0.25  # the lowest clock, as a share of the traced; judgement
# How much of a kernel's time follows the clock, from the durations of equal calls in four programs on H100s. Tensor
# work is held below the reported clock by its voltage, so it follows that clock in full only once that is low.
MEMORY_BOUND, COMPUTE_BOUND, TENSOR_AT_TOP, UNKNOWN_BOUND = 0.15, 0.85, 0.35, 0.4
TENSOR_CLOCKS = 0.7, 0.85  # as shares of the top clock: between these it goes from COMPUTE_BOUND to TENSOR_AT_TOP
BRIEF_S = 5e-6  # the part of any kernel that is latency, and so follows the clock; judgement
SLOWING_BOUNDS, HELD_ERROR = (0.5, 2.2), 0.015  # factors on those shares, and the error of HELD; judgement

# Half-widths of what else is not known (model.py); judgement
IDLE_ERROR = 0.15  # of the power between kernels
MODEL_ERROR = 0.06  # of the changed work: caches, temperature, and after-effects that the run does not show
CONTENTION = 0.5  # how far kernels that run at once slow one another, between not at all and taking turns
