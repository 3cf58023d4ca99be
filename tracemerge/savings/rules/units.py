"""Rules for work that leaves the GPU's units unused: its tensor cores, or most of its multiprocessors."""

from dataclasses import replace

import numpy as np

from tracemerge.model.columns.tables import Flags
from tracemerge.savings.model import Change
from tracemerge.savings.program import Program
from tracemerge.savings.rules.finding import Finding, host_factor, how_many, mostly_in, share_of_time, three_cases
from tracemerge.savings.rules.waits import bare_fences, fewer_waits, long_pauses

_FIXED_S = 2e-6  # what any kernel takes, however little it does
_TINY_S = 10e-6
_FEW_BLOCKS = 64  # about half of a large GPU's multiprocessors
_FEW_ROWS = r"(?:^|, )\w+\[(?:[1-9]|[1-5]\d|6[0-4]),\d+\], \w+\[\d+,\d+\]$"  # a product's left factor has up to 64
_NARROW_TILE = r"nvjet\w*_(?:\d+x(?:8|16|24|32)|(?:8|16|24|32)x\d+)_\d"


def full_precision_products(program: Program) -> Finding | None:
    """Find matrix products in single precision, which use no tensor cores.

    TF32 has seven to eight times their peak rate on an A100 or H100, at a higher power.
    """
    chosen = program.among("operation", "plain_product") & program.among("precision", "single") & program.recurs
    chosen &= program.work_s > 2 * _TINY_S
    if not chosen.any():
        return None

    def on_tensor_cores(share: float) -> Change:
        left = np.where(chosen, share + (1 - share) * _TINY_S / np.maximum(program.work_s, _TINY_S), 1)
        return Change(time=left, energy=np.minimum(1.3 * left, 1))

    how = "`torch.set_float32_matmul_precision('high')`" if program.uses_pytorch else "TF32 in your library"
    return Finding(
        seen=f"Products in single precision use no tensor cores, and take "
        f"{share_of_time(program, program.work_s * chosen)}{mostly_in(program, program.work_s * chosen)}.",
        remedy=f"If 10 bits of mantissa in their factors will do, allow {how}, or use half precision.",
        check="the family matmul should have shrunk, and your results should still be good enough.",
        changes=three_cases(on_tensor_cores, (0.45, 0.18, 0.11)),
    )


def small_batch(program: Program) -> Finding | None:
    """Find a model whose kernels are too small to fill the GPU.

    With twice the batch, launches and whatever only reads the weights are needed half as often.
    """
    reads_weights = _reads_weights(program)
    is_small = program.among("kind", "kernel") & (
        (program.column("blocks") < _FEW_BLOCKS) | (program.work_s < _TINY_S / 2)
    )
    chosen = (is_small | reads_weights) & ~program.among("family", "communication") & program.recurs
    if not program.is_neural_network or program.total(program.work_s, chosen) < 0.4 * program.total(program.work_s):
        return None
    halved = reads_weights | program.among("family", "optimizer")

    def with_double_batch(share: float) -> Change:
        left = np.where(chosen | halved, share, min(share + 0.45, 1))
        energy = np.where(halved, share, np.where(chosen, min(share + 0.25, 1), left))
        host = host_factor(program, np.where(long_pauses(program), 1, share))
        return Change(time=left, energy=energy, launches=share, host=host)

    return Finding(
        seen=f"Kernels that are too small to fill the GPU, or that only read the weights, do "
        f"{program.total(program.work_s, chosen) / program.total(program.work_s):.0%} of its work.",
        remedy="If memory and latency allow, double the batch. The saving is for the same number of samples.",
        check="compare the energy per sample, with `--work`.",
        changes=three_cases(with_double_batch, (0.72, 0.55, 0.48)),
    )


def tiny_kernels(program: Program) -> Finding | None:
    """Find a simulation whose kernels are mostly tiny. For a neural network, `unfused_elementwise` does this.

    Joining kernels saves their launches, and the fixed time that any kernel takes.
    """
    kernels = program.among("kind", "kernel")
    chosen = kernels & (program.work_s < _TINY_S) & program.recurs
    if program.is_neural_network or program.total(chosen) <= program.total(kernels) / 2:
        return None

    last_work = np.maximum.accumulate(np.where(program.is_work, np.arange(len(chosen)), 0))
    fences = bare_fences(program) & chosen[last_work]  # a joined kernel needs only one of its parts' fences

    def after_joining(share: float) -> Change:
        launches = np.where(chosen, share, 1)
        left = 1 - (1 - launches) * _FIXED_S / np.maximum(program.work_s, _FIXED_S)
        host = host_factor(program, np.where((chosen | fences) & ~long_pauses(program), share, 1))
        return replace(fewer_waits(program, fences, share), time=left, energy=left, launches=launches, host=host)

    return Finding(
        seen=f"{how_many(program, chosen, 'kernel')} run for under {_TINY_S * 1e6:.0f} µs each"
        f"{mostly_in(program, chosen * 1.0)}.",
        remedy="Join neighbouring loops, or handle several patches or fields in one launch. "
        "The saving is for a quarter as many.",
        check="there should be far fewer launches, and less idle energy.",
        changes=three_cases(after_joining, (0.5, 0.25, 0.1)),
    )


def _reads_weights(program: Program) -> Flags:
    """Flag the products with so few rows that their time goes to reading the other factor."""
    has_few_rows = program.origins.inputs.str.contains(_FEW_ROWS).to_numpy(bool)[program.origin]
    is_narrow = has_few_rows | program.named(_NARROW_TILE) | program.among("operation", "vector_product")
    return np.asarray(program.among("family", "matmul") & is_narrow)
