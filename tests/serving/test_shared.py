"""Several servers on one node, requests grouped by label, and the choice of GPUs."""

import json
import lzma
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tracemerge
from tests.support import FIXTURES, codes, printed, row, said, summary
from tests.support.captures import program
from tests.support.files import Nsys, uuid, write_recording
from tests.support.reading import read
from tests.support.serving import Server, serve, write_log
from tracemerge import TracemergeError
from tracemerge.model.gpu_lists import parse_gpus, spell_gpus


@cache
def models():
    """A busy small model on GPU 0, and a large one with few requests on GPUs 1 and 2."""
    return serve(Server(2048), 12, users=24), serve(Server(2048, gpus=2, slowness=3), 12, seed=1, rate=1.5)


def node(hosts=("node0", "node0")):
    """Write the recordings. Return them, and a log of both models with each request's true energy."""
    small, large = models()
    moved = {(gpu + 1, signal): series for (gpu, signal), series in large.readings.items()}
    by_host = {hosts[0]: dict(small.readings)}
    by_host.setdefault(hosts[1], {}).update(moved)
    files = [write_recording(series, f"{host}.parquet", host) for host, series in by_host.items()]
    logs = (
        run.log().assign(model=name, gpu=gpu, true_j=run.energy_j)
        for run, name, gpu in ((small, "small", "0"), (large, "large", "1-2"))
    )
    log = pd.concat(logs, ignore_index=True)
    return files, log.assign(tenant=np.where(log.input_tokens > 500, "long", "short"))


def assert_groups(result, log, by, tolerance=0.02):
    groups, truth = result.groups[result.groups.by == by].set_index("name"), log.groupby(by).true_j.sum()
    assert groups.energy_j.to_dict() == pytest.approx(truth.to_dict(), rel=tolerance)
    assert truth[groups.index].between(groups.low_j, groups.high_j).all() and groups.resolved.all()
    assert groups.calls.to_dict() == log[by].value_counts().to_dict()
    assert np.allclose(groups.per_token_j * log.groupby(by).output_tokens.sum()[groups.index], groups.energy_j)


@pytest.mark.parametrize("hosts", [("node0", "node0"), ("node0", "node1")])
def test_a_column_binds_requests_to_their_gpus_and_labels_group_them(hosts):
    files, log = node(hosts)
    result = tracemerge.merge(*files, write_log(log), label=["model", "tenant"], jobs=1)
    rows = result.requests
    assert (rows.energy_j / log.true_j - 1).abs().median() < 0.04 and set(codes(result)) <= {"phases_unresolved"}
    assert log.true_j.between(rows.low_j, rows.high_j).mean() > 0.95
    assert_groups(result, log, "model")
    assert_groups(result, log, "tenant")
    assert_groups(result, log.replace({"1-2": "1,2"}), "gpu")
    assert (rows.gpu.iloc[-1], rows.labels[0]) == ("1,2", f"model=small; tenant={log.tenant[0]}")
    assert rows.concurrency[log.model == "large"].max() < 12 < rows.concurrency[log.model == "small"].median()
    assert result.batches.empty
    tenants = result.groups[result.groups.by == "tenant"]
    assert (tenants.energy_j + tenants.idle_j).sum() == pytest.approx(rows.cost_j.sum())


def test_an_option_binds_a_whole_file_and_the_others_get_the_gpus_that_are_left():
    files, log = node()
    logs = [write_log(rows.drop(columns="gpu"), f"{name}.csv") for name, rows in log.groupby("model", sort=False)]
    result = tracemerge.merge(*files, *logs, gpu={"small.csv": uuid(0)}, label=["source"])
    assert_groups(result, log.assign(source=log.model + ".csv"), "source")
    assert set(codes(result)) <= {"phases_unresolved"}


def test_models_that_are_not_bound_get_bounds_that_reach_their_energy():
    files, log = node()
    result = tracemerge.merge(*files, write_log(log.drop(columns="gpu")), label=["model"])
    for name, true_j in log.groupby("model").true_j.sum().items():
        group = row(result.groups, name)
        assert group["low_j"] < true_j < group["high_j"]
    assert {"replicas", "requests_elsewhere"} & set(codes(result))
    assert log.true_j.between(result.requests.low_j, result.requests.high_j).all()


@pytest.mark.parametrize(
    ("numbers", "code"),
    [
        ({"1-2": "5"}, "unmeasured_work"),
        ({"1-2": "1-3"}, "unmeasured_work"),
        ({"1-2": "0", "0": "1-2"}, "power_mismatch"),
    ],
    ids=["not recorded", "partly recorded", "swapped"],
)
def test_requests_that_are_bound_to_the_wrong_gpus_have_no_figures(numbers, code):
    files, log = node()
    result = tracemerge.merge(*files, write_log(log.assign(gpu=log.gpu.replace(numbers))), label=["tenant"])
    assert list(result.requests.energy_j.isna()) == list(log.gpu.isin(list(numbers)))
    assert "no figures" in said(result, code)[0] and result.groups.energy_j[result.groups.by == "tenant"].isna().all()


def test_two_names_of_one_gpu_do_not_charge_it_twice():
    files, log = node()
    names = log.gpu.mask((log.model == "small") & (log.index % 2 == 0), uuid(0))
    result = tracemerge.merge(*files, write_log(log.assign(gpu=names)), label=["model"])
    assert_groups(result, log, "model")


