"""The injected library, under sanitizers, against each call of the driver that it follows."""

import re
import subprocess
import tempfile
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path

import pytest

from tests.support import STRICT_C
from tests.support.replay import LIBRARY_SOURCES
from tests.support.replay_library import Program, changed, kernel_key, transfer_key
from tracemerge.replay.inject.protocol import Flag

LAUNCHES = ["cuLaunchKernel", "cuLaunchKernel_ptsz", "cuLaunchKernelEx", "cuLaunchCooperativeKernel"]
ALLOCATIONS = ["cuMemAlloc_v2", "cuMemAllocManaged", "cuMemAllocAsync", "cuMemAllocFromPoolAsync"]
FREES = ["cuMemFree_v2", "cuMemFreeAsync"]
MEMSETS = [f"cuMemsetD{bits}{suffix}" for bits in (8, 16, 32) for suffix in ("_v2", "Async")]
COPIES = ["cuMemcpy", "cuMemcpyAsync", "cuMemcpyDtoD_v2", "cuMemcpyDtoDAsync_v2"]
UPLOADS = ["cuMemcpyHtoD_v2", "cuMemcpyHtoDAsync_v2"]
INSTANTIATIONS = ["cuGraphInstantiate_v2", "cuGraphInstantiateWithFlags", "cuGraphInstantiateWithParams"]
UNLOADS = ["cuModuleUnload", "cuLibraryUnload", "cuCtxDestroy_v2", "cuDevicePrimaryCtxReset_v2"]
CAPTURES = {
    "cuStreamBeginCapture_v2": "cuStreamEndCapture",
    "cuStreamBeginCaptureToGraph": "cuStreamEndCapture",
    "cuStreamBeginRecaptureToGraph": "cuStreamEndCapture",
    "cuStreamBeginCaptureToCig": "cuStreamEndCaptureToCig",
}
SHARINGS = [
    *("cuIpcGetMemHandle", "cuIpcOpenMemHandle_v2", "cuMemExportToShareableHandle", "cuMemImportFromShareableHandle"),
    *("cuMemPoolExportPointer", "cuMemPoolImportPointer", "cuMemGetHandleForAddressRange", "cuImportExternalMemory"),
    *("cuMulticastBindMem", "cuMulticastBindAddr", "cuLogicalEndpointBindMem", "cuLogicalEndpointBindAddr"),
]
PLAIN = "launch('plain', cell(0))"
INDIRECT = "launch('indirect', cell(0))"  # only the tracking of allocations can tell what it changes
CHUNK = 2**16
FULL = {"free_mib": 64 + 12}  # about 190 chunks of parity, for 1,024 of memory


@pytest.fixture
def start(gpu):
    with ExitStack() as stack:

        def started(**variables):
            socket = Path(stack.enter_context(tempfile.TemporaryDirectory()), "socket")
            return stack.enter_context(closing(Program(gpu, socket, **variables)))

        yield started


@pytest.fixture
def program(start):
    return start()


def value(program, address):
    return program(f"word({address}).value")


def logged(gpu):
    """The lines for what the library has launched since this was last asked."""
    log = gpu.folder / "0/repeated"
    lines = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    return set(lines)


def assert_put_back(program, address):
    program(f"setattr(word(cell(0)), 'value', {address})")
    before = value(program, address)
    outcome, steps = program.trial("indirect", INDIRECT)
    assert outcome == "measured" and value(program, address) == changed(steps, before)


def graph_of(program, *work, by="cuGraphInstantiateWithFlags"):
    """Make `graph` and `executable`, and return the step that launches it."""
    program(f"(graph := captured(lambda: [{', '.join(work)}]))", f"(executable := made_by('{by}', graph))")
    return "call('cuGraphLaunch', executable, 0)"


def test_these_tests_make_every_call_that_the_library_follows():
    hooks = set(re.findall(r'\{"(cu\w+)", (?:BEFORE|AFTER)', (LIBRARY_SOURCES / "calls.c").read_text()))
    made = {name.split("_")[0] for name in [*MEMSETS, *re.findall(r"""["'](cu\w+)["']""", Path(__file__).read_text())]}
    assert len(hooks) > 50 and hooks - made == set()


