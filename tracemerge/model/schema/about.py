"""What is known of a run beside its tables: `Result.about`. All of it is JSON, and fit to publish."""

from typing import TypedDict


class Factors(TypedDict, total=False):
    """The user's own factors, which turn energy into money and carbon."""

    price: float  # of a kWh, in any currency
    carbon: float  # grams of CO2e in a kWh
    pue: float  # the facility's energy over its computers'
    total_steps: float  # in the whole job, to which savings are projected


class Provenance(TypedDict, total=False):
    """How a result was merged."""

    inputs: list[str]  # as they were given
    options: list[str]  # those that shape the figures, with no password
    directory: str  # where the merge ran, relative to the result's folder
    unhashed: list[str]  # files that were read, and have no hash in the table of inputs
    versions: dict[str, str]  # of tracemerge, Python and the numerical libraries


class IntervalEnergy(TypedDict):
    """What one kind of sensor measured in an interval of `--between`, over all hosts."""

    name: str
    start_s: float  # from the run's start
    end_s: float
    kind: str
    sensors: int  # how many were summed
    energy_j: float | None  # None if they have no readings there
    edge_j: float | None  # an estimate of what the sensors' smoothing may have moved across the ends
    coverage: float  # the share of the interval that has readings. The rest is not in `energy_j`


class AccountedEnergy(TypedDict):
    """Slurm's energy for the job, beside ours."""

    source: str  # sacct's output, from which the next four come
    job: str
    energy_j: float | None
    elapsed_s: float | None
    nodes: int | None
    measured_j: float  # over the whole recording: each host's node sensor, or else the sum of its others
    whole_nodes: bool  # every host has a node sensor
    hosts: int
    recorded_s: float
    # Measured: gpu, cpu, memory, rest_of_nodes. Estimated at the mean power: unrecorded_time, unrecorded_nodes.
    parts_j: dict[str, float]
    unexplained_j: float | None  # Slurm's energy less all those parts


class About(TypedDict, total=False):
    """A key is absent if no input says. The program's environment is never kept."""

    command: list[str]  # the recorded program
    tags: dict[str, str]  # from `record --tag`
    job: str  # the scheduler's id
    ranks: int  # if any communicate: how many the job has at least, traced or not
    runs: list[list[int]]  # the start and end of each run of the program, in Unix nanoseconds
    repeat: int  # how many runs `record --repeat` was asked for
    exit_code: int  # the first that was not 0
    fenced: bool  # the markers waited for the GPU
    factors: Factors
    intervals: list[IntervalEnergy]
    accounting: AccountedEnergy
    merge: Provenance
