"""The library's own declarations, compiled against NVIDIA's headers. `make test` installs those."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.replay import LIBRARY_SOURCES
from tracemerge.replay.inject.protocol import ORDER, WORK, Flag

OLDEST, NEWEST = "12.4", "13.5"
DECLARED = (LIBRARY_SOURCES / "nvidia.h").read_text()
CALLS = (LIBRARY_SOURCES / "calls.c").read_text()
HOOKS = dict(re.findall(r'\{"(cu\w+)", (?:BEFORE|AFTER), (\w+)\}', CALLS))

# NVIDIA's name for each constant. One that CUDA 12.4 lacks is checked against CUDA 13 alone.
CONSTANTS = """
    ATTRIBUTE_ACCESS_WINDOW CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW
    ATTRIBUTE_COOPERATIVE CU_LAUNCH_ATTRIBUTE_COOPERATIVE
    ATTRIBUTE_CLUSTER CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    ATTRIBUTE_CLUSTER_POLICY CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE
    ATTRIBUTE_PREFERRED_CLUSTER CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION
    ATTRIBUTE_CARVEOUT CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
    ATTRIBUTE_PORTABLE_CLUSTER CU_LAUNCH_ATTRIBUTE_PORTABLE_CLUSTER_SIZE_MODE
    ATTRIBUTE_SHARED_MEMORY_MODE CU_LAUNCH_ATTRIBUTE_SHARED_MEMORY_MODE
    NODE_KERNEL CU_GRAPH_NODE_TYPE_KERNEL
    NODE_MEMCPY CU_GRAPH_NODE_TYPE_MEMCPY
    NODE_MEMSET CU_GRAPH_NODE_TYPE_MEMSET
    NODE_HOST CU_GRAPH_NODE_TYPE_HOST
    NODE_GRAPH CU_GRAPH_NODE_TYPE_GRAPH
    NODE_EMPTY CU_GRAPH_NODE_TYPE_EMPTY
    NODE_EVENT_WAIT CU_GRAPH_NODE_TYPE_WAIT_EVENT
    NODE_EVENT_RECORD CU_GRAPH_NODE_TYPE_EVENT_RECORD
    NODE_MEMORY_ALLOCATION CU_GRAPH_NODE_TYPE_MEM_ALLOC
    NODE_MEMORY_FREE CU_GRAPH_NODE_TYPE_MEM_FREE
    MEMORY_HOST CU_MEMORYTYPE_HOST
    MEMORY_DEVICE CU_MEMORYTYPE_DEVICE
    MEMORY_UNIFIED CU_MEMORYTYPE_UNIFIED
    POINTER_MEMORY_TYPE CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    POINTER_DEVICE CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    ACTIVITY_MEMCPY CUPTI_ACTIVITY_KIND_MEMCPY
    ACTIVITY_MEMSET CUPTI_ACTIVITY_KIND_MEMSET
    ACTIVITY_KERNEL CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL
    COPY_HOST_TO_DEVICE CUPTI_ACTIVITY_MEMCPY_KIND_HTOD
    COPY_DEVICE_TO_DEVICE CUPTI_ACTIVITY_MEMCPY_KIND_DTOD
    DEVICE_MULTIPROCESSORS CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
    DEVICE_L2_BYTES CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE
    DEVICE_PAGEABLE_ACCESS CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS
    DOMAIN_DRIVER CUPTI_CB_DOMAIN_DRIVER_API
    DOMAIN_RESOURCE CUPTI_CB_DOMAIN_RESOURCE
    MODULE_LOADED CUPTI_CBID_RESOURCE_MODULE_LOADED
    STREAM_NON_BLOCKING CU_STREAM_NON_BLOCKING
    STREAM_PER_THREAD CU_STREAM_PER_THREAD
    CAPTURE_RELAXED CU_STREAM_CAPTURE_MODE_RELAXED
    EXTRA_BUFFER CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT
    EXTRA_SIZE CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT
