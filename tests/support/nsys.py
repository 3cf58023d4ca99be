"""A stand-in for nsys, which runs the program and exports one kernel that lasts as long.

It keeps the environment and the arguments where version 2025.3 does, and words its refusals as that does. Files in the
test's folder set it up: `nsys.help` is its help, `nsys.gpus` its list of GPUs, and `nsys.refusal` why it cannot sample.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from tests.support import ROOT
from tests.support.folders import executable


def install():
    """Return the environment in which `nsys` is the stand-in."""
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from {__name__} import main; main()"
    executable("bin/nsys", f"#!{sys.executable}\n{code}\n")
    return {"PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}"}


def calls():
    """The options of each run of a program, but for trials."""
    return [json.loads(line) for line in Path("nsys.calls").read_text().splitlines()]


def _setting(name):
    return Path(f"nsys.{name}").read_text() if Path(f"nsys.{name}").exists() else ""


def main():
    words, options = sys.argv[2:], {}
    if len(words) == 1 and words[0].endswith("help"):
        sys.exit(print(_setting("help" if words == ["--help"] else "gpus")))
    while words[0].startswith("-"):
        options[words[0]] = words[1]
        del words[:2]
    if "--gpu-metrics-frequency" in options and _setting("refusal"):
        sys.exit(f"{_setting('refusal')}\n\nusage: nsys profile [<args>] [application] [<application args>]")
    if options.get("-t") == "none":
        return
    with Path("nsys.calls").open("a") as file:
        print(json.dumps(options), file=file)
    start = time.time_ns()
    status = subprocess.call(words)
    _export(options, words, start, (time.time_ns() - start) / 1e9)
    sys.exit(status)


def _export(options, words, start, seconds):
    from tests.support.files import Nsys

    variables = {} if "--discard-environment" in options else os.environ
    settings = [f"{name}={value}" for name, value in variables.items()]
    trace = Nsys(seconds, host=os.uname().nodename, epoch_ns=start).kernel("stencil", 0, seconds)
    trace.string("\0".join(settings))
    trace.insert("TARGET_INFO_SYSTEM_ENV", "DeviceEnvironment", ";".join(settings))
    trace.db.execute("create table META_DATA_CAPTURE (name, value)")
    for name, value in variables.items():
        trace.insert("META_DATA_CAPTURE", "PROCESS_0:ENVIRONMENT_VARIABLE", f'{name}="{value}"')
    for number, word in enumerate(words[1:]):
        trace.insert("META_DATA_CAPTURE", f"PROCESS_0:ARGUMENT_{number}", word)
    name = options.get("-o", "report1")
    trace.write(f"{name}.sqlite")
    Path(f"{name}.nsys-rep").write_text(" ".join(["NVIDIA Tegra Profiler Report", *words, *settings]))
