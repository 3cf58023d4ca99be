"""Ways to run the real command, and builders of inputs."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

from tracemerge.cli import main

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "fixtures"
SHARED = ROOT.parent / "shared"
DEMO = (FIXTURES / "demo" / "run.sqlite.xz", FIXTURES / "demo" / "power.parquet")
COMMAND = [sys.executable, "-m", "tracemerge"]
# How the tests compile the project's C: with warnings as errors, and with sanitizers.
STRICT_C = ("-std=gnu11", "-O1", "-g", "-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror")
STRICT_C += ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def environment(**extra):
    return os.environ | {"PYTHONPATH": str(ROOT)} | extra


def run(*arguments, env=None, check=True, **options):
    """Run the command in the test's own folder."""
    command = [*COMMAND, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(**(env or {})), **options)
    assert "Traceback" not in done.stderr, done.stderr
    assert not check or done.returncode == 0, done.stderr
    return done


def printed(*arguments):
    """What a command that must succeed prints. It runs in this process, which spares a second or two of imports."""
    output = io.TextIOWrapper(io.BytesIO(), "utf-8")
    with patch.object(sys, "argv", ["tracemerge", *map(str, arguments)]), redirect_stdout(output):
        try:
            main()
        except SystemExit as ended:
            assert not ended.code, ended.code
    output.seek(0)
    return output.read()


def refusal(*arguments, **options):
    """The message of a command that must fail."""
    done = run(*arguments, check=False, **options)
    assert done.returncode != 0, done.stdout
    return done.stderr


def summary(*arguments, output="out"):
    printed("merge", *arguments, "-o", output)
    return json.loads((Path(output) / "summary.json").read_text())


def row(rows, name):
    """The one row of this name, from a DataFrame or a summary's list."""
    (found,) = [row for row in (rows if isinstance(rows, list) else rows.to_dict("records")) if row["name"] == name]
    return found


def codes(found):
    """Of a list of warnings, or of anything that has one."""
    return [caveat.code for caveat in getattr(found, "warnings", found)]


def said(result, code):
    return [caveat.message for caveat in result.warnings if caveat.code == code]
