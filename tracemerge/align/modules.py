"""Find which module of a model each piece of work belongs to, in the forward pass and in the backward.

PyTorch's traces show a module's call as a range. The backward pass has no such ranges, but each of autograd's nodes
shares a sequence number with the forward operator that made it. JAX's work carries its scopes itself.
"""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from tracemerge.align.regions import ThreadRanges, number_paths
from tracemerge.model.columns.tables import MODULES, NONE, Flags, Ints, coded, codes_of, constant, named, table, take
from tracemerge.model.errors import Caveat

# How ranges name a module's call. Only the first form that occurs is used, since two would count each call twice.
_MODULE_CALLS = (
    r"nn\.Module: (?P<instance>(?P<kind>.+)_\d+)$",  # PyTorch's with_stack
    r"\[pl\]\[module\](?:\S*\.)?(?P<kind>[^.\s]+): (?P<instance>.+)",  # Lightning's profiler
    # The NVTX hooks of vLLM and SGLang give only an attribute path, whose last name stands in for the class.
    r"\{'Module': '(?P<instance>(?:[^']*?\.)??(?P<kind>[^'.]+)(?:\.\d+)*)'",
    r"(?:[\w.]+\.)?(?P<instance>(?P<kind>[A-Z]\w*))\.forward$",
)
_BACKWARD_NODE = r"autograd::engine::evaluate_function: |[\w:]+Backward\d*$"
_GRADIENT = r"(?i).*(backward|bwd|bprop|[dw]grad)"  # in the name of a kernel or a region
_JAX_TRANSFORM = re.compile(r"(\w+)\((.*)\)")
_JAX_CONTROL_FLOW = re.compile(
    r"|main|while|body|cond|branch_\d+_fun|checkpoint|rematted_computation|closed_call|shard_map"
)


class Modules(NamedTuple):
    tree: pd.DataFrame  # of the module instances, with the columns of MODULES
    of_work: Ints  # for each piece of work, a row of the tree
    backward: Flags  # for each piece of work, whether it computes a gradient
    warnings: tuple[Caveat, ...] = ()


def find_modules(work: pd.DataFrame, ranges: pd.DataFrame, calls: pd.DataFrame, source: str) -> Modules:
    """Build the tree of module instances, and place the work in it. `source` names the files, for errors."""
    if any(work.scope.cat.categories):
        return _from_jax_scopes(work)
    for pattern in _MODULE_CALLS:
        if len(work) and ranges.folded.cat.categories.str.match(pattern).any():
            return _from_ranges(work, ranges, calls, pattern, source)
    return Modules(table(MODULES), constant(NONE, np.int8, len(work)), constant(False, bool, len(work)))


def _from_ranges(work: pd.DataFrame, ranges: pd.DataFrame, calls: pd.DataFrame, pattern: str, source: str) -> Modules:
    parts, name_code = ranges.folded.cat.categories.str.extract(f"^{pattern}"), codes_of(ranges.folded)
    instance = pd.Series(coded(name_code, pd.Index(parts.instance.fillna(""))))
    rows = np.flatnonzero(parts.instance.notna().to_numpy()[name_code])  # the modules' calls
    nodes, forward_operator = _backward_nodes(ranges)
    modules, parent = _nest_module_calls(ranges, rows, codes_of(instance), nodes)
    start = ranges.start_ns.to_numpy()
    path, paths = number_paths(rows[np.argsort(start[rows], kind="stable")], parent, instance, source)
    kinds = pd.Series(parts.kind.to_numpy()[name_code[rows]]).groupby(path[rows]).first().to_numpy()
    counts = np.bincount(path[rows], minlength=len(paths))

    # Work belongs to the module call that was open at its launch, or to the one whose operator made the open node.
    linked = np.flatnonzero(work.launch.to_numpy() != NONE)
    launch = work.launch.to_numpy()[linked]
    open_module, open_node = modules.open_at_start_of(calls, launch), nodes.open_at_start_of(calls, launch)
    module_of_node, has_operator = np.full(len(ranges), NONE), forward_operator != NONE
    module_of_node[has_operator] = modules.open_at_start_of(ranges, forward_operator[has_operator])
    by_node = take(module_of_node, open_node)
    # The inner of the two decides. On one thread, a module such as a trainer's may be open around a backward pass.
    node_decides = (by_node != NONE) & (take(start, open_node) > take(start, open_module))
    of_work, backward = np.full(len(work), NONE, np.int32), np.zeros(len(work), bool)
    of_work[linked] = take(path, np.where(node_decides, by_node, open_module))
    backward[linked] = open_node != NONE
    tree = table(MODULES, name=paths.name, parent=paths.parent, kind=kinds, calls=counts)
    backward &= of_work != NONE
    return Modules(tree, of_work, backward, () if backward.any() else _warn_of_lost_backward(work, ranges, of_work))


def _warn_of_lost_backward(work: pd.DataFrame, ranges: pd.DataFrame, of_work: Ints) -> tuple[Caveat, ...]:
    """Warn if names show a backward pass, though nothing has led from it to the modules."""
    in_backward = take(named(ranges.folded, _GRADIENT), work["range"].to_numpy(), False)
    if not ((named(work.name, _GRADIENT) | in_backward) & (of_work == NONE)).any():
        return ()
    message = (
        "The trace has a backward pass, but no operators to tie it to the modules, so their energy is that of the "
        "forward pass alone. Trace CPU activity too, or under nsys use torch.autograd.profiler.emit_nvtx."
    )
    return (Caveat("backward_unlinked", message),)


