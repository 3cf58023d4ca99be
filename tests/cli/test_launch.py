import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from tests.support import DEMO, environment
from tests.support.gpus import Gpus
from tests.support.processes import recorder, until, waiter
from tracemerge.cli import launch
from tracemerge.cli.app import app


def test_nothing_heavy_is_loaded_while_sampling():
    with recorder("--", *waiter(), env=Gpus().env | {"PYTHONPROFILEIMPORTTIME": "1"}) as process:
        until(Path("go.ready").exists)
        os.killpg(process.pid, signal.SIGKILL)
        imported = {line.split("|")[-1].strip() for line in process.stderr}
    assert "pynvml" in imported
    assert not imported & {"numpy", "pandas", "pyarrow", "typer", "rich"}


def test_a_small_merge_loads_only_what_it_uses():
    code = "import atexit, sys, tracemerge.cli; atexit.register(lambda: print(*sys.modules)); tracemerge.cli.main()"
    shown = subprocess.check_output([sys.executable, "-c", code, "merge", *DEMO], env=environment(), text=True)
    loaded = shown.splitlines()[-1].split()
    assert "tracemerge.pipeline.per_host" in loaded
    ours = ("replay", "serving", "waiting", "study", "pipeline.dask", "formats.sweep", "recorder.session", "api.paper")
    unused = (*(f"tracemerge.{name}" for name in ours), "distributed", "matplotlib", "pynvml")
    assert [name for name in loaded if name.startswith(unused)] == []


def test_the_quick_parser_agrees_with_typer_on_every_option():
    command = typer.main.get_command(app("record")).commands["record"]
    defaults = command.make_context("record", []).params
    options = [option for option in command.params if option.name != "command"]
    assert len(options) > 10
    for option in options:
        for flag in [*option.opts, *option.secondary_opts]:
            forms = [[flag]] if option.is_flag else [[flag, "3"], [flag, "4", flag, "5"], [f"{option.opts[-1]}=6"]]
            for words in ([*form, *end] for form in forms for end in (["app", "-o"], ["--", "app", "--"])):
                slow = command.make_context("record", list(words)).params
                given = {name: [*value] if isinstance(value, tuple) else value for name, value in slow.items()}
                assert launch.parse(words) == {name: given[name] for name in slow if slow[name] != defaults[name]}


@pytest.mark.parametrize("words", ["--help", "--tail", "--tail soon", "--repeat 1.5", "--dev 0", "-tail 1", "-x"])
def test_the_quick_parser_leaves_the_rest_to_typer(words):
    assert launch.parse(words.split()) is None
