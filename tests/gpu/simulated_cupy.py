"""The part of CuPy that Coterie uses, on the simulated GPU, with CuPy's way of selecting things.

`with` keeps a stack for each thread, which `use()` goes past. So the end of a block selects what
the block around it had, or else GPU 0 and the default stream.
"""

import importlib.machinery
import sys
import threading
import types

from gpu import simulated_arrays, simulation


class Device:
    def __init__(self, ordinal=None):
        self.id = simulation.current_gpu() if ordinal is None else ordinal

    def use(self):
        simulation.select_gpu(self.id)

    def __enter__(self):
        _blocks.devices.append(self)
        self.use()

    def __exit__(self, *error):
        _blocks.devices.pop()
        _blocks.devices[-1].use()


class Stream:
    def __init__(self, ptr=None):
        self.ptr = simulation.Stream().handle if ptr is None else ptr

    def __eq__(self, other):
        return self.ptr == other.ptr

    def use(self):
        _require_own_gpu()
        simulated_arrays.select(simulation.streams[self.ptr])

    def __enter__(self):
        _blocks.streams.append(self)
        self.use()

    def __exit__(self, *error):
        _blocks.streams.pop()
        _blocks.streams[-1].use()


class _Blocks(threading.local):
    def __init__(self):
        self.devices, self.streams = [Device(0)], [Stream(simulated_arrays.DEFAULT.handle)]


_blocks = _Blocks()


def _require_own_gpu():
    simulation.require(simulation.current_gpu() == Array.ordinal, "another GPU is current")


def get_current_stream():
    _require_own_gpu()
    return Stream(simulated_arrays.current().handle)


class Array(simulated_arrays.Array):
    itemsize = property(lambda self: self.dtype.itemsize)
    strides = property(lambda self: self.layout().strides)
    data = property(lambda self: types.SimpleNamespace(ptr=self.layout().address))
    device = property(lambda self: Device(self.ordinal))

    @classmethod
    def empty(cls, shape, dtype):
        _require_own_gpu()
        return super().empty(shape, dtype)


def install():
    cupy = sys.modules["cupy"] = types.ModuleType("cupy")
    cupy.__spec__ = importlib.machinery.ModuleSpec("cupy", None)
    functions = simulated_arrays.functions(Array)
    cupy.ndarray, cupy.empty = Array, Array.empty
    cupy.moveaxis, cupy.concatenate = functions.moveaxis, functions.concat
    cupy.cuda = types.SimpleNamespace(
        Device=Device, get_current_stream=get_current_stream, is_available=lambda: True
    )
    Device(Array.ordinal).use()
