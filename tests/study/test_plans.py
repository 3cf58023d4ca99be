import pytest

from tracemerge.formats.sweep import SweepPlan
from tracemerge.model.errors import TracemergeError
from tracemerge.study.sweep import order_runs
from tracemerge.study.sweep_settings import check_plan


def test_each_round_has_every_value_in_an_order_of_its_own():
    order = [run.value for run in order_runs(SweepPlan(["true"], "n", list("abcdef"), rounds=3))]
    rounds = {"".join(order[at : at + 6]) for at in (0, 6, 12)}
    assert len(rounds) == 3 and all(sorted(one) == list("abcdef") for one in rounds)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"command": ["true"]}, "Nothing uses"),
        ({"command": ["./absent", "{n}"]}, "Cannot run"),
        ({"values": ["1", "1"]}, "different values"),
        ({"name": "round"}, "cannot name"),
        ({"set_command": ["set", "{n}"]}, "go together"),
        ({"through": "driver", "name": "mhz", "values": ["1GHz", "2"]}, "whole numbers"),
        ({"through": "driver", "name": "mhz", "launcher": ["srun"]}, "this node"),
        ({"cool_down_s": float("nan")}, "out of range"),
    ],
)
def test_senseless_plans(changes, words):
    with pytest.raises(TracemergeError, match=words):
        check_plan(SweepPlan(**{"command": ["true", "{n}"], "name": "n", "values": ["1", "2"]} | changes))