def test_a_column_of_gpus_models_binds_nothing_and_one_with_a_stray_word_is_refused():
    log = models()[0].log()
    assert set(read(write_log(log.assign(gpu="H100"))).requests.gpu) == {""}
    with pytest.raises(TracemergeError, match="'auto' in the column `gpu` names no GPU"):
        read(write_log(log.assign(gpu=np.where(log.index, "0", "auto"))))


@pytest.mark.parametrize(
    ("words", "names"),
    [
        ("0.000000", "0"),
        ("[3, 1]", "1,3"),
        ("9-11", "9,10,11"),
        ("cuda:0;cuda:1", "0,1"),
        ("GPU 2", "2"),
        ("Node2:0-1,node3:0", "node2:0,node2:1,node3:0"),
        ("gpu07:0", "gpu07:0"),
        ("00000000:0A:00.0", "0000:0a:00.0"),
        ("gpu-14BDBD78", "GPU-14bdbd78"),
        ("H100", ""),
    ],
)
def test_lists_of_gpus(words, names):
    assert spell_gpus(parse_gpus(words)) == names == spell_gpus(parse_gpus(names))


def test_labels_of_json_logs():
    def labels(name, label):
        Path(name).write_bytes(lzma.decompress((FIXTURES / "serving" / "clients" / f"{name}.xz").read_bytes()))
        return list(tracemerge.merge(name, label=[label]).groups.name)

    assert labels("vllm.json", "backend") == [json.loads(Path("vllm.json").read_text())["backend"]]
    assert labels("aiperf.jsonl", "benchmark_phase") == ["profiling", "warmup"]
    assert labels("otel.jsonl", "gen_ai.request.id") == [f"cmpl-{n}" for n in range(4)]
    assert len(labels("otel.jsonl", "service.name")) == 1
    record = {"request_parameters": json.dumps({"custom_labels": {"team": "a"}}), "completion_tokens": 4}
    Path("sglang.log").write_text(
        json.dumps(record | {"request_received_ts": 1.79e9, "request_finished_ts": 1.79e9 + 2})
    )
    assert list(tracemerge.merge("sglang.log", label=["team"]).groups.name) == ["a"]


def test_keys_are_hashed_and_other_labels_stay_text():
    run = models()[0]
    log = run.log().assign(api_key="sk-very-secret", team=np.resize(["<b>007</b>", "007", ""], len(run.requests)))
    log = log.assign(auth="very-secret", user="sk-1very-secret")  # one by its name, and one by its shape
    result = tracemerge.merge(run.recording(), write_log(log), label=["api_key", "auth", "user", "team"], output="out")
    assert set(result.groups.name[result.groups.by == "team"]) == {"<b>007</b>", "007", "(none)"}
    assert not any(b"very-secret" in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    assert "<b>007" not in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": ["team"]}, "requests.csv has no column or attribute 'team'"),
        ({"label": ["phase"]}, "would mix with a trace's groups"),
        ({"gpu": {"": "7"}}, "'7', which is no measured GPU"),
        ({"gpu": {"": "first"}}, "'first', which is no measured GPU"),
        ({"gpu": {"other.csv": "0"}}, "--gpu names other.csv"),
    ],
)
def test_options_that_cannot_apply_are_refused(options, message):
    with pytest.raises(TracemergeError, match=message):
        tracemerge.merge(models()[0].recording(), models()[0].csv(), **options)


def test_the_command_reports_tenants():
    files, log = node()
    found = summary(*files, write_log(log), "--label", "tenant", "--gpu", "0", "--gpu", "1-2")
    long = row([group for group in found["groups"] if group["by"] == "tenant"], "long")
    shown = printed("report", "out", "--plots", "svg")
    assert long["low_j"] < log.true_j[log.tenant == "long"].sum() < long["high_j"]
    assert "Per output token" in shown and "long" in shown and Path("out/plots/label1.svg").exists()


def test_any_merge_can_be_told_which_gpus_to_use():
    run = program(seconds=4.0)
    trace = Nsys(run.seconds, gpus=(0, 1))
    for kernel in run.kernels.itertuples():
        trace.kernel(kernel.name, kernel.start, kernel.end).kernel(
            f"other_{kernel.name}", kernel.start, kernel.end, device=1
        )
    files = trace.write(), write_recording({(gpu, "power_sample"): (run.times, run.readings) for gpu in (0, 1, 2)})
    result = tracemerge.merge(*files, gpu={"": "0"}, output="out")
    assert list(result.sensors.id) == [uuid(0)] and "lost_events" not in codes(result)
    assert result.kernels.set_index("name").energy_j.to_dict() == pytest.approx(run.truth.to_dict(), rel=0.02)
    with pytest.raises(TracemergeError, match="leaves out all traced work"):
        tracemerge.merge(*files, gpu={"": "2"})
    with pytest.raises(TracemergeError, match="--label groups the requests"):
        tracemerge.merge(*files, label=["tenant"])


def test_hosts_with_none_of_the_chosen_gpus_are_left_out():
    files, _ = node(("node0", "node1"))
    result = tracemerge.merge(*files, gpu={"": "node1:2"}, jobs=1)
    assert list(zip(result.sensors.host, result.sensors.id, strict=True)) == [("node1", uuid(2))]
