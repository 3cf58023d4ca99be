"""No password, key or token reaches anything that tracemerge writes or prints."""

import json
import shlex
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import tracemerge
from tests.support import nsys, printed, refusal, run
from tests.support.files import write_recording
from tests.support.folders import files, listing
from tests.support.gpus import Gpus
from tests.support.profilers import Proto, Rocpd
from tests.support.reading import read
from tracemerge.model import redact
from tracemerge.model.errors import TracemergeError
from tracemerge.recorder.scrub import scrub

KEY = "MADEUP123madeup456789"


def holding(word, folder="."):
    return [name for name, content in files(folder).items() if content and word.encode() in content]


@pytest.mark.parametrize(
    "masked",
    [
        "app --api-key *** --port 80",
        "app --api-key *** *** model",
        "app --hf_token=*** --wandb.apiKey=*** -password *** --db-pass *** --client-secret *** --key ***",
        "env HF_TOKEN=*** AWS_SECRET_ACCESS_KEY=*** PGPASSWORD=*** app",
        "app --header Authorization=***",
        "curl -H 'X-Api-Key: ***' -H 'Cookie: ***' --user=me:***",
        "app postgresql://***@db/x https://***@github.com/a.git 'https://s3/x?part=1&X-Amz-Signature=***&b=2'",
        """app --extra '{"api_key": "***", "n": 1}' +auth.token=***""",
        "sh -c 'export OPENAI_API_KEY=***; wandb login *** && app --token *** --n 3'",
        "sh -c 'curl -H \"Authorization: Bearer ***\" x'",
        "docker run -e TOKEN=*** --env=API_KEY=*** image",
        "srun --export=ALL,HF_TOKEN=***,N=1 app",
        "sshpass -p *** ssh node",
        "docker login -u me -p *** nvcr.io",
        "app --set api_key *** --opts WANDB.KEY *** --header x-api-key *** --api-key-value *** --hf-token-write ***",
        """python -c 'os.environ["HF_TOKEN"] = "***"'""",
        "app https://hooks.slack.com/services/***",
    ],
)
def test_a_secret_is_masked_by_its_name_or_place_and_nothing_else_is(masked):
    assert redact.command(shlex.split(masked.replace("***", KEY))) == shlex.split(masked)
    assert redact.command(shlex.split(masked)) == shlex.split(masked)


@pytest.mark.parametrize("secret", [f"sk-{KEY}", f"hf_{KEY}", f"ghp_{KEY}", "AKIA" + "X" * 16, f"eyJ{KEY}.{KEY}.{KEY}"])
def test_a_secret_is_masked_by_its_shape(secret):
    assert redact.command(["app", "-k", secret, f"x={secret}"]) == ["app", "-k", "***", "x=***"]


def test_short_odd_and_repeated_secrets_and_those_of_the_environment_are_masked(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "from-the-environment")
    given = ["app", "--password", "1234", "--secret=a b;'c", "--key", KEY, f"/{KEY}/x", "from-the-environment"]
    assert redact.command(given) == ["app", "--password", "***", "--secret=***", "--key", "***", "/***/x", "***"]


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve org/model --max-tokens 512 --tokenizer org/tok --max-num-batched-tokens=8192 --pad-token '<pad>'",
        "python -u train.py --eos_token '</s>' --use_auth_token --fp16 --use_auth_token=True --pass 2 --sort-key loss",
        "app --token-file /run/token --api-key-env NAME --key={mhz} TOKENIZERS_PARALLELISM=false https://host:80/a@b",
        "srun -p gpu -u ./task-0123456789 --commit 0123456789abcdef0123456789abcdef01234567 sk-learn-example",
        "sh -c 'app --token $HF_TOKEN'",
        "bash --login -c 'app' --level token train2.jsonl",
    ],
)
def test_ordinary_commands_stay_as_they_are(command):
    assert redact.command(shlex.split(command)) == shlex.split(command)


