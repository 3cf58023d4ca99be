"""Against a real VictoriaMetrics, started on the loopback address."""

import socket
import subprocess
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.support import row, summary
from tests.support.omnistat import POWER, T0_MS, lines, mi250, series
from tests.support.processes import until
from tests.support.reading import values
from tracemerge.model.errors import TracemergeError
from tracemerge.readers.text.omnistat import read_server

LONG = [100 + n % 97 for n in range(40_000)]  # more points than the server's range queries allow
DATA = lines(
    *mi250(30),
    *mi250(30, "n2:8001"),
    series("rmsjob_info", [1] * 11, first_s=5, jobid="7"),
    series("rmsjob_info", [1] * 11, "n2:8001", first_s=5, jobid="7"),
    series("rmsjob_annotations", [T0_MS // 1000 + 6] * 5 + [0], first_s=7, marker="solve", jobid="7"),
    series(POWER, LONG, "n3", step_ms=101, card="0"),
    series("rmsjob_info", [1] * len(LONG), "n3", step_ms=101, jobid="8"),
)


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = [f"-storageDataPath={tmp_path_factory.mktemp('data')}", f"-httpListenAddr={address}"]
    flags += ["-retentionPeriod=100y", "-memory.allowedBytes=100MB", "-loggerLevel=ERROR"]

    def call(path, body=None):
        with build_opener(ProxyHandler({})).open(f"http://{address}/{path}", body, timeout=60) as answer:
            return answer.read()

    def healthy():
        with suppress(OSError):
            return call("health")

    def stored():
        call("internal/force_flush")
        return call("api/v1/export?match[]={instance=~'.%2B'}&start=1").count(b"17067") >= DATA.count("17067")

    with subprocess.Popen(["victoria-metrics", *flags]) as server:
        try:
            until(healthy)
            call("api/v1/import", DATA.encode())
            until(stored)
            yield f"http://{address}"
        finally:
            server.kill()


def test_a_job_is_read_host_by_host(url):
    first, second = read_server(url, "7")
    assert (first.host, second.host, list(first.ranges.name)) == ("n1", "n2", ["solve"])
    assert values(second, "power", "GPU 2") == [500] * 11
    assert second.measured_span == ((T0_MS + 5000) * 10**6, (T0_MS + 15000) * 10**6)


def test_merge_reads_the_server(url):
    solve = row(summary("--omnistat", url, "--job", "7")["regions"], "solve")
    assert solve["energy_j"] == pytest.approx(2 * 900 * 5, rel=0.01)  # one host's annotation applies to both


def test_a_long_job_comes_back_sample_for_sample(url):
    (found,) = read_server(url, "8")
    assert values(found) == LONG
    assert found.readings.time_ns.tolist() == [(T0_MS + 101 * n) * 10**6 for n in range(len(LONG))]


def test_a_password_is_not_kept(url):
    assert read_server(url.replace("//", "//me:secret@") + "/", "7")[0].source == url


@pytest.mark.parametrize(
    ("path", "job", "cause"),
    [("", "9", "knows no job 9"), ("", 'a"b', "knows no job"), ("", None, "--job"), ("/elsewhere", "7", "answered 40")],
)
def test_refusals(url, path, job, cause):
    with pytest.raises(TracemergeError, match=cause):
        read_server(url + path, job)


def test_a_server_that_is_not_running():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(TracemergeError, match="Check that the server is running"):
            read_server(f"127.0.0.1:{reserved.getsockname()[1]}", "7")


def test_only_web_addresses_are_taken():
    with pytest.raises(TracemergeError, match="server's address"):
        read_server(f"file://{__file__}", "7")
