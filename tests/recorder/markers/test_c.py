import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.support import COMMAND, STRICT_C, codes, environment, refusal, run
from tests.support.markers import EXAMPLES, compiled, counts, holds, loaded, marked, span
from tracemerge.formats.marks import ENV, read_marks
from tracemerge.recorder import markers

SCENES = r"""
    #include <pthread.h>
    #include <signal.h>
    #include <stdio.h>
    #include <string.h>
    #include <sys/resource.h>
    #include <sys/wait.h>
    #include <tracemerge.h>
    #include <unistd.h>
    #define SCENE(name) if (!strcmp(argv[1], name))

    void *steps(void *unused) {
      for (int i = 0; i < 20000; i++) tracemerge_begin("step"), tracemerge_end();
      return unused;
    }

    int main(int argc, char **argv) {
      tracemerge_end();
      tracemerge_begin("main");
      SCENE("threads") {
        pthread_t threads[4];
        for (int i = 0; i < 4; i++) pthread_create(&threads[i], NULL, steps, NULL);
        for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
      }
      SCENE("fork") { if (fork()) wait(NULL), _exit(0); else steps(NULL); }
      SCENE("kill") steps(NULL), raise(SIGKILL);
      SCENE("full") setrlimit(RLIMIT_FSIZE, &(struct rlimit){100000, 100000}), steps(NULL);
      SCENE("open") return 0;
      SCENE("deep") {
        char name[32];
        for (int i = 0; i < 70000; i++) sprintf(name, "level %d", i), tracemerge_begin(name);
        for (int i = 0; i < 70000; i++) tracemerge_end();
      }
      tracemerge_end();
    }
"""


def scene(name, **options):
    return marked([compiled(SCENES), name], **options)[0]


@pytest.mark.parametrize("name", ["threads", "fork", "full", "deep"])
def test_the_library_has_no_warnings_and_the_sanitizers_find_nothing(name):
    sources = *map(str, markers.SOURCE.glob("*.c")), f"-I{markers.SOURCE}"
    found, done = marked([compiled(SCENES, *STRICT_C, *sources), name], env={"ASAN_OPTIONS": "detect_leaks=0"})
    assert len(found.ranges) > 1000 and "Sanitizer" not in done.stderr


@pytest.mark.parametrize("example", ["steps.c", "steps.cpp", "steps.f90"])
def test_each_language_marks_nested_regions(example):
    before = time.time_ns()
    found, _ = marked([compiled(EXAMPLES / "markers" / example)])
    solve, steps = span(found.ranges, "solve"), found.ranges[found.ranges.name == "step"]
    assert (counts(found.ranges), found.warnings) == ({"solve": 1, "step": 3}, ())
    assert before < solve.start_ns < solve.end_ns < time.time_ns()
    assert all(holds(solve, step) and step.end_ns - step.start_ns >= 50e6 for step in steps.itertuples())


def test_with_no_recorder_nothing_happens():
    done = subprocess.run([compiled(SCENES), "threads"], capture_output=True, check=True)
    assert (done.stderr, list(Path().iterdir())) == (b"", [])


def test_threads_share_one_pair_of_files_and_lose_nothing():
    found = scene("threads")
    assert sorted(found.ranges.groupby("tid").size()) == [1] + [20_000] * 4
    assert (found.unclosed, len(list(Path("marks").glob("*.spans")))) == (0, 1)


def test_a_forked_child_marks_for_itself_and_leaves_its_parents_region_open():
    found = scene("fork")
    assert (counts(found.ranges), found.unclosed) == ({"main": 1, "step": 20_000}, 1)
    assert found.ranges.pid.nunique() == 2
    assert (found.ranges.pid == found.ranges.tid).all()


def test_sigkill_loses_nothing():
    found = scene("kill", status=-signal.SIGKILL)
    assert (counts(found.ranges), found.unclosed) == ({"main": 1, "step": 20_000}, 1)


def test_a_region_left_open_ends_with_its_process():
    main = span(scene("open", until_ns=2**62).ranges, "main")
    assert main.start_ns < main.end_ns < time.time_ns()


def test_depth_and_names_have_no_limit():
    found = scene("deep")
    assert found.ranges.name.tolist() == ["main", *(f"level {number}" for number in range(70_000))]
    assert found.ranges.end_ns.is_monotonic_decreasing
    assert found.unclosed == 0


def test_running_out_of_room_keeps_what_fitted_and_the_program_goes_on():
    found = scene("full")
    assert (counts(found.ranges), found.unclosed) == ({"main": 1, "step": 1983}, 0)
    assert codes(found) == ["marks_lost"]


def test_a_missing_folder_does_not_stop_the_program():
    done = subprocess.run([compiled(SCENES), "threads"], env={ENV: "gone"}, capture_output=True, text=True, check=True)
    assert done.stderr.count("cannot store markers in gone") == 1


def test_an_extension_module_follows_recordings_made_in_its_process():
    library = loaded()
    for folder in ("first", "second"):
        library.tracemerge_begin(b"unrecorded")
        markers.activate(folder)
        for name in (folder.encode(), b"both"):
            library.tracemerge_begin(name)
            library.tracemerge_end()
        markers.deactivate()
        library.tracemerge_end()
        assert read_marks(folder).ranges.name.tolist() == [folder, "both"]


def test_ranks_that_build_at_once_agree_and_a_copy_outlives_the_cache():
    cache = {"XDG_CACHE_HOME": str(Path("my cache").absolute())}
    ranks = [subprocess.Popen([*COMMAND, "flags"], env=environment(**cache), stdout=subprocess.PIPE) for _ in range(3)]
    assert len({rank.communicate()[0] for rank in ranks}) == 1
    assert [rank.returncode for rank in ranks] == [0, 0, 0]
    (built,) = Path("my cache/tracemerge").iterdir()

    printed = run("flags", "--into", "lib", env=cache | {"CC": "no-such-compiler"}).stdout
    (built / "libtracemerge.so").unlink()
    subprocess.run(f"gcc {EXAMPLES}/markers/steps.c -o steps {printed}", shell=True, check=True)
    assert counts(marked(["./steps"])[0].ranges) == {"solve": 1, "step": 3}


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        ({"PATH": "", "CC": ""}, "needs a C compiler"),
        ({"CC": "false"}, "Set CC to GCC or Clang"),
        ({"XDG_CACHE_HOME": "a file"}, "Set XDG_CACHE_HOME"),
    ],
)
def test_a_failed_build_names_the_remedy_and_leaves_nothing(variables, remedy):
    Path("a file").touch()
    assert remedy in refusal("flags", env={"XDG_CACHE_HOME": "cache"} | variables)
    assert not list(Path().glob("cache/tracemerge/*"))
