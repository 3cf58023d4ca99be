"""Simulations in CuPy that waste energy in ordinary ways. As in changes.py, `change` applies one advice."""

import cupy as cp
import numpy as np

_RELAX = r"""
extern "C" __global__ void relax_patches(const double* old, double* next, int first) {
    int x = threadIdx.x, y = blockIdx.x, side = blockDim.x;
    long at = ((long)(first + blockIdx.y) * side + y) * side + x;
    if (x > 0 && y > 0 && x < side - 1 && y < side - 1)
        next[at] = 0.25 * (old[at - 1] + old[at + 1] + old[at - side] + old[at + side]);
}
"""


def _fluxes(height, east, north):
    pressure = 4.905 * height * height
    return east * east / height + pressure, east * north / height, north * north / height + pressure


def _advanced(right, left, above, below, flux_right, flux_left, flux_above, flux_below):
    return 0.25 * (right + left + above + below) - 0.02 * (flux_right - flux_left + flux_above - flux_below)


def shallow_water(change=None, side=4096):
    """The Lax–Friedrichs scheme as array expressions, with a snapshot of the height for the host after each step."""
    fluxes, advanced = map(cp.fuse, (_fluxes, _advanced)) if change == "unfused_elementwise" else (_fluxes, _advanced)
    fields = [1 + 0.01 * cp.random.rand(side, side), cp.zeros((side, side)), cp.zeros((side, side))]
    snapshot = cp.zeros((side, side)) if change == "transfers" else np.zeros((side, side))
    right, left, above, below = np.s_[1:-1, 2:], np.s_[1:-1, :-2], np.s_[2:, 1:-1], np.s_[:-2, 1:-1]

    def step():
        for _ in range(6):
            east_east, east_north, north_north = fluxes(*fields)
            flows = (fields[1], fields[2]), (east_east, east_north), (east_north, north_north)
            for field, (along, across) in zip(fields, flows, strict=True):
                neighbours = field[right], field[left], field[above], field[below]
                field[1:-1, 1:-1] = advanced(*neighbours, along[right], along[left], across[above], across[below])
        if change == "transfers":
            snapshot[...] = fields[0]
        else:
            fields[0].get(out=snapshot)

    return step


def patches(change=None, count=256, side=256):
    """Relaxation on the patches of a refined mesh, with one launch and one fence for each patch."""
    relax, grids = cp.RawKernel(_RELAX, "relax_patches"), cp.random.rand(2, count, side, side)
    at_once = 4 if change == "tiny_kernels" else 1
    firsts, device = [np.int32(first) for first in range(0, count, at_once)], cp.cuda.Device()

    def step():
        for old, new in ((grids[0], grids[1]), (grids[1], grids[0])) * 2:
            for first in firsts:
                relax((side, at_once), (side,), (old, new, first))
                if change != "needless_fences":
                    device.synchronize()

    return step
