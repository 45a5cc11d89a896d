"""A small array library on the simulated GPU, and arrays that show it only by a protocol."""

import contextlib
import threading
import types
import weakref

import numpy as np
from gpu import simulation
from gpu.simulation import SPOILED, Event, Stream, memory

from coterie._arrays import dtypes
from coterie._cuda.interface import ArrayLayout

DEFAULT, _thread = Stream(), threading.local()
exports = weakref.WeakSet()  # XLA refuses to donate an array while DLPack has it.


def current():
    return simulation.streams[getattr(_thread, "handle", DEFAULT.handle)]


def select(stream):
    _thread.handle = stream.handle


@contextlib.contextmanager
def using(stream):
    before = current()
    select(stream)
    try:
        yield
    finally:
        select(before)


class Block:
    def __init__(self, size):
        self.address, self.data = memory.allocate(size)
        current().add(lambda data=self.data: data.fill(SPOILED))
        weakref.finalize(self, current().freed.append, self.address)


class Array:
    """Its operations run in the current stream, and don't keep their operands from being freed."""

    ordinal = 0

    def __init__(self, block, view):
        self._block, self._view = block, view
        self.shape, self.dtype = view.shape, view.dtype

    @classmethod
    def empty(cls, shape, dtype, device=None):
        block = Block(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        return cls(block, block.data.view(dtype).reshape(shape))

    @classmethod
    def computed(cls, function, *operands):
        views = [each._view if isinstance(each, Array) else each for each in operands]
        with np.errstate(all="ignore"):
            like = np.asarray(function(*views))
        result = cls.empty(like.shape, like.dtype)
        current().add(lambda view=result._view: np.copyto(view, function(*views)))
        return result

    def get(self):
        current().synchronize()
        return self._view.copy()

    def layout(self):
        view = self._view
        address = self._block.address + view.ctypes.data - self._block.data.ctypes.data
        return ArrayLayout(address, view.dtype.name, view.itemsize, view.shape, view.strides)

    def __dlpack_device__(self):
        return 2, self.ordinal

    def __getitem__(self, index):
        if isinstance(index, Array):
            return self.computed(lambda table, rows: table.take(rows, 0, mode="clip"), self, index)
        return type(self)(self._block, self._view[index])

    def __setitem__(self, index, value):
        view, given = self._view, value._view
        index = index._view if isinstance(index, Array) else index
        current().add(lambda: view.__setitem__(index, given))

    def __add__(self, other):
        return self.computed(np.add, self, other)

    def __mul__(self, other):
        return self.computed(np.multiply, self, other)

    def __ne__(self, other):
        return self.computed(np.not_equal, self, other)

    def swapaxes(self, first, second):
        return type(self)(self._block, self._view.swapaxes(first, second))


def functions(kind):
    return types.SimpleNamespace(
        empty=kind.empty,
        moveaxis=lambda x, a, b: kind(x._block, np.moveaxis(x._view, a, b)),
        concat=lambda xs, axis: kind.computed(lambda *views: np.concatenate(views, axis), *xs),
        **{name: dtypes.named(name) for name in [*np.sctypeDict, "bfloat16"] if name != "a"},
    )


class Export:
    pass


class ByDlpack(Array):
    device = None

    def __array_namespace__(self):
        return _BY_DLPACK

    def __dlpack__(self, *, stream):
        simulation.streams[stream].add(Event(current()).reach)
        exports.add(export := Export())
        return self.layout()._replace(keep=export)


_BY_DLPACK = functions(ByDlpack)


class ByInterface:
    """It has __cuda_array_interface__ and nothing else."""

    def __init__(self, array, read_only=False):
        self._array, layout = array, array.layout()
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (layout.address, read_only),
            "shape": layout.shape,
            "strides": None if array._view.flags.c_contiguous else layout.strides,
            "typestr": array.dtype.str,
            "stream": current().handle,
        }
