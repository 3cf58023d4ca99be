"""The package as people get it: built from a copy of the tree, and installed where the checkout cannot be seen."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path
from typing import NamedTuple

import pytest
from uv import find_uv_bin

from tests.support import DEMO, ROOT, row
from tests.support.gpus import Gpus
from tests.support.reading import read
from tracemerge import __version__
from tracemerge.version import exact_version

pytestmark = pytest.mark.long

MARKED = """
import subprocess, time, tracemerge
subprocess.run(["tracemerge", "mark", "start", "job"], check=True)
with tracemerge.region("solve"):
    time.sleep(0.05)
subprocess.run(["tracemerge", "mark", "stop"], check=True)
"""


class Built(NamedTuple):
    repository: Path
    files: set[str]
    wheel: Path
    sdist: Path


def call(*command, status=0, env=None, **options):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_DIR"))}
    done = subprocess.run(command, capture_output=True, text=True, env=env or inherited, **options)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    repository = folder / "repository"
    listed = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout
    files = {name for name in listed.split("\0") if (ROOT / name).is_file()}
    for name in files:
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for step in ["init"], ["add", "."], ["commit", "--no-verify", "-m", "Copy"]:
        call(*git, *step, cwd=repository)
    call(find_uv_bin(), "build", "--python", sys.executable, "--sdist", "--wheel", "-o", folder, repository)
    return Built(repository, files, *folder.glob("*.whl"), *folder.glob("*.tar.gz"))


def test_the_wheel_holds_the_whole_package_and_the_sdist_adds_the_manual(built):
    package = {name for name in built.files if name.startswith("tracemerge/")}
    with zipfile.ZipFile(built.wheel) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == package
        assert any(name.endswith("/LICENSE") for name in wheel.namelist())
    assert built.wheel.name == f"tracemerge-{__version__}-py3-none-any.whl"
    with tarfile.open(built.sdist) as sdist:
        held = {member.name.partition("/")[2] for member in sdist if member.isfile() and "egg-info" not in member.name}
    manual = {name for name in built.files if name.startswith(("docs/", "examples/"))}
    assert held - {"PKG-INFO", "setup.cfg"} == package | manual | {
        "LICENSE",
        "MANIFEST.in",
        "README.md",
        "pyproject.toml",
    }


def install(source):
    """Returns the variables of a user with no compiler. The path is the same each time, so bytecode is made once."""
    venv, home = Path("venv").absolute(), Path("home").absolute()
    shutil.rmtree(home / ".cache/tracemerge", ignore_errors=True)
    call(find_uv_bin(), "venv", "--clear", "--python", sys.executable, venv)
    call(find_uv_bin(), "pip", "install", "--python", venv, "--constraint", ROOT / "requirements.lock", source)
    return {"PATH": str(venv / "bin"), "HOME": str(home), "PYTHONPYCACHEPREFIX": str(Path("bytecode").absolute())}


def check_without_a_compiler(env):
    for command in ["flags"], ["record", "--kokkos", "-o", "kokkos.parquet", "--", "python", "-V"]:
        message = call("tracemerge", *command, env=env, status=1).stderr
        assert "needs a C compiler" in " ".join(message.split())
    assert not list(Path().glob("*kokkos*"))
    call("tracemerge", "record", "--tail", "0", "--", "python", "-c", MARKED, env=env)
    assert set(read().ranges.name) >= {"job", "solve"}
    assert "tensor_mma" in call("tracemerge", "merge", *DEMO, "-o", "demo", env=env).stdout


def test_each_way_of_installing_records_and_merges(built):
    gpus = Gpus(watts=200, noise_w=0)
    for source in built.wheel, built.sdist, f"git+{built.repository.as_uri()}":
        env = install(source) | gpus.env | {"OPENBLAS_NUM_THREADS": "1"}
        assert call("tracemerge", "--version", env=env).stdout == f"tracemerge {exact_version()}\n"
        if source == built.wheel:
            check_without_a_compiler(env)
        env["PATH"] += os.pathsep + os.environ["PATH"]
        flags = shlex.split(call("tracemerge", "flags", env=env).stdout)
        assert flags[0].startswith(f"-I{Path('venv').absolute()}/")
        call("cc", ROOT / "examples/markers/steps.c", *flags, "-o", "steps")
        shutil.rmtree("out", ignore_errors=True)
        call("tracemerge", "record", "--force", "--", "./steps", env=env)
        call("tracemerge", "merge", "power.parquet", "-o", "out", env=env)
        assert row(json.loads(Path("out/summary.json").read_text())["regions"], "step")["calls"] == 3
        for asset in "page.css", "page.js":
            lines = next((ROOT / "tracemerge").rglob(asset)).read_text().splitlines()
            assert max(lines, key=len) in Path("out/report.html").read_text()
