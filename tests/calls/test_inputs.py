"""Inputs that are not plain arrays, and the kind of result that each gives."""

import array
import ctypes
import mmap

import numpy as np
import oracle
from harness import SHM
from oracle import same, samples


class Exporter:
    """Offers an array through DLPack and in no other way."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Convertible:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


class Subclass(np.ndarray):
    pass


def mapped(x):
    memory = mmap.mmap(-1, x.nbytes)
    memory.write(x.tobytes())
    return memory


def frozen(x):
    x.flags.writeable = False
    return x


# The dtype, what makes the thing from a vector, and whether it can be written.
KINDS = [
    ("u1", bytes, False),
    ("u1", bytearray, True),
    ("u1", mapped, True),
    ("f4", memoryview, True),
    ("f4", lambda x: memoryview(np.repeat(x, 2))[::2], True),
    ("i2", lambda x: array.array("h", x.tolist()), True),
    ("f8", lambda x: (ctypes.c_double * len(x))(*x), True),
    ("f4", Exporter, np.from_dlpack(np.ones(1)).flags.writeable),
    ("i4", lambda x: Exporter(np.repeat(x, 2)[::2]), False),
    ("f4", Convertible, False),
    ("f4", lambda x: x.view(Subclass), True),
    ("f4", frozen, False),
    ("f8", np.ndarray.tolist, False),
    ("i8", lambda x: tuple(x.tolist()), False),
    ("c8", list, False),
]


def test_buffers_exporters_and_lists_give_numpy_arrays(layout):
    def job(world):
        hosts = oracle.hosts(world)
        for i, (dtype, make, writable) in enumerate(KINDS):
            xs = samples(world, dtype, 6)
            for name, call, expected in oracle.array_calls(world, xs, hosts):
                x = make(xs[world.rank].copy())
                if name == "all_to_all of a list" and isinstance(x, list | tuple):
                    continue  # That is a list of lists of numbers, so one array.
                same(call(x), expected, (i, name))
                if writable and expected is not None:
                    out = make(np.zeros_like(expected))
                    assert call(x, out=out) is out
                    view = np.from_dlpack(out) if make is Exporter else np.array(memoryview(out))
                    same(view, expected, (i, name))
                elif writable:
                    call(x)
        same(world.all_reduce(range(3)), np.array([0, 2, 4]))
        same(world.all_reduce([]), np.zeros(0))
        same(world.all_to_all([[world.rank, 5]] * 2), np.array([[0, 5], [1, 5]]))

    layout.run(job, 2)


def test_a_scalar_gives_a_scalar_of_its_kind_and_gathers_to_a_vector(layout):
    def job(world):
        rank = world.rank
        for kind in (int, float, complex, np.int8, np.float32, oracle.bfloat16.type, np.array):
            x, vector = kind(rank + 1), np.array([kind(1), kind(2), kind(3)])
            same(world.all_reduce(x), kind(6))
            same(world.all_reduce_many([x]), [kind(6)])
            same(world.reduce(x), None if rank else kind(6))
            same(world.scan(x), kind([1, 3, 6][rank]))
            same(world.broadcast(x, root=1), kind(2))
            same(world.broadcast(x if rank == 1 else None, root=1), kind(2))
            same(world.shift(x), kind(rank) if rank else None)
            same(world.exchange({2 - rank: x}, [2 - rank]), {2 - rank: kind(3 - rank)})
            same(world.all_gather(x), vector)
            same(world.gather(x, return_counts=True), (None, None) if rank else (vector, [1] * 3))
            out = np.zeros((), vector.dtype)
            assert world.all_reduce(x, out=out) is out
            same(out, np.array(kind(6)))
            same(world.all_gather(x, out=np.zeros_like(vector)), vector)
        same(world.all_reduce(rank == 1, "any"), True)
        same(world.all_reduce(rank == 1, "all"), False)
        same(world.all_reduce(np.int64(2**62)), np.int64(3 * 2**62 - 2**64))
        same(world.broadcast(None if rank else 2**64 - 1), 2**64 - 1)
        for x in (np.datetime64(5, "ns"), np.str_("abc"), np.bytes_(b"abc")):
            same(world.broadcast(None if rank else x), x)
            same(world.shift(0 if rank else x), [None, x, 0][rank])

    layout.run(job, 3)


def test_empty_arrays_in_every_call(layout):
    def job(world):
        hosts = oracle.hosts(world)
        for shape in [(0,), (0, 3), (4, 0), (0, 0), (2, 0, 3)]:
            xs = samples(world, "float32", shape)
            for name, call, expected in oracle.array_calls(world, xs, hosts):
                same(call(xs[world.rank]), expected, (name, shape))
                out = None if expected is None else np.empty_like(expected)
                assert call(xs[world.rank], out=out) is out

    layout.run(job, 3)


def test_results_are_new_writable_and_contiguous():
    def job(world):
        xs = samples(world, "float32", (4, 3))
        x = frozen(xs[world.rank].copy())
        for name, call, expected in oracle.array_calls(world, xs, oracle.hosts(world)):
            first, second = call(x), call(x)
            if expected is not None:
                assert first.flags.c_contiguous and first.flags.aligned, name
                first[...] = 0
                same(second, expected, name)
                same(x, xs[world.rank], name)

    for size in (1, 2):
        SHM.run(job, size)
