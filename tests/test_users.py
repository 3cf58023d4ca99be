from pathlib import Path

from tests.support.files import EPOCH_NS
from tests.support.profilers import event, kineto
from tests.support.reading import read


def test_a_trace_s_base_time_may_have_gained_a_decimal_point():
    path = Path(kineto([event("cpu_op", "a", 5)], baseTimeNanoseconds=EPOCH_NS + 1, distributedInfo={"rank": 2.0}))
    path.write_text(path.read_text().replace(str(EPOCH_NS + 1), f"{EPOCH_NS + 1}.0"))
    capture = read(path)
    assert capture.ranges.start_ns[0] == EPOCH_NS + 5001
    assert [process.rank for process in capture.processes.values()] == [2]
