"""Scientific and data work on arrays, in CuPy. Each function returns the step."""

import cupy as cp
import cupyx
from cupyx.scipy import ndimage, sparse


def spectral():
    """A pseudo-spectral step in double precision, and filtering of images in single."""
    field, images = cp.random.rand(320, 320, 320), cp.random.rand(48, 1024, 1024, dtype=cp.float32)
    damping = cp.random.rand(320, 320, 161)

    def step():
        slope = cp.fft.irfftn(cp.fft.rfftn(field) * damping * 1j)
        (field * slope + cp.sin(slope)).sum()
        abs(cp.fft.ifft2(cp.fft.fft2(images) * images)).max()

    return step


def dense():
    """Products and factorisations in double precision."""
    a, batch = cp.random.rand(4096, 4096), cp.random.rand(20_000, 32, 32)
    wide, vector = cp.random.rand(16384, 16384), cp.random.rand(16384)

    def step():
        normal = a @ a.T + 4096 * cp.eye(4096)
        cp.linalg.cholesky(normal)
        cp.linalg.solve(normal, a)
        for _ in range(4):
            batch @ batch
            wide.T @ (wide @ vector)

    return step


def pagerank():
    """Sparse products over a random graph, in both precisions."""
    nodes, degree = 3_000_000, 14
    columns = cp.random.randint(0, nodes, nodes * degree, dtype=cp.int32)
    starts = cp.arange(0, nodes * degree + 1, degree, dtype=cp.int32)
    links = sparse.csr_matrix((cp.random.rand(nodes * degree), columns, starts), (nodes, nodes))
    single, features = links.astype(cp.float32), cp.asfortranarray(cp.random.rand(nodes, 8, dtype=cp.float32))
    start = cp.random.rand(nodes)

    def step():
        rank = start
        for _ in range(10):
            rank = 0.85 * (links @ rank) + 0.15 / nodes
            rank /= cp.linalg.norm(rank)
            rank.dot(start)
        single @ features

    return step


def analytics():
    """Sorting, searching, scans and histograms, with copies to and from the host."""
    keys, values = cp.random.randint(0, 1 << 20, 60_000_000, dtype=cp.int32), cp.random.rand(60_000_000, dtype="f")
    host = cupyx.empty_pinned(30_000_000, "f")

    def step():
        order = cp.argsort(keys)
        cp.searchsorted(keys[order], keys[:10_000_000])
        cp.cumsum(values[order])
        cp.bincount(keys, values)
        values[values > 0.5].var()
        values[: len(host)].get(out=host)
        values[: len(host)].set(host)

    return step


def simulation():
    """Monte Carlo paths and stencils, as fused and as plain array expressions."""
    price = cp.ElementwiseKernel(
        "T z", "T y", "T s = 100; for (int t = 1; t < 24; t++) s *= exp(T(0.01) * sin(z * t)); y = log(s)", "price"
    )
    grid = cp.random.rand(6144, 6144)

    def step():
        for dtype in (cp.float32, cp.float64):
            cp.maximum(price(cp.random.standard_normal(30_000_000, dtype=dtype)) - 4.6, 0).mean()
        inner = grid[1:-1, 1:-1]
        (grid[2:, 1:-1] + grid[:-2, 1:-1] + grid[1:-1, 2:] + grid[1:-1, :-2] - 4 * inner) / cp.sqrt(inner + 1)
        ndimage.gaussian_filter(grid, 2)
        grid.T.copy()

    return step
