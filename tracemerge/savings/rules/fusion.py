"""Rules for work that one kernel could do in the place of many, and for work that is done twice."""

import re

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import Flags, Floats, group_ids
from tracemerge.savings.model import Change
from tracemerge.savings.program import Program
from tracemerge.savings.rules.finding import Finding, host_factor, how_many, mostly_in, runs, share_of_time, three_cases

_SIMPLE = ("elementwise", "contiguous_elementwise", "concatenation", "fill", "device_copy", "random", "reduction")
_EAGER = r"at::native|softmax_warp|cudnn::bn_|^cupy_|^[Mm]em(?:set|cpy)"  # kernels that no compiler wrote
_PRODUCTS = ("tensor_product", "plain_product")


def unfused_elementwise(program: Program) -> Finding | None:
    """Find chains of elementwise kernels that a compiler could fuse into one.

    Their time goes to moving memory. A fused kernel moves what the chain's longest does, and of the others' only the
    inputs that are new and the outputs that are saved.
    """
    chosen = _eager(program, *_SIMPLE, "normalization", "softmax") & ~_optimizer(program) & ~_attention(program)[0]
    chain, work_s = runs(program, chosen), program.work_s * chosen
    longest_s = pd.Series(work_s).groupby(chain).transform("max").to_numpy()
    length = np.bincount(chain, chosen & (work_s > longest_s / 100))[chain]
    chosen &= length > 1
    if not chosen.any():
        return None
    chain_s = np.maximum(np.bincount(chain, work_s)[chain], 1e-12)

    def after_fusing(of_longest: float, of_others: float, kernels: float) -> Change:
        left = np.where(chosen, (of_longest * longest_s + of_others * (chain_s - longest_s)) / chain_s, 1)
        launches = np.where(chosen, np.minimum(kernels / np.maximum(length, 1), 1), 1)
        return Change(time=left, energy=left, launches=launches, host=host_factor(program, launches))

    compiler = "`cupy.fuse` or an `ElementwiseKernel`" if program.named("^cupy_")[chosen].any() else "`torch.compile`"
    return Finding(
        seen=f"{how_many(program, chosen, 'elementwise kernel')}, with casts and copies, pass whole arrays to one "
        f"another and take {share_of_time(program, work_s * chosen)}{mostly_in(program, work_s * chosen)}.",
        remedy=f"Fuse them with {compiler}.",
        check="the families elementwise and copy should have shrunk.",
        # At best the longest shrinks too, since it no longer moves intermediate values in a wider type.
        changes=(after_fusing(1, 0.5, kernels=4), after_fusing(1, 0.15, kernels=1.5), after_fusing(0.75, 0, kernels=1)),
    )


def unfused_optimizer(program: Program) -> Finding | None:
    """Find an optimizer that passes over the parameters several times.

    For each parameter, Adam's separate passes move 18 to 20 words, and a fused one 7. SGD's move 8 to 11, and fused 5.
    """
    chosen = _optimizer(program)
    if len(set(program.categories("full_name")[chosen])) < 2 or program.named(r"Fused(?:Adam|Sgd)|AdamFunctor").any():
        return None
    is_adam = program.named("PointwiseOp|addcdiv")[chosen].any()

    def after_fusing(share: float) -> Change:
        left = np.where(chosen, share, 1)
        return Change(time=left, energy=left, launches=left**2, host=host_factor(program, left**2))

    return Finding(
        seen=f"The optimizer makes several passes over the parameters, in {how_many(program, chosen, 'kernel')} that "
        f"take {share_of_time(program, program.work_s * chosen)}.",
        remedy="Give it `fused=True`.",
        check="the family optimizer should have shrunk to one sort of kernel.",
        changes=three_cases(after_fusing, (0.48, 0.37, 0.3) if is_adam else (0.85, 0.6, 0.45)),
    )


def unfused_attention(program: Program) -> Finding | None:
    """Find attention that is written out as products and a softmax.

    A fused kernel never stores the scores, and needs about half of the time that their softmax alone takes.
    """
    chosen, beside = _attention(program)
    if not chosen.any():
        return None
    whole_s = program.total(program.work_s, chosen)
    if (program.among("operation", "tensor_product") & program.among("precision", "half")).any():
        base_s, shares = program.total(program.work_s, chosen & program.among("operation", "softmax")), (1.0, 0.5, 0.2)
    else:  # in single precision, it is about as fast as the products were
        base_s, shares = program.total(program.work_s, chosen & program.among("operation", *_PRODUCTS)), (1.6, 1.0, 0.6)

    def after_fusing(share: float, beside_left: float) -> Change:
        left = np.select([chosen, beside], [min(share * base_s / whole_s, 0.95), beside_left], 1)
        launches = np.where(chosen, 0.3, 1)
        hotter = np.where(chosen, 1.25, 1)  # than kernels that wait for memory
        return Change(
            time=left, energy=np.minimum(left * hotter, 1), launches=launches, host=host_factor(program, launches)
        )

    return Finding(
        seen="Attention is written out as products and a softmax, which store every score and take "
        f"{share_of_time(program, program.work_s * chosen)}{mostly_in(program, program.work_s * chosen)}.",
        remedy="Call `scaled_dot_product_attention`, with a mask and a type that its fused kernels accept.",
        check="the family attention should have taken the place of the softmax.",
        changes=(after_fusing(shares[0], 1), after_fusing(shares[1], 0.5), after_fusing(shares[2], 0)),
    )