def test_the_containers_and_the_erasure_code():
    sources = Path(__file__).with_name("units.c"), LIBRARY_SOURCES / "containers.c", LIBRARY_SOURCES / "parity.c"
    subprocess.run(["gcc", *STRICT_C, f"-I{LIBRARY_SOURCES}", *sources, "-o", "units"], check=True)
    for test in "lists", "maps", "ranges", "parity":
        subprocess.run(["./units", test], check=True, env={"ASAN_OPTIONS": "detect_leaks=0"})


def test_each_kind_of_launch_is_repeated_and_leaves_no_trace(gpu, program):
    for number, name in enumerate(LAUNCHES):
        outcome, steps = program.trial("plain", f"launch('plain', cell({number}), by='{name}')")
        assert outcome == "measured" and value(program, f"cell({number})") == changed(steps)
        assert logged(gpu) == {"plain burst 2" if "Cooperative" in name else "plain burst"}
    assert ["kernel", str(kernel_key("plain")), "132 1 1 256 1 1 40 512 2048", "plain"] in program.events


def test_a_repeat_keeps_the_attributes_that_shape_it_and_drops_those_that_tie_it_to_others(gpu, program):
    launch = "launch('plain', cell(0), by='cuLaunchKernelEx', attributes=(4, 5, 6, 11, 12, 14, 17, 18))"
    for step in launch, graph_of(program, launch):
        assert program.trial("plain", step)[0] == "measured"
        assert logged(gpu) == {"plain burst 4 5 11 14 17 18"}


def test_an_order_lets_as_many_launches_pass_as_it_asks(program):
    program.order("plain", skips=30)
    assert program.trial("other", "launch('other', cell(1))")[0] == "measured"  # so the first order has arrived too
    program.events.clear()
    program(f"[{PLAIN} for _ in range(30)]")
    assert not program.take("holding")
    program(PLAIN)
    assert program.wait_for("released")[2] == "measured"


def test_every_kind_of_allocation_is_put_back(program):
    for name in ALLOCATIONS:
        assert_put_back(program, program(f"made_by('{name}', 4096)") + 4088)
    rows = program("made_by('cuMemAllocPitch_v2', ctypes.byref(ctypes.c_size_t()), 8, 4)")
    assert_put_back(program, rows + 3 * 512)


def test_memory_that_was_freed_or_unmapped_is_left_alone_and_the_rest_is_put_back(program):
    for name in FREES:
        program(f"call('{name}', made_by('cuMemAlloc_v2', 4096))")
    first = program("made_by('cuMemAddressReserve', 3 * 65536)")
    program(f"call('cuMemSetAccess', {first}, 3 * 65536)", f"call('cuMemUnmap', {first + CHUNK}, 65536)")
    assert_put_back(program, first + CHUNK - 8)
    assert_put_back(program, first + 2 * CHUNK)


@pytest.mark.parametrize("name", MEMSETS)
def test_a_memset_is_repeated_before_its_kernel_and_can_be_measured_itself(program, name):
    width = 8 // (int(re.search(r"\d+", name)[0]) // 8)
    step = f"[call('{name}', cell(0), 0, {width}, 0), launch('flagged', cell(0))]"
    assert program.trial("flagged", step)[0] == "measured"
    assert program.trial(transfer_key(0, 8), step)[0] == "measured"
    assert ["transfer", str(transfer_key(0, 8)), "0", "8"] in program.events


def test_copies_to_the_gpu_are_repeated_and_those_to_or_from_ordinary_host_memory_are_not(program):
    for name in COPIES:
        assert program.trial(transfer_key(8, 16), f"call('{name}', cell(0), cell(8), 16, 0)")[0] == "measured"
    for name in UPLOADS:
        assert program.trial(transfer_key(1, 8), f"call('{name}', cell(0), cell(-1), 8, 0)")[0] == "measured"
    program("bool(host := ctypes.create_string_buffer(8))")
    copies = "[call('cuMemcpy', *ends, 8) for ends in ((host, cell(0)), (cell(0), host), (cell(-1), cell(0)))]"
    assert program.is_passed_over(transfer_key(8, 8), copies) and program.is_passed_over(transfer_key(1, 8), copies)