def _nest_module_calls(
    ranges: pd.DataFrame, rows: Ints, instance: Ints, nodes: ThreadRanges
) -> tuple[ThreadRanges, Ints]:
    """Return the modules' calls for looking up, and each range's parent among them.

    Checkpointing calls a module again within a backward node, outside its parents, so such a call takes the parent of
    the instance's first call. It ends by an exception, after which hooks leave its range open, so the node ends it.
    """
    node = nodes.open_at_start_of(ranges, rows)
    is_repeat = node != NONE
    end = ranges.end_ns.to_numpy().copy()
    end[rows[is_repeat]] = np.minimum(end[rows[is_repeat]], end[node[is_repeat]])
    modules = ThreadRanges(ranges.assign(end_ns=end), rows)
    parent = np.full(len(ranges), NONE)
    parent[rows] = modules.parents()
    first_call = pd.Series(rows[~is_repeat], instance[rows[~is_repeat]]).groupby(level=0).first()
    orphans = rows[is_repeat & (parent[rows] == NONE)]
    parent[orphans] = take(parent, first_call.reindex(instance[orphans], fill_value=NONE).to_numpy())
    return modules, parent


def _backward_nodes(ranges: pd.DataFrame) -> tuple[ThreadRanges, Ints]:
    """Find the calls of autograd's nodes. Also return, for each range, the forward operator that made it, or NONE."""
    is_node, sequence = named(ranges.folded, _BACKWARD_NODE), ranges.sequence.to_numpy().copy()
    # The engine's range holds the node's own and the sums that follow it, and is the one that is kept. In NVTX only the
    # inner range has the sequence number.
    both = ThreadRanges(ranges, np.flatnonzero(is_node))
    outer = both.parents()
    is_inner = (outer != NONE) & ~named(ranges.folded, "autograd::engine::")[both.rows]
    sequence[outer[is_inner]] = np.maximum(sequence[outer[is_inner]], sequence[both.rows[is_inner]])
    nodes = ThreadRanges(ranges, both.rows[~is_inner])
    operators = np.flatnonzero((sequence != NONE) & ~is_node)

    def with_keys(rows: Ints, within: Ints) -> pd.DataFrame:
        # Each thread counts for itself, so what is recomputed within a node matches only the nodes within that one.
        keys = {"pid": ranges.pid.to_numpy()[rows], "sequence": sequence[rows], "within": within.astype(np.int64)}
        return pd.DataFrame({**keys, "time": ranges.start_ns.to_numpy()[rows], "row": rows}).sort_values("time")

    # Operators that make no node show the next one's number, so the last with a node's number made it.
    left, right = (
        with_keys(nodes.rows, nodes.parents()),
        with_keys(operators, nodes.open_at_start_of(ranges, operators)),
    )
    pairs = pd.merge_asof(left, right, on="time", by=["pid", "sequence", "within"]).dropna()
    forward_operator = np.full(len(ranges), NONE)
    forward_operator[pairs.row_x.to_numpy(np.int64)] = pairs.row_y.to_numpy(np.int64)
    return nodes, forward_operator


def _from_jax_scopes(work: pd.DataFrame) -> Modules:
    """Place work by JAX's name stacks. A scope's calls are the runs of compiled programs in which it had work."""
    stacks, code = work.scope.cat.categories, codes_of(work.scope)
    path_of_stack = [_named_scopes(stack) for stack in stacks]
    paths = list(dict.fromkeys(path[:depth] for path in path_of_stack for depth in range(1, len(path) + 1)))
    row_of = {(): NONE} | {path: row for row, path in enumerate(paths)}
    of_work = np.array([row_of[path] for path in path_of_stack], np.int32)[code]
    parent = np.array([row_of[path[:-1]] for path in paths], np.int32)

    # A run with work in a scope has work in all its ancestors too.
    levels, level = [], pd.DataFrame({"module": of_work, "run": work.operator.to_numpy()})
    while len(level := level[level.module != NONE].drop_duplicates()):
        levels.append(level)
        level = level.assign(module=parent[level.module.to_numpy()])
    counts = np.bincount(pd.concat(levels).drop_duplicates().module if levels else [], minlength=len(paths))
    names = [path[-1] for path in paths]
    kinds = [re.sub(r"(?<=\D)[_.]?\d+$", "", name) for name in names]
    backward = np.array(["transpose(" in stack for stack in stacks], bool)[code] & (of_work != NONE)
    return Modules(table(MODULES, name=names, parent=parent, kind=kinds, calls=counts), of_work, backward)


def _named_scopes(stack: str) -> tuple[str, ...]:
    """Reduce a stack such as `jit(step)/transpose(jvp(block0))/mlp/dot_general` to its named scopes: block0, mlp."""
    scopes = []
    for name in re.findall(r"(?:[^/()]|\([^/]*\))+", stack.partition(";")[0])[:-1]:  # the last is the primitive
        while transform := _JAX_TRANSFORM.fullmatch(name):
            name = "" if transform[1] in ("jit", "pjit", "pmap") else transform[2]
        if not _JAX_CONTROL_FLOW.fullmatch(name):
            scopes.append(name)
    return tuple(scopes)