def recomputation(program: Program) -> Finding | None:
    """Find activation checkpointing, which shows as runs of the forward pass's kernels within the backward pass."""
    chosen = (_repeats_forward(program) | (program.inside("rematted_computation") & program.is_work)) & program.recurs
    if not chosen.any():
        return None

    def after_storing(share: float) -> Change:
        left = np.where(chosen, share, 1)
        return Change(time=left, energy=left, launches=left, host=host_factor(program, left))

    return Finding(
        seen=f"The backward pass repeats {how_many(program, chosen, 'kernel')} of the forward pass, which take "
        f"{share_of_time(program, program.work_s * chosen)}.",
        remedy="If memory allows, turn off activation checkpointing, or keep it for fewer layers.",
        check="the backward pass should launch that many fewer.",
        changes=three_cases(after_storing, (0.12, 0, 0)),
    )


def _eager(program: Program, *operations: str) -> Flags:
    """Flag the recurring kernels with these operations that no compiler has fused yet."""
    return program.among("operation", *operations) & program.named(_EAGER) & program.recurs


def _optimizer(program: Program) -> Flags:
    """Flag an unfused optimizer: PyTorch's `foreach` kernels, or a run of simple kernels with Adam's `addcdiv`."""
    passes = program.named(r"multi_tensor_apply.*(?:Unary|Binary|Ternary|Pointwise)Op") & program.recurs
    simple = _eager(program, *_SIMPLE) & ~program.column("backward")
    run = runs(program, simple)
    return np.asarray(passes | (simple & np.isin(run, run[simple & program.named("addcdiv")])))


def _attention(program: Program) -> tuple[Flags, Flags]:
    """Flag the products around a softmax or its gradient with all between them, and the few copies beside those."""
    softmax = program.among("operation", "softmax") & ~program.named(r"(?i)log_?softmax")
    # Spell the work in letters, to search it: g for softmax's gradient, s for softmax, p for product, e for simple.
    letters = np.select(
        [
            softmax & program.named(r"(?i)backward|bwd"),
            softmax,
            program.among("operation", *_PRODUCTS),
            program.among("operation", *_SIMPLE) & ~program.named("nll_loss"),
        ],
        [ord(letter) for letter in "gspe"],
        ord("x"),
    )
    rows = np.flatnonzero(program.is_work)
    chosen, beside = np.zeros((2, len(letters)), bool)
    sequence = letters[rows].astype(np.uint8).tobytes()
    for match in re.finditer(rb"pe*se*p|pe*pe*ge*pe*p", sequence) if softmax.any() else ():
        chosen[rows[match.start() : match.end()]] = True
        beside[rows[max(match.start() - 3, 0) : match.end() + 2]] = True
    return chosen & program.recurs, beside & ~chosen & (letters == ord("e")) & program.recurs


def _repeats_forward(program: Program) -> Flags:
    """Flag the runs of backward work that the forward pass has too, and that hold more than elementwise kernels."""
    rows = np.flatnonzero(program.is_work)
    backward, found = program.column("backward")[rows], np.zeros(len(program.is_work), bool)
    operators = [next((name for name in names if name.startswith("aten::")), "") for names in program.contexts]
    length = 3 if any(operators) else 6  # kernels alone are more often alike by chance
    if not backward.any() or len(rows) < length:
        return found
    origins = program.origins
    # Look for each window of `length` backward launches among the forward pass's windows.
    sort = group_ids(*(pd.factorize(pd.Series(one))[0] for one in (origins.full_name, origins.blocks, operators)))[0]
    windows = np.lib.stride_tricks.sliding_window_view(sort[program.origin[rows]], length)
    sequence = group_ids(*windows.T)[0]
    in_backward: Floats = np.convolve(backward, np.ones(length), "valid")
    repeated = (in_backward == length) & np.isin(sequence, sequence[in_backward == 0])
    found[rows] = np.convolve(repeated, np.ones(length)) > 0
    run = runs(program, found)
    return found & np.isin(run, run[found & program.among("family", "matmul", "convolution", "attention")])
