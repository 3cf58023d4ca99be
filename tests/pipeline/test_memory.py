import pytest

from tests.support.folders import lay_out
from tracemerge.pipeline.pools import memory_budget


@pytest.mark.parametrize(
    ("group", "limits", "expected"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "5000"}, 4000),
        ("3:cpu:/\n4:memory:/job", {"memory/job/memory.limit_in_bytes": "1000"}, 800),
        ("0::/", {}, 8192),
    ],
)
def test_the_budget_follows_the_control_group(group, limits, expected, tmp_path):
    files = {"proc/meminfo": "MemAvailable:  10 kB", "proc/self/cgroup": group}
    lay_out(tmp_path, files | {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()})
    assert memory_budget(tmp_path) == expected