def test_nothing_that_a_profiled_run_leaves_holds_a_secret_or_the_environment():
    gpus = Gpus()
    env = gpus.env | nsys.install() | {"NOT_NAMED_SO": f"{KEY}!", "RANK": "5"}
    program = [*gpus.load(300, 0.3), "--api-key", KEY, "--password", "pw42x"]
    done = run("record", "--profile", "nsys", "--tag", f"token={KEY}", "--tag", "n=4", "--", *program, env=env)
    printed("report", "power.merged", "--paper", "paper")
    assert (holding(KEY), holding("pw42x"), holding("NOT_NAMED_SO"), KEY in done.stderr) == ([], [], [], False)
    result = tracemerge.load("power.merged")
    assert result.about["command"][-4:] == ["--api-key", "***", "--password", "***"]
    assert result.about["tags"] == {"token": "***", "n": "4"}
    (trace,) = Path("power.trace").iterdir()
    assert [process.rank for process in read(trace).processes.values()] == [5]


def test_an_nsys_that_can_discard_the_environment_does_so_and_its_report_stays():
    gpus = Gpus()
    Path("nsys.help").write_text("--discard-environment=")
    run("record", "--profile", "nsys", *gpus.load(300, 0.3), env=gpus.env | nsys.install() | {"X": KEY, "RANK": "5"})
    assert (holding(KEY), [Path(name).suffix for name in listing("power.trace")]) == ([], [".nsys-rep", ".sqlite"])
    assert list(tracemerge.load("power.merged").processes["rank"]) == [5]


def test_amd_s_traces_lose_their_secrets_and_stay_whole():
    Path("trace").mkdir()
    Rocpd(3, environment={"ANY": f"other{KEY[::-1]}", "RANK": "2"}).kernel("gemm", 10, 20, 5).write("trace/1.db")
    Proto().slice("host", f"app --token {KEY}", 1, 30).kernel("gemm", 10, 20, 5).write("trace/1.proto")
    Path("trace/metadata.json").write_text(json.dumps({"command_line": ["app", "--token", KEY]}))
    scrub([Path("trace")], ["app", "--token", KEY], keep_report=False)
    assert holding(KEY) == holding(KEY[::-1]) == []
    assert [len(read(f"trace/1.{suffix}").work) for suffix in ("db", "proto")] == [1, 1]
    assert [process.rank for process in read("trace/1.db").processes.values()] == [2]
    with closing(sqlite3.connect("trace/1.db")) as db:
        assert db.execute("pragma integrity_check").fetchone() == ("ok",)


def test_a_report_that_was_not_exported_is_kept_and_named():
    Path("run.nsys-rep").write_text(KEY)
    with pytest.raises(TracemergeError, match=r"run\.nsys-rep .*Do not share"):
        scrub([Path("run.nsys-rep")], ["app"], keep_report=False)
    assert Path("run.nsys-rep").read_text() == KEY


def test_what_an_earlier_release_stored_does_not_pass_its_secrets_on():
    write_recording({(0, "power"): (range(20), 100)}, command=["app", "--token", KEY], tags={"url": f"s3://{KEY}@b"})
    assert KEY not in printed("merge", "power.parquet", "-o", "out") + printed("inspect", "power.parquet", "--json")
    assert holding(KEY, "out") == []
    summary = Path("out/summary.json")
    summary.write_text(summary.read_text().replace("***", KEY))
    assert KEY not in str(tracemerge.load("out").about)


def test_a_sweep_resumes_with_a_secret_that_its_folder_never_holds():
    env = Gpus().env | {"XDG_STATE_HOME": str(Path("state").absolute())}
    script = 'echo "$2" >> given; test -e stopped || { touch stopped; kill $(cut -d" " -f4 /proc/$PPID/stat); }'
    options = "--env", "N=1,2", "--rounds", 1, "--warm-up", 0, "--cool-down", 0, "-o", "swept"
    stopped = run("sweep", *options, "--", "sh", "-c", script, "sh", "--token", KEY, env=env, check=False)
    (kept,) = holding(KEY, "state")
    assert (Path("state", kept).stat().st_mode & 0o077, holding(KEY, "swept")) == (0, [])
    assert "secrets" in refusal("sweep", "--resume", "swept", env=env | {"XDG_STATE_HOME": "elsewhere"})
    resumed = run("sweep", "--resume", "swept", env=env, check=False)
    assert Path("given").read_text().split()[-2:] == [KEY, KEY]
    assert holding(KEY) == ["given"] and KEY not in stopped.stderr + resumed.stderr + resumed.stdout
