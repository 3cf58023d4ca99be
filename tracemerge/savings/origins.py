"""Give each event of a sampled schedule an origin: what it is, and in which regions, operators and modules it lies.

A *label* is a range that describes work but is charged no energy, such as an operator or a Python function.
"""

import numpy as np
import pandas as pd

from tracemerge.attribute.assign.energy import HostEnergy
from tracemerge.model.columns.nesting import Nesting, ancestors
from tracemerge.model.columns.tables import NONE, Flags, Ints, codes_of, group_ids, named, take
from tracemerge.model.timeline import Timeline, path_names
from tracemerge.savings import parameters

_BACKWARD_NODE = r"autograd::engine::evaluate_function"
_OPERATOR = r"(?!autograd::)\w+::"


def find_origins(
    timeline: Timeline, assigned: HostEnergy, events: pd.DataFrame, ranges: pd.DataFrame, pid: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Give one process's distinct origins, and its events with their `origin`, `entered_ns` and `left_ns`.

    `events` has `work`, a row of the timeline's work or NONE. `ranges` are the process's, near those events.
    """
    row = events.work.to_numpy()
    is_work = row != NONE
    work = timeline.work.iloc[np.maximum(row, 0)]
    # A mark describes the time before it.
    times = events.issued_ns.to_numpy() - (events.kind == "mark").to_numpy()
    event, label = _open_labels(events, times, ranges, np.where(is_work, work.operator, NONE), timeline.ranges)
    labels = timeline.ranges.iloc[label]

    regions = ranges[ranges.role == "region"]
    nesting = Nesting(np.zeros(len(regions), np.int8), regions.start_ns.to_numpy(), regions.end_ns.to_numpy())
    open_path = take(regions.path.to_numpy(), nesting.open_at(np.zeros(len(events), np.int8), times))
    path, module = np.where(is_work, work.path, open_path), np.where(is_work, work.module, NONE)
    in_node = np.bincount(event, named(labels.folded, _BACKWARD_NODE), len(events)) > 0
    backward = is_work & (work.backward.to_numpy() | in_node | _on_backward_thread(timeline, events, work, pid))

    stack = np.zeros(len(events), np.uint64)  # equal for equal sets of labels
    np.add.at(stack, event, pd.util.hash_array(codes_of(labels.folded).astype(np.int64) + 1))
    inputs = take(codes_of(timeline.ranges.inputs), np.where(is_work, work.operator, NONE))
    of_work = [np.where(is_work, values, NONE) for values in (codes_of(work.name), codes_of(work.scope), work["shape"])]
    of_call = [pd.factorize(events[name])[0] for name in ("kind", "name")]
    origin, first = group_ids(*of_work, *of_call, path, module, backward, stack, inputs)

    operators = _stacks(event, labels, first)
    examples = work.iloc[first].assign(family=assigned.bundles.family.array[assigned.bundle[np.maximum(row[first], 0)]])
    origins = _describe(timeline, events.iloc[first], examples, operators).assign(
        path=_paths(timeline.path_names(), path[first]),
        modules=_paths(path_names(timeline.modules), module[first]),
        backward=backward[first],
        inputs=take(timeline.ranges.inputs.cat.categories.to_numpy(object), inputs[first], ""),
    )
    entered, left = events.issued_ns.to_numpy().copy(), events.returned_ns.to_numpy().copy()
    around = named(labels.folded, _OPERATOR)
    np.minimum.at(entered, event[around], labels.start_ns.to_numpy()[around])
    np.maximum.at(left, event[around], labels.end_ns.to_numpy()[around])
    return origins, events.assign(origin=origin, entered_ns=entered, left_ns=left)


def _open_labels(
    events: pd.DataFrame, times: Ints, ranges: pd.DataFrame, own: Ints, all_ranges: pd.DataFrame
) -> tuple[Ints, Ints]:
    """Pair each event with each label that was open on its thread, as a row of all the ranges.

    `own` is the range that launched each event's work. Python's functions are too many to keep, so work has only `own`
    of them, and other events have only the long ones.
    """
    is_python = (ranges.domain == "python_function").to_numpy()
    is_long = (ranges.end_ns - ranges.start_ns).to_numpy() >= parameters.LONG_NS
    labels = ranges[(ranges.role == "label").to_numpy() & (is_long | ~is_python)]
    lanes = pd.factorize(np.append(labels.tid, events.tid))[0]
    nesting = Nesting(lanes[: len(labels)], labels.start_ns.to_numpy(), labels.end_ns.to_numpy())
    innermost = nesting.open_at(lanes[len(labels) :], times)
    # With the events as leaves of the labels' tree, their ancestors are the labels that they lie in.
    event, label = ancestors(np.append(nesting.parents(), innermost), len(labels) + np.arange(len(events)))
    event, label = event - len(labels), labels.index.to_numpy()[label]
    of_python = (all_ranges.domain.iloc[label] == "python_function").to_numpy()
    kept = ~(of_python & (events.work.to_numpy()[event] != NONE)) & (label != own[event])
    launched = np.flatnonzero(own != NONE)
    return np.append(launched, event[kept]), np.append(own[launched], label[kept])


def _stacks(event: Ints, labels: pd.DataFrame, examples: Ints) -> list[tuple[str, ...]]:
    """Name the labels of some events, the outermost first. The pairs list each event's from the innermost."""
    stacks: dict[int, list[str]] = {example: [] for example in examples.tolist()}
    pairs = np.flatnonzero(np.isin(event, examples))[::-1]
    for example, name in zip(event[pairs].tolist(), labels.folded.iloc[pairs].tolist(), strict=True):
        stacks[example].append(name)
    return [tuple(names) for names in stacks.values()]


def _on_backward_thread(timeline: Timeline, events: pd.DataFrame, work: pd.DataFrame, pid: int) -> Flags:
    """Flag the events on autograd's threads.

    Those have it in their name, or they launch kernels of gradients while some other thread launches none.
    """
    launched = (events.work != NONE).to_numpy()
    gradients = set(events.tid[launched & named(work.name, r"(?i).*(backward|bwd|bprop|[dw]grad)")])
    threads = gradients if gradients != set(events.tid[launched]) else set()
    threads |= {tid for (owner, tid), name in timeline.threads.items() if owner == pid and "autograd" in name}
    return np.asarray(events.tid.isin(threads))


def _describe(
    timeline: Timeline, events: pd.DataFrame, work: pd.DataFrame, operators: list[tuple[str, ...]]
) -> pd.DataFrame:
    """Give one event of each origin its kind, names, family, operators and launch shape."""
    is_work = (events.work != NONE).to_numpy()
    innermost = [names[-1] if names else "" for names in operators]
    own_name = np.where(events.kind == "mark", np.array(innermost, object), events.name.to_numpy(object))
    scopes = [tuple(filter(None, scope.split("/"))) for scope in np.where(is_work, work.scope.to_numpy(object), "")]
    shapes = timeline.launch_shapes.drop_duplicates(["name", "shape"])
    shapes = work[["name", "shape"]].astype({"name": str}).merge(shapes.astype({"name": str}), "left")
    columns = {
        "kind": np.where(is_work, work.kind.to_numpy(object), events.kind.to_numpy(object)),
        "name": np.where(is_work, work.short_name.to_numpy(object), own_name),
        "full_name": np.where(is_work, work.name.to_numpy(object), own_name),
        "family": np.where(is_work, work.family.to_numpy(object), ""),
        "operators": pd.Series([names + scope for names, scope in zip(operators, scopes, strict=True)], dtype=object),
        "blocks": np.where(is_work, shapes.blocks, np.nan),
        "threads": np.where(is_work, shapes.threads, np.nan),
    }
    return pd.DataFrame(columns)


def _paths(names: list[tuple[str, ...]], rows: Ints) -> pd.Series:
    return pd.Series([() if row == NONE else names[row] for row in rows.tolist()], dtype=object)
