"""The registry of warnings. Reports, comparisons and the manual's page all take what they say of a code from here.

Users' scripts match on the codes, so none is ever renamed. The remedy depends on the case, and ends each message.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

Code = str  # a key of WARNINGS, unless a later release stored it
Level = Literal["warning", "note"]  # something to act on, or only to know


class Effect(Enum):
    """What warnings mean for the figures, in a few words for a plot or a paper. The gravest come first."""

    UNLIKE = "the runs were not alike, so less energy need not be a saving"
    MIXED_BASIS = "the runs' energy was attributed in different ways"
    NO_POWER = "no power was measured"
    FAILED = "the program failed"
    UNEXPLAINED = "the trace does not explain all of the power"
    NEIGHBOUR = "another process was on the GPU"
    PARTS_MISSING = "some hosts, ranks or GPUs are missing"
    NO_GPU_POWER = "no GPU's power could be read"
    INPUT_LEFT_OUT = "some input was left out"
    EVENTS_MISSING = "some events or rows of the input may be missing"
    INCOMPLETE = "the recording may be incomplete"
    NO_READINGS = "some time has no power readings"
    FAULTY = "a sensor gave faulty readings"
    FEW_READINGS = "some figures rest on few readings"
    DISAGREE = "two measurements of the same energy disagree"
    COVERS_MORE = "a sensor also covers other hardware"
    MISALIGNED = "the inputs' clocks may be misaligned"
    GPUS_ASSUMED = "the match of work to GPUs was assumed"
    ASSUMED = "an input's units, times or scope were assumed"
    WRONG_REGION = "some work may be charged to the wrong region, or to none"
    NO_ENERGY = "some kernels or copies have no energy"
    CLOSURE = "the replay does not add up to the measured energy"
    CONDITIONS = "the replay ran at another clock or power cap"
    PHASES = "prefill is not well told from decode"
    REPLICAS = "the GPUs seem to have answered different requests"
    NOT_SERVING = "a GPU's power did not rise with the requests"
    REQUESTS_REPEATED = "some requests may be listed twice"
    REQUESTS_FAILED = "some requests failed"
    RUNS_LEFT_OUT = "some runs were left out"
    UNFINISHED = "the sweep is unfinished"
    SPREAD = "the spread between runs is unknown"
    OTHER_GPUS = "the runs used different GPUs"
    CAPPED = "a GPU reached its power cap"
    SLOWED = "a GPU was slowed by heat or its supply"
    FENCED = "the program waited for the GPU around every kernel"
    CONCURRENT = "concurrent kernels share the idle power equally"
    SPANS = "regions are charged by the time that they were open"
    RESAMPLED = "readings were resampled"
    CORRECTED = "clocks were corrected"
    REGIONS_UNRESOLVED = "some regions are not resolved to 10%"
    KERNELS_UNRESOLVED = "some kernels are not resolved to 10%"


@dataclass(frozen=True)
class Entry:
    """What holds for every warning of one code."""

    meaning: str
    effect: Effect | None = None
    level: Level = "warning"  # unless the code that gives the warning knows better
    # What it means for a run that `diff` or `compare` sets beside others:
    # loss       its total lacks an unknown part, even if the other runs have the same warning
    # omission   its total may be off, in a way that runs which are measured alike all share
    # passed on  the comparison repeats the warning
    # nothing    it says nothing against the energy that is compared
    in_comparisons: Literal["loss", "omission", "passed on", "nothing"] = "passed on"


TOPICS: dict[str, dict[Code, Entry]] = {
    "Reading files": {
        "unreadable_file": Entry(
            "A file is damaged or absent, and was left out. With one host, a file given by name is an error instead",
            Effect.INPUT_LEFT_OUT,
            in_comparisons="omission",
        ),
        "skipped_files": Entry(
            "Files in a folder are of no known format, or fit none of the runs there",
            Effect.INPUT_LEFT_OUT,
            level="note",
        ),
        "truncated_file": Entry(
            "A trace is cut off, and any part of the run may be missing. Or a table's last line is cut off (left "
            "out), or may be (kept)",
            Effect.EVENTS_MISSING,
        ),
        "damaged_events": Entry(
            "Single events are not valid JSON or protobuf, and were dropped",
            Effect.EVENTS_MISSING,
            in_comparisons="loss",
        ),
        "lost_events": Entry(
            "The profiler says that it lost events, or over 1% of the launches have no kernel. In the second case "
            "the bounds are wider, by about twice the lost share",
            Effect.EVENTS_MISSING,
            in_comparisons="loss",
        ),
        "untimed_events": Entry(
            "PyTorch events at time 0 were dropped, or kernels have no duration", Effect.EVENTS_MISSING
        ),
        "rows_dropped": Entry(
            "The listed lines are damaged, lack a time, or hold totals. Over 5% of the wrong length is refused",
            Effect.EVENTS_MISSING,
        ),
        "no_rows": Entry("A Kokkos file has no rows", Effect.INPUT_LEFT_OUT),
        "no_times": Entry("A Kokkos file has no times", Effect.INPUT_LEFT_OUT),
        "absurd_times": Entry(
            "Rows with no time, or over 180 days from the middle of the file's times, were dropped",
            Effect.EVENTS_MISSING,
        ),
        "backward_intervals": Entry("Intervals that end before they start were dropped", Effect.EVENTS_MISSING),
        "unclosed_ranges": Entry(
            "Ranges or markers never closed, and end with the trace or their process", Effect.WRONG_REGION
        ),
        "crossing_ranges": Entry(
            "A range began inside another and outlasted it. Work launched in both counts for the later one",
            Effect.WRONG_REGION,
        ),
        "unit_assumed": Entry(
            "The file does not give a unit, and only one fits the size of its values. The message names it",
            level="note",
        ),
        "times_assumed": Entry(
            "The file's times were missing or shifted, and follow from its other columns. The message says how",
            level="note",
        ),
        "sensor_assumed": Entry(
            "The file does not say what was measured, and the message names what its readings count as",
            Effect.ASSUMED,
            level="note",
        ),
        "devices_assumed": Entry(
            "A log's GPUs were told apart by its times, or found to be partitions of one socket",
            Effect.GPUS_ASSUMED,
            level="note",
        ),
        "unplaced_copies": Entry(
            "An AMD trace does not say which GPU made these copies. They are only drawn", Effect.NO_ENERGY, level="note"
        ),
        "unplaced_kernels": Entry("Kernels that name no GPU are taken to share one", Effect.GPUS_ASSUMED),
        "resampled": Entry(
            "Omnistat's values lie on a query's grid, and not at their own times", Effect.RESAMPLED, level="note"
        ),
        "sampled_regions": Entry(
            "Omnistat's annotations are known only to a sampling period", Effect.WRONG_REGION, level="note"
        ),
        "summed_kernels": Entry(
            "Omnistat gives only sums of kernels' times, and no single calls", level="note", in_comparisons="nothing"
        ),
        "partly_annotated": Entry(
            "Only some hosts have Omnistat's annotations. Those of a single host are applied to all",
            Effect.WRONG_REGION,
        ),
        "job_unknown": Entry("The file from `sacct` does not list this run's job"),
        "server_warning": Entry("Omnistat's server had a warning of its own"),
        "stale_export": Entry(
            "An export is over a minute older than its report, so the report was read in its place",
            level="note",
            in_comparisons="nothing",
        ),
        "interval_uncovered": Entry("The readings do not cover all of an interval of `--between`", Effect.NO_READINGS),
        "threads_collapsed": Entry(
            "Some versions of rocprofiler-systems put all threads on one track, so their ranges get no energy",
            Effect.WRONG_REGION,
        ),
        "unnamed_ranges": Entry(
            "CSV from `rocpd convert` names ranges after the roctx function, and not by their labels"
        ),
        "repeated_trace": Entry(
            "One run, one log of power or some requests were given twice, and count once",
            level="note",
            in_comparisons="nothing",
        ),
        "backward_unlinked": Entry(
            "No operators tie the backward pass to the modules, so `modules` lacks it", in_comparisons="nothing"
        ),
        "scopes_hidden": Entry(
            "JAX ran work in CUDA graphs, which hide its named scopes, so `modules` lacks that work",
            in_comparisons="nothing",
        ),
        "mangled_names": Entry("Some kernels' names cannot be decoded as C++", level="note", in_comparisons="nothing"),
        "newer_recording": Entry(
            "A later recording, numbered after the one given, lies beside it", in_comparisons="nothing"
        ),
    },
    "Sensors": {
        "no_power": Entry("No input holds power, so there are only times", Effect.NO_POWER),
        "no_sensor": Entry(
            "A GPU reports no power, or on AMD only 0 or 65535", Effect.PARTS_MISSING, in_comparisons="omission"
        ),
        "no_gpu_sensor": Entry("The recorder could read no GPU", Effect.NO_GPU_POWER, in_comparisons="omission"),
        "gpu_missing": Entry(
            "The recorder could read only some of the GPUs", Effect.PARTS_MISSING, in_comparisons="omission"
        ),
        "unusable_sensor": Entry("A sensor gave fewer than two readings, or only zeros", Effect.FAULTY),
        "sensor_failed": Entry("A sensor failed, hung or fell silent during the recording", Effect.FAULTY),
        "gap": Entry(
            "A sensor has no readings for a while. That time is estimated, from the counter if nothing is traced, "
            "and regions and long calls in it have wide bounds",
            Effect.NO_READINGS,
        ),
        "few_readings": Entry(
            "A sensor's figures rest on fewer than 10 readings", Effect.FEW_READINGS, in_comparisons="omission"
        ),
        "frozen_sensor": Entry(
            "A sensor's value stood still for seconds, or while the load changed. That time counts as a gap",
            Effect.FAULTY,
        ),
        "bad_readings": Entry(
            "Values were dropped for being missing, negative, 0 among a device's other readings, or over 3 kW for a "
            "GPU, 5 kW for a CPU or memory, or 50 kW for a node, or over twice the power limit that the log states",
            Effect.FAULTY,
        ),
        "implausible_power": Entry(
            "A series is typically over those figures, as milliwatts taken for watts are, and was dropped. So is a "
            "GPU's or node's own that is typically under 0.5 W",
            Effect.FAULTY,
        ),
        "counter_step": Entry(
            "An energy counter stepped back and recovered. Those readings were left out, which loses no energy",
            Effect.FAULTY,
            level="note",
        ),
        "counter_reset": Entry(
            "An energy counter restarted, leapt, or wrapped by an unknown range. That interval was not measured",
            Effect.NO_READINGS,
        ),
        "counter_mismatch": Entry(
            "The energy counter and integrated power differ by over 5%, in a run of 5 s or more. Bounds reach both",
            Effect.DISAGREE,
            in_comparisons="omission",
        ),
        "sensors_disagree": Entry(
            "Two files that were taken for one sensor differ by over 15%", Effect.DISAGREE, in_comparisons="omission"
        ),
        "shared_sensor": Entry(
            "The sensor also covers a die that the job cannot see, as on an MI250", Effect.COVERS_MORE
        ),
        "socket_sensor": Entry("The sensor also covers the CPU and memory, as on an MI300A", Effect.COVERS_MORE),
        "power_cap": Entry("The GPU was at its power cap for over 2% of the traced time", Effect.CAPPED, level="note"),
        "throttled": Entry("The GPU was slowed by heat or its supply for over 2% of the traced time", Effect.SLOWED),
        "profile_ignored": Entry("A saved calibration is damaged, and was not used"),
        "no_activity": Entry("The GPU gives no metrics for `--activity` or `--gpu-metrics`", in_comparisons="nothing"),
    },
    "Recording": {
        "run_failed": Entry(
            "The program did not end with status 0. `diff` and `compare` leave the run out",
            Effect.FAILED,
            in_comparisons="nothing",
        ),
        "recording_cut_short": Entry("The recorder was killed, ran out of room, or still runs", Effect.INCOMPLETE),
        "duration_reached": Entry(
            "`--duration` ended the recording before the program did", Effect.INCOMPLETE, in_comparisons="loss"
        ),
        "parts_missing": Entry("Only some files of a recording that rotated were given", Effect.INCOMPLETE),
        "disk_full": Entry("Readings may be missing, or the journal could not be packed", Effect.INCOMPLETE),
        "marks_lost": Entry("Markers could not be stored", Effect.EVENTS_MISSING, in_comparisons="loss"),
        "marks_folder_missing": Entry(
            "The markers of an unfinished recording were not copied with it", Effect.EVENTS_MISSING
        ),
        "marks_from_other_hosts": Entry(
            "Markers were set on a host that was not recorded", Effect.EVENTS_MISSING, in_comparisons="omission"
        ),
        "fenced": Entry(
            "Kokkos waited for the GPU around every kernel, which changes how the program runs",
            Effect.FENCED,
            level="note",
        ),
    },
    "Clocks, GPUs and hosts": {
        "clock_found": Entry(
            "A file's times have no epoch, and it was found from the power", Effect.CORRECTED, level="note"
        ),
        "clock_skew": Entry(
            "Two clocks differed, and the difference was found from the power and corrected",
            Effect.CORRECTED,
            level="note",
        ),
        "clock_zone": Entry(
            "A zone was chosen because the files overlap in it. The power cannot confirm it", Effect.MISALIGNED
        ),
        "clock_step": Entry("The wall clock stepped, and times were corrected", Effect.CORRECTED, level="note"),
        "clock_doubt": Entry(
            "Another offset fits far better, but the file was not moved. Bounds are wide",
            Effect.MISALIGNED,
            in_comparisons="loss",
        ),
        "clock_unknown": Entry(
            "A file has no Unix time, and nothing can place it", Effect.MISALIGNED, in_comparisons="loss"
        ),
        "power_mismatch": Entry(
            "Work and power both vary, and no offset makes them agree. Requests then have no figures",
            Effect.UNEXPLAINED,
            in_comparisons="loss",
        ),
        "device_tie": Entry(
            "The power does not tell which GPU ran which trace. The bounds cover each choice", Effect.GPUS_ASSUMED
        ),
        "other_gpus": Entry(
            "The program did not use these GPUs, so they are left out", level="note", in_comparisons="nothing"
        ),
        "host_failed": Entry(
            "A host's files could not be merged, or its process died again when tried alone. Nothing of it is "
            "counted. If that befalls every traced host, the merge fails",
            Effect.PARTS_MISSING,
            in_comparisons="loss",
        ),
        "missing_ranks": Entry(
            "Two or more ranks were traced, and others were not. Missing *last* ranks show only if a recording "
            "lists them or a PyTorch trace gives the world size",
            Effect.PARTS_MISSING,
            in_comparisons="omission",
        ),
        "untraced_hosts": Entry("Some hosts have power and no trace", Effect.PARTS_MISSING, in_comparisons="omission"),
        "unmeasured_hosts": Entry(
            "Some hosts have a trace and no power", Effect.PARTS_MISSING, in_comparisons="omission"
        ),
    },
    "Attribution": {
        "spans": Entry(
            "With no device trace, a region gets all that was drawn while it was open. Its bounds allow for a second "
            "of queued work, unless markers waited for the GPU, the power changes where regions do, or nine in ten "
            "last 5 s or more. Then this is a note",
            Effect.SPANS,
        ),
        "launch_times": Entry("Kernels were timed without fences, and have no energy", Effect.NO_ENERGY),
        "regions_by_time": Entry(
            "No file has launches, so work went to the region that was open while it ran. Bounds allow for queued work",
            Effect.WRONG_REGION,
        ),
        "overlapping_tasks": Entry(
            "Work was launched while several asyncio tasks had regions open. It counts for the one opened last",
            Effect.WRONG_REGION,
        ),
        "unlinked_work": Entry(
            "Over 2% of the device time has no launch, and belongs to no region", Effect.WRONG_REGION
        ),
        "unmeasured_work": Entry(
            "Work ran outside the recording, or on a GPU with no sensor. Only upper bounds allow for it",
            Effect.NO_READINGS,
        ),
        "untraced_load": Entry(
            "The GPU drew power while the trace shows no work, as when another process uses it. Or a server had "
            "traffic that no log lists, which widens its bounds or leaves no figures",
            Effect.UNEXPLAINED,
        ),
        "unexplained_power": Entry(
            "The trace does not explain the readings, in part of the run or all of it. The message names the "
            "likeliest cause, and work in that time has wide bounds",
            Effect.UNEXPLAINED,
            in_comparisons="omission",
        ),
        "other_process": Entry(
            "The recording saw a process on the GPU that no trace shows, or that is not the program's. Bounds are "
            "wide, even if it only held memory: the recording cannot tell",
            Effect.NEIGHBOUR,
            in_comparisons="loss",
        ),
        "concurrent_work": Entry(
            "Over 2% of the device time ran beside other work, and splits the idle power by convention",
            Effect.CONCURRENT,
            level="note",
        ),
        "unresolved_regions": Entry(
            "Regions with over 2% of the energy are not known to 10%. It is a note up to 10% of the energy, "
            "or where the prior gives them to 50%",
            Effect.REGIONS_UNRESOLVED,
            in_comparisons="nothing",
        ),
        "unresolved_kernels": Entry(
            "The same for kernels",
            Effect.KERNELS_UNRESOLVED,
            in_comparisons="nothing",
        ),
        "trace_thinned": Entry(
            "The Perfetto trace leaves detail out. The tables do not", level="note", in_comparisons="nothing"
        ),
    },
    "Requests": {
        "phases_unresolved": Entry("The load or the log does not tell prefill from decode", Effect.PHASES),
        "replicas": Entry(
            "The GPUs seem to answer different requests, and the log does not say which", Effect.REPLICAS
        ),
        "not_serving": Entry(
            "A GPU's power does not follow the requests, and they get none of it. Where that is not sure, the upper "
            "bounds allow for it",
            Effect.NOT_SERVING,
        ),
        "requests_elsewhere": Entry(
            "Some requests left no mark on the power, as when a replica was not recorded. Upper bounds allow for it",
            Effect.PARTS_MISSING,
            in_comparisons="loss",
        ),
        "unexplained_delays": Entry(
            "Requests were held up in ways that the log does not explain, as when it is a sample. The bounds are wider",
            Effect.INPUT_LEFT_OUT,
            in_comparisons="omission",
        ),
        "repeated_requests": Entry(
            "Some requests may be listed twice. They count, and the upper bounds allow for their being repeats",
            Effect.REQUESTS_REPEATED,
            in_comparisons="loss",
        ),
        "failed_requests": Entry(
            "Some requests were refused, and do not count, or broke off, and count with the tokens that they got",
            Effect.REQUESTS_FAILED,
        ),
    },
    "Replay": {
        "replay_closure": Entry(
            "The replayed kernels add up to over 5% more or less than was measured, beyond what noise and an error "
            "common to all of them explain. The bounds are wider",
            Effect.CLOSURE,
        ),
        "replay_conditions": Entry(
            "The replay had another clock or power cap than the run. It is used, and the bounds are wider",
            Effect.CONDITIONS,
        ),
        "replay_unused": Entry(
            "The replay is from another model of GPU, shares no kernel with the trace, or another replay fits better",
            in_comparisons="nothing",
        ),
    },
    "Hardware counters": {
        "counters_partial": Entry(
            "Some kernels were not profiled, or CUDA graphs were traced whole", level="note", in_comparisons="nothing"
        ),
        "counters_timing": Entry(
            "Launches took over 10% more or less time, as when `ncu` locks the clocks. The bounds are wider",
            level="note",
            in_comparisons="nothing",
        ),
        "counters_unlike": Entry(
            "Launches did other work, as in a program that sizes its kernels by timing them", in_comparisons="nothing"
        ),
        "counters_untimed": Entry(
            "There are no durations. Only rows whose every launch was profiled have bounds", in_comparisons="nothing"
        ),
        "counters_unmatched": Entry("No kernel is in both runs", in_comparisons="nothing"),
        "counters_rounded": Entry("The file's units leave a count one or two digits", in_comparisons="nothing"),
    },
    "Comparing runs": {
        "run_left_out": Entry(
            "A run failed, cannot be read, was cut short, or lacks an energy, a host, a GPU or events that the "
            "others have",
            Effect.RUNS_LEFT_OUT,
        ),
        "setting_not_achieved": Entry("A run did not get its setting, and is left out", Effect.RUNS_LEFT_OUT),
        "sweep_unfinished": Entry("Runs are still to be taken", Effect.UNFINISHED),
        "spread_unknown": Entry("With one run a side or a setting, chance cannot be told from a change", Effect.SPREAD),
        "different_sensors": Entry("The runs used different GPUs, whose gains do not cancel", Effect.OTHER_GPUS),
        "mixed_basis": Entry("Spans were set against launches, so only totals are compared", Effect.MIXED_BASIS),
        "no_breakdown": Entry("The total cannot be broken down over the same time", level="note"),
        "node_unknown": Entry("Node energy is known only for some runs, hosts or units, and is not compared"),
        "sampling_removed": Entry("Sampling GPU metrics added power to some runs, which is taken out", level="note"),
        "unlike_runs": Entry(
            "The runs differ in steps, work, hosts, GPUs or completeness, so less energy need not be a saving",
            Effect.UNLIKE,
        ),
        "imprecise": Entry("`measure` ran out of time before it reached its precision"),
        "host_bound": Entry("The host launches a function of `measure` no faster than the GPU runs it"),
        "no_wait": Entry("`measure` knew no way to wait for the GPU"),
        "several_sensors": Entry("`measure` summed several sensors, idle ones too"),
    },
}
WARNINGS = {code: entry for entries in TOPICS.values() for code, entry in entries.items()}

LOSSES = frozenset(code for code, entry in WARNINGS.items() if entry.in_comparisons == "loss")
OMISSIONS = frozenset(code for code, entry in WARNINGS.items() if entry.in_comparisons == "omission")
INCIDENTAL = frozenset(code for code, entry in WARNINGS.items() if entry.in_comparisons == "nothing")
