"""Warnings in a few words, for a reader who has only a figure or a paper, and not the manual."""

from collections.abc import Iterable

from tracemerge.model.codes import INCIDENTAL, Code
from tracemerge.model.errors import Caveat

# The gravest first. Each clause must be true of every cause of its codes.
_CLAUSES: dict[str, tuple[Code, ...]] = {
    "the runs were not alike, so less energy need not be a saving": ("unlike_runs",),
    "the runs' energy was attributed in different ways": ("mixed_basis",),
    "no power was measured": ("no_power",),
    "the program failed": ("run_failed",),
    "the trace does not explain all of the power": ("unexplained_power", "power_mismatch", "untraced_load"),
    "another process was on the GPU": ("other_process",),
    "some hosts, ranks or GPUs are missing": (
        "host_failed", "missing_ranks", "untraced_hosts", "unmeasured_hosts", "gpu_missing", "no_sensor",
    ),
    "no GPU's power could be read": ("no_gpu_sensor",),
    "some input was left out": ("unreadable_file", "skipped_files", "no_rows", "no_times"),
    "some events or rows of the input may be missing": (
        "truncated_file", "damaged_events", "lost_events", "untimed_events", "rows_dropped", "absurd_times",
        "backward_intervals", "marks_lost", "marks_folder_missing", "marks_from_other_hosts",
    ),
    "the recording may be incomplete": ("recording_cut_short", "duration_reached", "disk_full"),
    "some time has no power readings": ("gap", "unmeasured_work", "interval_uncovered", "counter_reset"),
    "a sensor gave faulty readings": (
        "unusable_sensor", "sensor_failed", "frozen_sensor", "bad_readings", "implausible_power", "counter_step",
    ),
    "some figures rest on few readings": ("few_readings",),
    "two measurements of the same energy disagree": ("counter_mismatch", "sensors_disagree"),
    "a sensor also covers other hardware": ("shared_sensor", "socket_sensor"),
    "the inputs' clocks may be misaligned": ("clock_doubt", "clock_unknown", "clock_zone"),
    "the match of work to GPUs was assumed": ("device_tie", "devices_assumed", "unplaced_kernels"),
    "an input's units, times or scope were assumed": ("unit_assumed", "times_assumed", "sensor_assumed"),
    "some work may be charged to the wrong region, or to none": (
        "regions_by_time", "unlinked_work", "overlapping_tasks", "threads_collapsed", "crossing_ranges",
        "unclosed_ranges", "sampled_regions", "partly_annotated",
    ),
    "some kernels or copies have no energy": ("launch_times", "unplaced_copies"),
    "the replay does not add up to the measured energy": ("replay_closure",),
    "the replay ran at another clock or power cap": ("replay_conditions",),
    "prefill is not well told from decode": ("phases_unresolved",),
    "the GPUs seem to have answered different requests": ("replicas",),
    "a GPU's power did not rise with the requests": ("not_serving",),
    "some requests failed": ("failed_requests",),
    "some runs were left out": ("run_left_out", "setting_not_achieved"),
    "the sweep is unfinished": ("sweep_unfinished",),
    "the spread between runs is unknown": ("spread_unknown",),
    "the runs used different GPUs": ("different_sensors",),
    "a GPU reached its power cap": ("power_cap",),
    "a GPU was slowed by heat or its supply": ("throttled",),
    "the program waited for the GPU around every kernel": ("fenced",),
    "concurrent kernels share the idle power equally": ("concurrent_work",),
    "regions are charged by the time that they were open": ("spans",),
    "readings were resampled": ("resampled",),
    "clocks were corrected": ("clock_found", "clock_skew", "clock_step"),
    "some regions are not resolved to 10%": ("unresolved_regions",),
    "some kernels are not resolved to 10%": ("unresolved_kernels",),
}  # fmt: skip
_WORDED = {code for codes in _CLAUSES.values() for code in codes}


def qualifications(warnings: Iterable[Caveat]) -> list[str]:
    """Give a clause for each sort of warning that bears on the figures, the gravest first."""
    codes = {caveat.code for caveat in warnings}
    others = ["tracemerge gave other warnings"] * bool(codes - _WORDED - INCIDENTAL)
    return [clause for clause, own in _CLAUSES.items() if codes.intersection(own)] + others
