"""Call the stand-in driver of stand_ins/cupti.c, as a CUDA program would. It needs only the standard library."""

import ctypes
import sys
from ctypes import Structure, addressof, byref, c_double, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

cuda = ctypes.CDLL("libcuda.so.1")
cuda.cell_at.restype = cuda.node_at.restype = cuda.library_memory.restype = c_void_p
SHAPE = (132, 1, 1, 256, 1, 1, 2048)  # the grid, the block and dynamic shared memory
_functions = {}


class KernelNode(Structure):
    _fields_ = (("function", c_void_p), ("shape", c_uint * 7), ("arguments", c_void_p), ("unused", c_void_p * 3))


class Attribute(Structure):
    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class LaunchConfig(Structure):
    _fields_ = (("shape", c_uint * 7), ("stream", c_void_p), ("attributes", c_void_p), ("count", c_uint))


def call(name, *arguments):
    """Call the driver, with every integer as 64 bits, and end the program if that fails."""
    if status := getattr(cuda, name)(*(c_size_t(one) if isinstance(one, int) else one for one in arguments)):
        sys.exit(f"CUDA error {status} in {name}")


def made_by(name, *arguments):
    """Return the handle or address that a call makes through its first argument."""
    made = c_void_p()
    call(name, byref(made), *arguments)
    return made.value


def start():
    call("cuInit", 0)
    cubin = Path(".cuda/module.cubin").read_bytes()
    call("cuModuleLoadData", None, cubin, len(cubin))


def cell(number):
    return cuda.cell_at(int(number))


def word(address):
    return c_uint64.from_address(address)


def function(name):
    """Return a kernel's handle, which is its name. As a driver's does, it outlives Python: replay reads it at exit."""
    made = ctypes.create_string_buffer(name.encode(), 200)
    if _functions.setdefault(name, made) is made:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(made))
    return _functions[name]


def kernel(name, address, watts=300, seconds=1e-5, other=0, count=0):
    values = [c_void_p(address), c_double(watts), c_double(seconds), (c_uint64 * 2)(other, count)]
    pointers = (c_void_p * 4)(*map(addressof, values))
    node = KernelNode(addressof(function(name)), SHAPE, addressof(pointers))
    node.kept = values, pointers
    return node


def launch(*arguments, by="cuLaunchKernel", stream=0, attributes=(), **options):
    node = kernel(*arguments, **options)
    if by != "cuLaunchKernelEx":
        return call(by, node.function, node.shape, stream, node.arguments)
    given = (Attribute * 8)(*((number, (2,)) for number in attributes))
    config = LaunchConfig(SHAPE, stream, addressof(given), len(attributes))
    return call(by, byref(config), node.function, node.arguments, None)


def captured(work, begin="cuStreamBeginCapture_v2", end="cuStreamEndCapture"):
    """Return the graph of what `work` launches."""
    graph = c_void_p()
    call(begin, None)
    work()
    call(end, None, byref(graph))
    return graph.value


def node_at(graph, number):
    return cuda.node_at(c_void_p(graph), number)
