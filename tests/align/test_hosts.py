import pytest

from tests.support.captures import aligned, gpu, power, program, trace
from tracemerge.align.hosts import by_host
from tracemerge.model.capture import Capture
from tracemerge.model.columns.tables import COUNTERS, table
from tracemerge.model.errors import TracemergeError
from tracemerge.model.hardware import Device, Sensor
from tracemerge.model.options import AlignOptions
from tracemerge.readers.repeats import outline_of

COUNTED = Capture(
    "ncu.csv",
    "ncu",
    "127.0.0.1",
    devices=(gpu(9),),
    counters=table(COUNTERS, launch=[0], kernel="k", metric="m", value=1),
)


def traced(source, host=None, device=None):
    """With no tables, as a first look at a file gives it."""
    return Capture(source, "nsys", host, devices=(device or Device(ordinal=0),))


def measured(source, host=None, device=None):
    return Capture(source, "recording", host, devices=(device or Device(),), sensors=(Sensor("gpu", devices=(0,)),))


def groups(*captures, **options):
    outlines = list(map(outline_of, captures))
    return {host: [c.source for c in found] for host, found in by_host(outlines, AlignOptions(**options)).items()}


def test_a_uuid_outranks_a_containers_host_name():
    found = groups(traced("t", "3f9c", gpu(1)), measured("a", "n0", gpu(0)), measured("b", "n1", gpu(1)))
    assert found == {"n1": ["t", "b"], "n0": ["a"]}


def test_one_gpu_under_two_names_is_one_host_with_all_that_those_names_hold():
    first, second = (
        Capture(n, "recording", n, devices=(gpu(at), gpu(1)), sensors=(Sensor("gpu"),))
        for n, at in (("a", 0), ("b", 2))
    )
    assert groups(first, traced("t", "a"), second, traced("u", "pod", gpu(0))) == {"b": ["a", "t", "b", "u"]}
    namesakes = traced("t", "pod", gpu(0)), traced("u", "pod", gpu(1))
    assert groups(*namesakes, measured("a", "n0", gpu(0)), measured("b", "n1", gpu(1))) == {
        "n0": ["t", "a"],
        "n1": ["u", "b"],
    }


def test_spellings_of_one_host():
    assert groups(traced("t", "Node1.hpc.example"), measured("a", "node1:8001"), measured("b", "node1")) == {
        "node1": ["t", "a", "b"]
    }
    hosts = ("n.east", "n.west", "10.0.0.1", "10.0.0.2")
    assert tuple(groups(*(measured(host, host) for host in hosts))) == hosts


def test_an_unnamed_file_goes_to_the_only_host_or_that_of_its_path_or_process():
    two = measured("a", "n1", gpu(0, pids=(5,))), measured("b", "n10", gpu(1, pids=(6,)))
    assert groups(traced("t"), measured("a")) == {None: ["t", "a"]}
    assert groups(traced("t"), two[0]) == {"n1": ["t", "a"]}
    assert groups(traced("run/n10_77.json"), *two)["n10"] == ["run/n10_77.json", "b"]
    assert groups(traced("t", device=Device(pids=(6,))), *two)["n10"] == ["t", "b"]
    with pytest.raises(TracemergeError, match=r"names no host.*n1, n10.*--host t=HOST"):
        groups(traced("t"), *two)


def test_the_host_option():
    two = measured("a", "n1"), measured("b", "n2")
    assert groups(traced("t"), *two, hosts={"": "n2"}) == {"n2": ["t", "b"], "n1": ["a"]}
    assert groups(traced("run/t", "pod"), *two, hosts={"t": "n1"}) == {"n1": ["run/t", "a"], "n2": ["b"]}


def test_trace_and_power_of_different_hosts_are_refused_with_both_spans():
    run = program()
    own = power(run)
    for fields in ({}, {"sensors": own.sensors, "readings": own.readings}):
        with pytest.raises(TracemergeError, match=r"host a \(.*UTC for.*from b \(.*UTC for.*--host trace=b"):
            groups(trace(run, host="a", **fields), power(run, host="b", devices=[gpu(1)]))


@pytest.mark.parametrize("option", [{"hosts": {"x": "n"}}, {"offsets": {"x": 1}}, {"device_map": {"x:0": "0"}}])
def test_an_option_that_names_no_input_is_refused(option):
    with pytest.raises(TracemergeError, match=r"names x.*Name one of: .*t"):
        groups(traced("t"), measured("a"), **option)


def test_counters_disturb_nothing():
    assert groups(COUNTED, traced("t"), measured("a", "n1")) == {"n1": ["t", "a", "ncu.csv"]}
    assert groups(COUNTED, measured("a", "n1"), measured("b", "n2")) == {"n1": ["a", "ncu.csv"], "n2": ["b"]}
    assert groups(COUNTED) == {None: ["ncu.csv"]}
    timeline = aligned(COUNTED, trace(program()), power(program()))
    assert (len(timeline.devices), timeline.inputs[-1].method) == (1, "untimed")
    assert not len(aligned(COUNTED).work)