"""
_SHAPE = "shape.grid[0]:gridDimX shape.grid[2]:gridDimZ shape.block[0]:blockDimX shape.shared_bytes:sharedMemBytes"
_TRANSFER = "kind bytes start_ns:start end_ns:end device:deviceId stream:streamId correlation:correlationId"
# Each structure, NVIDIA's, and the fields that the library uses, as OURS:THEIRS. A record has its newest version.
STRUCTURES = [
    ("Attribute", "CUlaunchAttribute", "id value value[1]:value.accessPolicyWindow.num_bytes"),
    ("LaunchConfig", "CUlaunchConfig", f"{_SHAPE} stream:hStream attributes:attrs count:numAttrs"),
    ("KernelNode", "CUDA_KERNEL_NODE_PARAMS_v2", f"function:func {_SHAPE} arguments:kernelParams extra"),
    ("KernelNode", "CUDA_KERNEL_NODE_PARAMS_v2", "kernel:kern context:ctx"),
    ("Memset", "CUDA_MEMSET_NODE_PARAMS_v1", "address:dst pitch value element_bytes:elementSize width height"),
    ("Memcpy", "CUDA_MEMCPY3D", "from.offset[0]:srcXInBytes from.offset[2]:srcZ from.type:srcMemoryType"),
    ("Memcpy", "CUDA_MEMCPY3D", "from.host:srcHost from.address:srcDevice to.offset[0]:dstXInBytes"),
    ("Memcpy", "CUDA_MEMCPY3D", "to.type:dstMemoryType to.host:dstHost to.address:dstDevice"),
    ("Memcpy", "CUDA_MEMCPY3D", "extent[0]:WidthInBytes extent[1]:Height extent[2]:Depth"),
    ("AnyNode", "CUgraphNodeParams", "type kernel.function:kernel.func kernel.context:kernel.ctx graph:graph.graph"),
    ("AnyNode", "CUgraphNodeParams", "set.address:memset.dst set.height:memset.height"),
    ("AnyNode", "CUgraphNodeParams", "copy.parameters:memcpy.copyParams"),
    ("Call", "CUpti_CallbackData", "exiting:callbackSite name:functionName arguments:functionParams context"),
    ("Call", "CUpti_CallbackData", "status:functionReturnValue correlation:correlationId"),
    ("Resource", "CUpti_ResourceData", "module:resourceDescriptor"),
    ("Module", "CUpti_ModuleResourceData", "bytes:cubinSize cubin:pCubin"),
    ("KernelRecord", "CUpti_ActivityKernel", "kind registers:registersPerThread start_ns:start end_ns:end name"),
    ("KernelRecord", "CUpti_ActivityKernel", "device:deviceId stream:streamId grid[0]:gridX block[2]:blockZ"),
    ("KernelRecord", "CUpti_ActivityKernel", "static_shared_bytes:staticSharedMemory correlation:correlationId"),
    ("KernelRecord", "CUpti_ActivityKernel", "dynamic_shared_bytes:dynamicSharedMemory"),
    ("TransferRecord", "CUpti_ActivityMemcpy", f"{_TRANSFER} direction:copyKind"),
    ("TransferRecord", "CUpti_ActivityMemset", _TRANSFER),
]  # fmt: skip
PASSED_WHOLE = {"Attribute", "LaunchConfig", "KernelNode", "Memset", "Memcpy"}
# The first version of these has 32-bit addresses, which no 64-bit program uses.
NARROW = re.compile(r"cuMem(Alloc|AllocPitch|Free|setD\d+|cpy[DH]toD(Async)?)_params")
# Calls whose names suggest that they matter to replay, and why they do not.
HARMLESS = {
    "no device memory changes hands": "cuMemAllocHost cuMemHostAlloc cuMemFreeHost cuIpcGetEventHandle "
    "cuIpcOpenEventHandle cuIpcCloseMemHandle cuImportExternalSemaphore cuGetExportTable cuMemAddressFree cuD3D9Begin",
    "each allocation is then shared by a call that is followed": "cuMemPoolExportToShareableHandle "
    "cuMemPoolImportFromShareableHandle cuLogicalEndpointExport cuLogicalEndpointImport",
    "their work is never repeated": "cuLaunch cuLaunchGrid cuLaunchGridAsync cuLaunchHostFunc "
    "cuLaunchCooperativeKernelMultiDevice",
    "graphs that allocate are passed over": "cuGraphAddMemAllocNode cuGraphAddMemFreeNode",
}  # fmt: skip
SUSPICIOUS = re.compile(
    r"(?!.*(Get(Params|Allocation|Capture)|Allocat|Dependencies)).*(Alloc|Free|Ipc|Export|Import|Begin|Launch)"
)

PREAMBLE = """
#include <cstddef>
#include <cstdint>
#include <type_traits>
namespace ours {
#include "nvidia.h"
}
#include <cupti.h>