def test_counters_are_put_back_before_each_repeat(program):
    """As with cuDNN's attention backward, a long kernel comes between the memset and the one that counts."""
    clear = "call('cuMemsetD8Async', cell(1), 0, 8, 0)"
    step = f"[{clear}, launch('between', cell(20)), launch('counted', cell(1), 300, 1e-3)]"

    def durations_us(flags):
        program.records.clear()
        assert program.trial("counted", step, flags)[0] == "measured"
        own = [rows[rows["key"] == kernel_key("counted")] for rows in program.records]
        return {round(length / 1e3) for rows in own for length in (rows["end_ns"] - rows["start_ns"]).tolist()}

    assert durations_us(Flag.RESET) == {1000}
    assert durations_us(0) == {1000, 20}


def test_a_sort_that_waits_for_its_flags_is_repeated_only_with_the_memset_that_clears_them(program):
    clear, sort = "call('cuMemsetD8Async', cell({}), 0, 8, 0)".format, "launch('Onesweep', cell(0), other=cell(30))"
    flags = Flag.RESET | Flag.NEEDS_MEMSET
    assert (
        program.trial("Onesweep", f"[{clear(30)}, launch('plain', cell(50)), {clear(0)}, {sort}]", flags)[0]
        == "measured"
    )
    assert program.trial("Onesweep", f"[{clear(30)}, launch('signal', cell(0)), {sort}]", flags)[0] == "communication"


def test_the_kernel_before_is_repeated_too_only_if_it_is_the_one_that_was_meant(gpu, program):
    step = f"[launch('first', cell(1)), {PLAIN}]"
    for meant, repeated in ("first", {"first burst", "plain burst"}), ("other", {"plain burst"}):
        assert program.trial("plain", step, Flag.WITH_PREVIOUS, (kernel_key(meant), 0))[0] == "measured"
        assert logged(gpu) == repeated


@pytest.mark.parametrize("name", INSTANTIATIONS)
def test_a_graphs_earlier_part_runs_once_before_the_repeats(gpu, program, name):
    step = graph_of(program, "launch('first', cell(1))", "launch('plain', cell(0))", "launch('last', cell(2))", by=name)
    outcome, steps = program.trial("plain", step)
    assert outcome == "measured" and logged(gpu) == {"first once", "plain burst"}
    assert [value(program, f"cell({number})") for number in range(3)] == [changed(steps)] * 3


def test_a_graph_is_repeated_as_it_was_last_updated(gpu, program):
    program("(child := captured(lambda: launch('child', cell(2))))")
    step = graph_of(program, "launch('first', cell(1))", "call('captureNode', 4, child)", PLAIN)

    def earlier_part():
        assert program.trial("plain", step)[0] == "measured"
        return {line.split()[0] for line in logged(gpu)} - {"plain"}

    def set_node(name, number, parameters):
        program(f"call('{name}', executable, node_at(graph, {number}), {parameters})")

    assert earlier_part() == {"first", "child"}
    set_node("cuGraphExecKernelNodeSetParams_v2", 0, "ctypes.byref(kernel('second', cell(1)))")
    set_node("cuGraphExecChildGraphNodeSetParams", 1, "captured(lambda: launch('sibling', cell(2)))")
    assert earlier_part() == {"second", "sibling"}
    program("bool(third := kernel('third', cell(1)))")
    set_node("cuGraphExecNodeSetParams", 0, "bytes(16) + bytes(third)")
    assert earlier_part() == {"third", "sibling"}
    set_node("cuGraphNodeSetEnabled", 0, 0)
    assert earlier_part() == {"sibling"}
    set_node("cuGraphNodeSetEnabled", 0, 1)
    other = f"captured(lambda: [launch('fourth', cell(1)), call('captureNode', 4, child), {PLAIN}])"
    program(f"call('cuGraphExecUpdate_v2', executable, {other})")
    assert earlier_part() == {"fourth", "child"}
    program("call('cuGraphExecDestroy', executable)")
    assert program.is_passed_over("plain", step)


