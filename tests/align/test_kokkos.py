import numpy as np
import pandas as pd

from tracemerge.align.launches import name_by_kokkos_labels, with_kokkos_labels, with_labelled_shapes
from tracemerge.model.columns.tables import LAUNCH_SHAPES, NONE, RANGES, WORK, table

MARKED = table(
    RANGES,
    start_ns=np.arange(4),
    end_ns=np.arange(4) + 1,
    name=["solve", "kokkos: axpy", "dot", "aten::add"],
    role=["region", "region", "launch", "label"],
    domain=["", "", "Kokkos Cuda:0", ""],
)


def test_labels_are_not_regions_and_without_a_trace_not_executions():
    assert with_kokkos_labels(MARKED, traced=True).role.tolist() == ["region", "label", "label", "label"]
    assert with_kokkos_labels(MARKED, traced=False).role.tolist() == ["region", "launch", "launch", "label"]


def test_only_kernels_under_a_kokkos_label_take_its_name():
    ranges = with_kokkos_labels(MARKED, traced=True)
    work = table(WORK, start_ns=np.arange(5), end_ns=np.arange(5), name=[*"ffaom"], kind=["kernel"] * 4 + ["copy"])
    work = work.assign(short_name=pd.Categorical(["launch", "launch", "add", "own", "memcpy"]))
    renamed = name_by_kokkos_labels(work, ranges.assign(folded=ranges.name), np.array([1, 2, 3, NONE, 1]))
    assert renamed.short_name.tolist() == ["axpy", "dot", "add", "own", "memcpy"]
    assert renamed.name.tolist() == ["f [axpy]", "f [dot]", *"aom"]
    shapes = with_labelled_shapes(table(LAUNCH_SHAPES, name=["f", "a"], shape=0, blocks=[132, 8]), renamed)
    assert dict(zip(shapes.name, shapes.blocks, strict=True)) == {"f": 132, "a": 8, "f [axpy]": 132, "f [dot]": 132}