#define SAME_PLACE(Ours, one, Theirs, other) offsetof(ours::Ours, one) == offsetof(Theirs, other)
#define SIZE(Type, field) sizeof(((Type *)0)->field)
template <class A, class B> constexpr bool passed_alike =
    sizeof(A) == sizeof(B) && std::is_pointer_v<A> == std::is_pointer_v<B>;
template <class... A, class Status, class... B> constexpr bool called_alike(int (**)(A...), Status (*)(B...)) {
    return sizeof(Status) == sizeof(int) && (passed_alike<A, B> && ...);
}
#define CHECK_CALL(name, ...) static_assert(called_alike(&ours::name, &::name), #name);
DRIVER_CALLS(CHECK_CALL)
CUPTI_CALLS(CHECK_CALL)
"""


class Headers:
    def __init__(self, version):
        self.version, self.folders = version, sorted((ROOT / "build/nvidia" / version).glob("nvidia/*/include"))
        assert self.folders, "NVIDIA's headers are missing. `make test` installs them."

    def text(self, name):
        return next(folder / name for folder in self.folders if (folder / name).exists()).read_text(errors="replace")

    def errors(self, checks):
        includes = [f"-I{folder}" for folder in (LIBRARY_SOURCES, *self.folders)]
        source = PREAMBLE + "".join(f'static_assert({check}, "");\n' for check in checks)
        command = ["g++", "-std=c++17", "-fsyntax-only", "-w", *includes, "-xc++", "-"]
        return subprocess.run(command, input=source, capture_output=True, text=True).stderr


@pytest.fixture(params=[OLDEST, NEWEST], ids="CUDA {}".format)
def headers(request):
    return Headers(request.param)


def constant_checks(headers):
    theirs = dict(line.split() for line in CONSTANTS.strip().splitlines())
    assert set(theirs) == set(re.findall(r"\b([A-Z_0-9]+) = \d", DECLARED))
    driver = headers.text("cuda.h")
    for ours, name in theirs.items():
        if name == "CU_STREAM_PER_THREAD":  # a pointer, which the compiler cannot compare
            yield f"ours::{ours} == " + re.search(rf"#define {name} +\(\(CUstream\)(\w+)\)", driver)[1]
        elif headers.version == NEWEST or name.startswith("CUPTI") or name in driver:
            yield f"(int)ours::{ours} == (int){name}"


def structure_checks(headers):
    records = headers.text("cupti_activity.h")
    for ours, theirs, fields in STRUCTURES:
        theirs += max(re.findall(rf"\}} {theirs}(\d+);", records), key=int, default="")
        if ours in PASSED_WHOLE:
            yield f"sizeof(ours::{ours}) == sizeof({theirs})"
        for field in fields.split():
            one, other = field.split(":")[0], field.split(":")[-1]
            yield f"SAME_PLACE({ours}, {one}, {theirs}, {other})"
            yield f"SIZE(ours::{ours}, {one}) == SIZE({theirs}, {other})"


def fields_of(declarations):
    """The names of a structure's fields, with a Shape's spelled out."""
    shape = [f"shape.{part}[{axis}]" for part in ("grid", "block") for axis in range(3)] + ["shape.shared_bytes"]
    names = re.findall(r"(\w+)\s*[,;]", re.sub(r"/\*.*?\*/", "", declarations))
    return [field for name in names for field in (shape if name == "shape" else [name])]


def argument_checks(headers):
    """Compare, field by field, what each hook reads with what every version of its call passes."""
    ours = {name: fields_of(body) for body, name in re.findall(r"struct \{([^{}]*)\} (\w+Arguments);", DECLARED)}
    read_by = dict(re.findall(r"void (on_\w+)\(const Call \*call\) \{\s*const (\w+Arguments)", CALLS))
    assert set(read_by.values()) == set(ours)
    for body, theirs in re.findall(r"\{([^{}]*)\} (cu\w+_params);", headers.text("generated_cuda_meta.h")):
        structure = read_by.get(HOOKS.get(theirs.split("_")[0]))
        if not structure or NARROW.fullmatch(theirs):
            continue
        has_stream = "Async" in theirs or "Launch" in structure
        read = [name for name in ours[structure] if name != "stream" or has_stream]
        read = [name for name in read if name != "extra" or "Cooperative" not in theirs]
        for one, other in zip(read, fields_of(body)[: len(read)], strict=True):
            yield f"SAME_PLACE({structure}, {one}, {theirs}, {other})"
            yield f"SIZE(ours::{structure}, {one}) {'>=' if one == 'value' else '=='} SIZE({theirs}, {other})"


def test_every_constant_structure_call_and_argument_is_as_nvidia_declares_it(headers):
    arguments = list(argument_checks(headers))
    assert len(arguments) > 300
    errors = headers.errors([*constant_checks(headers), *structure_checks(headers), *arguments])
    assert not errors, errors


def test_a_wrong_offset_would_be_found():
    assert "static assertion failed" in Headers(NEWEST).errors(
        ["SAME_PLACE(Memset, width, CUDA_MEMSET_NODE_PARAMS, height)"]
    )


def test_every_call_that_allocates_shares_captures_or_launches_has_been_thought_about():
    calls = set(
        re.findall(r"CUPTI_DRIVER_TRACE_CBID_(cu[A-Z][A-Za-z0-9]+)", Headers(NEWEST).text("cupti_driver_cbid.h"))
    )
    assert set(HOOKS) <= calls
    assert {name for name in calls - set(HOOKS) if SUSPICIOUS.match(name)} == set(" ".join(HARMLESS.values()).split())


@pytest.mark.parametrize("architecture", ["sm_70", "sm_90"])
def test_the_librarys_own_kernels_assemble(architecture):
    command = ["gcc", "-E", "-P", LIBRARY_SOURCES / "tools.c"]
    strings = re.search(r"KERNELS\[\] =(.*?\"\}\\n\");", subprocess.check_output(command, text=True), re.DOTALL)[1]
    Path("kernels.ptx").write_text("".join(re.findall(r'"([^"]*)"', strings)).replace("\\n", "\n"))
    assembler = ROOT / "build/nvidia" / OLDEST / "nvidia/cuda_nvcc/bin/ptxas"
    done = subprocess.run([assembler, "-v", "-arch", architecture, "kernels.ptx"], capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("Compiling entry function") == 4, done.stderr


def test_the_library_and_the_supervisor_agree_on_their_messages():
    checks = [f"sizeof(Order) == {ORDER.size}", "offsetof(Order, launch_s) == 48", f"sizeof(Work) == {WORK.itemsize}"]
    checks += [f"offsetof(Work, {name}) == {WORK.fields[name][1]}" for name in WORK.names]
    checks += [f"{flag.name} == {flag.value}" for flag in Flag]
    source = '#include "activity.c"\n' + "".join(f'_Static_assert({check}, "");\n' for check in checks)
    subprocess.run(["gcc", "-fsyntax-only", f"-I{LIBRARY_SOURCES}", "-xc", "-"], input=source, text=True, check=True)