def test_a_graphs_memsets_and_copies_are_repeated_as_they_were_last_updated(program):
    step = graph_of(
        program, "call('cuMemsetD8Async', cell(0), 0, 8, 0)", "call('cuMemcpyAsync', cell(8), cell(0), 8, 0)"
    )
    program("bool(struct := __import__('struct'))")
    two_rows = "struct.pack('QQIIQQ', cell(0), 32, 0, 4, 3, 2)"
    end = "struct.pack('4QiQQ4Q', 0, 0, 0, 0, 2, 0, cell({}), 0, 0, 0, 0)".format
    program(f"call('cuGraphExecMemsetNodeSetParams', executable, node_at(graph, 0), {two_rows})")
    longer = f"{end(0)} + {end(8)} + struct.pack('3Q', 16, 1, 1)"
    program(f"call('cuGraphExecMemcpyNodeSetParams', executable, node_at(graph, 1), {longer})")
    assert program.trial(transfer_key(0, 24), step)[0] == program.trial(transfer_key(8, 16), step)[0] == "measured"


@pytest.mark.parametrize(("node", "outcome"), [(5, "measured"), (13, "follows"), (14, "follows")])
def test_what_follows_a_conditional_or_a_batch_of_copies_is_not_repeated(program, node, outcome):
    step = graph_of(program, "launch('first', cell(1))", f"call('captureNode', {node}, 0)", PLAIN)
    assert program.trial("plain", step)[0] == outcome and program.trial("first", step)[0] == "measured"


def test_a_graph_that_allocates_is_passed_over(program):
    assert program.is_passed_over("plain", graph_of(program, "call('captureNode', 10, 0)", PLAIN))


@pytest.mark.parametrize(("begin", "end"), [*CAPTURES.items(), ("beginUnannouncedCapture", "cuStreamEndCapture")])
def test_no_trial_breaks_a_capture(program, begin, end):
    assert program.is_passed_over("plain", f"captured(lambda: {PLAIN}, '{begin}', '{end}')")
    assert program.trial("plain", PLAIN)[0] == "measured"


def test_a_kernel_in_a_green_context_is_not_repeated_on_the_whole_gpu(gpu, program):
    assert program.trial("plain", "launch('plain', cell(0), stream=0x6000)")[0] == "partitioned"
    assert program.trial("green", graph_of(program, "launch('green', cell(0))"))[0] == "partitioned"
    assert not logged(gpu)


@pytest.mark.parametrize("name", UNLOADS)
def test_a_handle_can_stand_for_another_kernel_after_an_unload(program, name):
    program(PLAIN, f"call('{name}', 0)", "setattr(function('plain'), 'value', b'reused')")
    assert program.trial("reused", PLAIN)[0] == "measured"


@pytest.mark.parametrize("name", [*SHARINGS, "cuSurfObjectCreate"])
def test_nothing_is_repeated_once_memory_cannot_be_put_back(gpu, program, name):
    program(f"call('{name}', 0)")
    assert program.wait_for("shared", "unable")[0] == ("unable" if "Surf" in name else "shared")
    assert program.trial("plain", PLAIN)[0] == "missed" and not logged(gpu)


