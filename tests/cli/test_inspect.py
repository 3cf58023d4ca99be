import json

from tests.support import DEMO, FIXTURES, printed, run


def test_inspect_prints_text_and_json():
    found = json.loads(run("inspect", DEMO[0], "--json").stdout)
    assert (found["format"], found["kernels"]) == ("nsys", found["gpus"][0]["kernels"])
    assert f"Kernels: {found['kernels']:,}," in printed("inspect", DEMO[0])


def test_inspect_says_that_a_file_holds_hardware_counters():
    assert "Hardware counters: " in printed("inspect", FIXTURES / "counters" / "counters.csv.xz")
