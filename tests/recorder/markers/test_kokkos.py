import ctypes
from pathlib import Path

import pytest

from tests.support.markers import compiled, counts, heat, holds, loaded, marked, span
from tracemerge import TracemergeError
from tracemerge.recorder import markers

COPY = "deep_copy u_mirror [Host] to u [Host]"
PRINTING = r"""
    #include <stdint.h>
    #include <stdio.h>
    int roctxRangePushA(const char *name) { return printf("push %s\n", name); }
    int roctxRangePop(void) { return puts("pop"); }
    uint64_t roctxRangeStartA(const char *name) { return printf("start %s\n", name), 77; }
    void roctxRangeStop(uint64_t range) { printf("stop %d\n", (int)range); }

    int InitializeInjectionNvtx2(const void *(*export_table)(uint32_t)) {
      const struct { size_t size; int (*module)(int, void ****, unsigned *); } *callbacks = export_table(1);
      void ***core;
      unsigned size;
      if (!callbacks->module(1, &core, &size) || size < 12) return 0;
      *core[5] = roctxRangeStartA, *core[7] = roctxRangeStop, *core[9] = roctxRangePushA, *core[11] = roctxRangePop;
      return 1;
    }
"""
# Kokkos 4 on its second CUDA device, as the connector sees it. It prints whether it was asked to fence.
NEWER_KOKKOS = r"""
    #include <stdbool.h>
    #include <stdint.h>
    #include <stdio.h>
    #include <stdlib.h>
    typedef struct { void (*fence)(uint32_t), *rest[31]; } Actions;
    void kokkosp_init_library(int, uint64_t, uint32_t, void *), kokkosp_request_tool_settings(uint32_t, bool *),
        kokkosp_provide_tool_programming_interface(uint32_t, Actions), kokkosp_end_parallel_scan(uint64_t),
        kokkosp_begin_parallel_scan(const char *, uint32_t, uint64_t *), kokkosp_start_profile_section(uint32_t),
        kokkosp_create_profile_section(const char *, uint32_t *), kokkosp_stop_profile_section(uint32_t);
    void fence(uint32_t device) { puts("fence"); }

    int main(int argc, char **argv) {
      bool settings[256] = {true};
      uint64_t kernel;
      uint32_t section;
      kokkosp_init_library(0, atoi(argv[1]), 0, NULL);
      kokkosp_request_tool_settings(1, settings);
      kokkosp_provide_tool_programming_interface(1, (Actions){fence});
      if (settings[0]) puts("global");
      kokkosp_create_profile_section("section", &section);
      kokkosp_start_profile_section(section);
      kokkosp_begin_parallel_scan("prefix", 2 << 24 | 1 << 17 | 5, &kernel);
      kokkosp_end_parallel_scan(kernel);
      kokkosp_stop_profile_section(section);
    }
"""


def profiler(name):
    """The environment of a stand-in profiler that prints the ranges it is given."""
    library = compiled(PRINTING, "-shared", "-fPIC")
    if name == "nsys":
        return {"NVTX_INJECTION64_PATH": str(library)}
    Path("rocm/lib").mkdir(parents=True)
    Path("rocm/lib/librocprofiler-sdk-roctx.so").symlink_to(library)
    return {"ROCM_PATH": str(Path("rocm").absolute()), "ROCP_TOOL_LIBRARIES": "tool.so"}


def test_regions_kernels_copies_and_sections_of_real_kokkos():
    found, _ = marked([heat(), "100", "3"], kokkos=True)
    ranges = found.ranges
    kernels = counts(ranges[ranges.role == "kernel"])
    assert counts(ranges[ranges.role == "region"]) == {"setup": 1, "solve": 1, "report": 1}
    assert kernels.items() >= {"diffuse": 3, "react": 3, "mean": 1, COPY: 1}.items()
    assert holds(span(ranges, "setup"), span(ranges, COPY))
    assert holds(span(ranges, "report"), span(ranges, "mean"))
    assert (span(ranges, "mean").domain, span(ranges, "mean").device) == ("Kokkos Serial", -1)
    assert (found.fenced, found.unclosed) == (True, 0)


def test_a_million_kernels_are_all_recorded():
    found, _ = marked([heat(), "1", "500000"], kokkos=True)
    assert counts(found.ranges).items() >= {"diffuse": 500_000, "react": 500_000}.items()
    assert found.unclosed == 0


@pytest.mark.parametrize(
    ("options", "fences", "role"),
    [
        ({}, ["global", "fence", "fence"], "kernel"),
        ({"fence": False}, [], "launch"),
        ({"profiler": "nsys"}, [], "launch"),
    ],
)
def test_fencing_is_a_choice_that_kokkos_is_told_and_the_marks_keep(options, fences, role):
    found, done = marked([compiled(NEWER_KOKKOS), "20240906"], kokkos=True, **options)
    assert done.stdout.split() == fences
    assert (span(found.ranges, "prefix").role, found.fenced) == (role, bool(fences))


@pytest.mark.parametrize(
    ("interface", "domain", "device"), [("20240906", "Kokkos Cuda:1", 1), ("20210225", "Kokkos Cuda", -1)]
)
def test_the_device_is_kept_where_kokkos_states_it(interface, domain, device):
    kernel = span(marked([compiled(NEWER_KOKKOS), interface], kokkos=True)[0].ranges, "prefix")
    assert (kernel.domain, kernel.device) == (domain, device)


@pytest.mark.parametrize("name", ["nsys", "rocprofv3"])
def test_a_profiler_gets_the_labels_with_no_fence_and_no_second_copy(name):
    env = profiler(name)
    found, done = marked([heat(), "100", "1"], kokkos=True, fence=True, env=env)
    calls = "|".join(done.stdout.splitlines())
    assert f"push kokkos: {COPY}|" in calls
    assert "push solve|push kokkos: diffuse|pop|push kokkos: react|pop|pop|start report|push kokkos: mean|pop" in calls
    assert calls.endswith("stop 77")
    assert calls.count("push") == calls.count("pop")
    assert not len(found.ranges)
    told = marked([compiled(NEWER_KOKKOS), "20240906"], kokkos=True, fence=True, env=env)[1].stdout
    assert told.splitlines() == ["start section", "push kokkos: prefix", "pop", "stop 77"]


def test_a_copy_that_is_done_by_a_kernel_is_counted_once():
    class Space(ctypes.Structure):
        _fields_ = (("name", ctypes.c_char * 64),)

    library, kernel = loaded(), ctypes.c_uint64()
    markers.activate("marks")
    library.kokkosp_begin_deep_copy(Space(b"Cuda"), b"u", None, Space(b"Host"), b"Scalar", None, ctypes.c_uint64(8))
    library.kokkosp_begin_parallel_for(b"fill", 0, ctypes.byref(kernel))
    library.kokkosp_end_parallel_for(kernel)
    library.kokkosp_end_deep_copy()
    markers.deactivate()
    assert marked(["true"])[0].ranges.role.tolist() == ["other", "launch"]


def test_another_kokkos_tool_is_not_silently_replaced(monkeypatch):
    monkeypatch.setenv("KOKKOS_TOOLS_LIBS", "libkp_kernel_timer.so")
    with pytest.raises(TracemergeError, match="KOKKOS_TOOLS_LIBS already names libkp_kernel_timer"):
        marked(["true"], kokkos=True)