def test_a_forked_childs_files_stay_open_when_it_forks_again(program):
    """The child's first file gets the number that the library's socket had."""
    script = """
if not os.fork():
    files = [os.open("file", os.O_WRONLY | os.O_CREAT) for _ in range(4)]
    if not os.fork():
        os._exit(sum(not os.path.exists(f"/proc/self/fd/{file}") for file in files))
    os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert program(f"exec({script!r})", "os.wait()[1]") == 0
    assert program.trial("plain", PLAIN)[0] == "measured"


def test_the_backups_memory_is_kept_between_trials_but_the_program_never_misses_it(program):
    ask = "call('cuMemGetInfo_v2', ctypes.byref(free), ctypes.byref(ctypes.c_size_t())) or free.value"
    before = program("bool(free := ctypes.c_size_t())", ask)
    program.trial("plain", PLAIN)
    kept = program(PLAIN, "cuda.library_memory()")
    assert kept and program.trial("stale", f"launch('stale', cell(1), other={kept})", Flag.RESET)[0] == "measured"
    assert program("cuda.library_memory()") == kept
    assert program(ask) == before and program("cuda.library_memory()") is None


def full_gpu(gpu, program):
    """Fill 64 MB and a little more with random bytes, and leave too little free for a copy."""
    gpu.set(**FULL)
    size = 1024 * CHUNK + 24
    program(f"(large := made_by('cuMemAlloc_v2', {size}))", f"bool(ctypes.memmove(large, os.urandom({size}), {size}))")
    program(f"bool(expected := bytearray(ctypes.string_at(large, {size})))")
    return size


def test_a_full_gpu_is_put_back_from_parity(gpu, program):
    size = full_gpu(gpu, program)
    outcome, steps = program.trial("scatters", "launch('scatters', large + 3 * 65536 + 800, count=60)")
    assert outcome == "measured" and steps >= 2  # the first was surveyed
    program("bool(words := memoryview(expected).cast('Q'))")
    for _ in range(steps):
        program("[words.__setitem__(at, (words[at] * 31 + 7) % 2**64) for at in range(24676, 516196, 8192)][0]")
    assert program(f"ctypes.string_at(large, {size}) == expected")
    for offset in 700 * CHUNK, size - 8:  # no argument points there, and the second fills no chunk
        assert_put_back(program, program("large") + offset)


def test_a_kernel_that_changes_more_than_parity_could_undo_is_not_repeated(gpu, program):
    full_gpu(gpu, program)
    step = "launch('scatters', large, count=100)"
    assert program.trial("scatters", step)[0] == program.trial("scatters", graph_of(program, step))[0] == "large"
    assert not program.take("repeating")


@pytest.mark.parametrize(("fail", "count", "event"), [("", 1000, "overflow"), ("combine", 2, "unrestored")])
def test_a_restore_that_does_not_succeed_never_lets_the_program_go_on(gpu, program, fail, count, event):
    """The first changes far more than it did when it was surveyed. The second meets a GPU that computes wrongly."""
    full_gpu(gpu, program)
    step = "[launch('first', cell(1)), launch('second', cell(1)), launch('scatters', large, count={})]".format
    assert program.trial("scatters", step(2))[0] == "measured"
    gpu.set(fail=fail)
    program.order("scatters")
    program.send(f"[{step(count)} for _ in iter(int, 1)]")
    assert program.wait_for("overflow", "unrestored", "released")[0] == event


def test_ordinary_host_memory_is_never_changed_by_a_repeat(gpu, program):
    gpu.set(pageable=1)
    host = program("ctypes.addressof(kept := ctypes.create_string_buffer(8))")
    assert program.trial("plain", f"launch('plain', {host})")[0] == "waits" and not logged(gpu)
    before = value(program, host)
    outcome, steps = program.trial("follows", f"launch('follows', cell(0), other={host})")
    assert outcome == "waits" and value(program, host) == changed(steps, before)
    assert program.trial("carries", f"launch('carries', cell(0), other={host})")[0] == "measured"


def test_nor_is_a_heap_at_an_address_that_could_be_a_count(gpu, program):
    gpu.set(pageable=1)
    low = 0x10000000
    assert program(f"ctypes.CDLL(None).mmap({low}, 8192, 3, 0x100022, -1, 0)") == low
    outcome, steps = program.trial("plain", f"launch('plain', {low})")
    assert outcome == "waits" and value(program, low) == changed(steps)
    assert program.trial("counts", f"launch('counts', cell(0), count={low})")[0] == "measured"


@pytest.mark.long
def test_whichever_allocation_fails_replay_switches_off_and_the_program_is_unharmed(gpu, start):
    gpu.set(pageable=1, free_mib=66)
    for number in count():
        program = start(FAIL_ALLOCATION=str(number))
        program("(large := made_by('cuMemAlloc_v2', 32 * 65536))", "bool(host := ctypes.create_string_buffer(8))")
        launch = "launch('plain', large, other=ctypes.addressof(host))"
        outcome, steps = program.trial("plain", graph_of(program, launch), Flag.RESET)
        assert value(program, "large") == changed(steps)
        program.close()
        if outcome == "measured":
            break
        assert outcome == "host memory"
    assert number > 25
