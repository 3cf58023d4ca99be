from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracemerge
from tests.support.programs import ALIKE, training
from tests.support.results import enlarged
from tracemerge.report import figures, names, pictures
from tracemerge.totals.headline import run_totals


def test_the_flame_graph_accounts_for_every_joule():
    result = tracemerge.merge(*training(extra=["fill"]))
    frames, total = pictures.flame_graph(result, 100), run_totals(result).total_j
    assert sum(frame.value for frame in frames[1:] if frame.kind != "region") == pytest.approx(total)
    assert [frame.width * total for frame in frames] == pytest.approx([frame.value for frame in frames])
    for frame in frames[1:]:
        above = [other for other in frames if other.depth == frame.depth - 1]
        assert any(a.left - 1e-9 <= frame.left and frame.left + frame.width <= a.left + a.width + 1e-9 for a in above)


def test_one_odd_rank_among_thousands_stays_visible():
    result = enlarged(tracemerge.merge(*training(steps=2), step="step"), names=20)
    rows = result.process_regions
    rows = rows.assign(energy_j=np.where(rows["rank"] == 2_777, 15.0, 10.0), idle_j=0.0)
    heat = pictures.heat_map(replace(result, process_regions=rows))
    assert heat.values.shape == (20, 128)
    (column,) = np.flatnonzero(heat.excess[0])
    assert (heat.excess[0, column], heat.processes[heat.process[0, column]]) == (0.5, "rank 2777 on node694")


def test_a_hosts_gpus_are_summed_though_read_at_different_times():
    result = tracemerge.merge(training(steps=2)[1])
    other = result.power.assign(sensor="other", time_ns=result.power.time_ns + 7_000_000, measured_w=50.0)
    sensors = pd.concat([result.sensors, result.sensors.assign(id="other")], ignore_index=True)
    lines = pictures.power_lines(replace(result, power=pd.concat([result.power, other]), sensors=sensors), "node0")
    (label, total), (_, first), _ = lines.items()
    assert label == "Sum of 2 GPU sensors" and total.reconstructed_w.isna().all()
    assert total.measured_w[:-1].to_numpy() == pytest.approx(first.measured_w[1:-1].to_numpy() + 50)


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        (figures.joules(1.147e-4, 1.136e-4, 1.158e-4), "114.7 ± 1.1 µJ"),
        (figures.joules(33.81, 33.47, 34.15), "33.8 ± 0.3 J"),
        (figures.share(23.4, 100, half_width=9), "23%"),
        (figures.share(23.4, 100, half_width=0.3), "23.4%"),
        (figures.share(0.001, 100, half_width=0), "<0.1%"),
        (names.per("movies"), " per movies"),
        (names.per("cell_updates"), " per cell_updates"),
        (names.per("output_token"), " per output token"),
        (names.path_name(("outermost", "middle", "inner"), 18), "… > middle > inner"),
        (names.one_line("a\x1b[2Jb"), "a�[2Jb"),
    ],
)
def test_wording(shown, expected):
    assert str(shown) == expected


@pytest.mark.parametrize("most", [6, 12, 30, 60, 100, 130, 200])
def test_labels_fit_and_differ_where_names_do(most):
    paths = [(outer * 30, "layer" * 9, "forward") for outer in "ab"]
    whole = [*ALIKE, *paths, "x" * 300, "x" * 301, "a\x00", "a\x01", "short", ALIKE[0]]
    labels = names.labels(whole, most)
    assert len(set(labels)) == len(set(whole)) and max(map(len, labels)) <= most
    assert labels[-2:] == ["short", labels[0]]
    if most >= 30:
        assert "nt" in labels[3] and "128x256" in labels[3] and labels[3].startswith("sm90")


def test_labels_are_whole_words_that_say_what_a_kernel_does():
    batch_norm = [
        f"batch_norm_{what}_channels_last_kernel" for what in ("backward_reduce", "backward_elemt", "collect")
    ]
    elementwise = [f"vectorized_elementwise_kernel[{what}]" for what in ("MulFunctor", "silu_kernel")]
    assert names.labels([*batch_norm, *elementwise], 24) == [
        "batch…backward_reduce…",
        "batch…backward_elemt…",
        "batch_norm_collect…",
        "vectorized…MulFunctor]",
        "vectorized…silu_kernel]",
    ]


def test_a_name_in_a_sentence_keeps_what_tells_it_from_those_that_are_not_named():
    named = [names.label(name, among=ALIKE) for name in ALIKE]
    assert len(set(named)) == len(ALIKE) and "nt_" in named[3] and "128x256" in named[3]


@given(st.lists(st.text(max_size=60) | st.lists(st.text(max_size=20), max_size=4).map(tuple)), st.integers(6, 40))
def test_any_names_get_printable_labels_that_fit(whole, most):
    assert all(len(label) <= most and label.isprintable() for label in names.labels(whole, most))
