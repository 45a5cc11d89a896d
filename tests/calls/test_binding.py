"""The binding reads ordinary arguments itself. It must never take one for another."""

import itertools

import ml_dtypes
import numpy as np
import oracle
import pytest
from harness import SHM
from oracle import reduced, same, sample, samples

import coterie
from coterie import _native


def frozen(x):
    x.flags.writeable = False
    return x


def unaligned(x):
    view = np.ndarray(x.shape, x.dtype, bytearray(x.nbytes + 1), 1)
    view[...] = x
    return view


def look_alike_arrays(rank):
    x = sample("f4", (2, 2), rank)
    views = [x.view(dtype) for dtype in ("i4", "u4", ">f4", "S4", "V4", "i2,i2")]
    pairs = [x.view("u2")[:, :2].copy().view(dtype) for dtype in ("i2", "f2", oracle.bfloat16)]
    bytes_ = [x.astype(dtype) for dtype in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, bool)]
    sized = [(x * 9).astype("i8").astype(dtype) for dtype in ("M8[s]", "M8[ms]", "S2", "S3", "q")]
    shapes = [x.reshape(shape) for shape in (4, (1, 4), (4, 1), (2, 2, 1))]
    others = [x.T, x[::-1], frozen(x.copy()), unaligned(x), np.ma.array(x), x.tolist(), x.data]
    return [x, *views, *pairs, *bytes_, *sized, *shapes, *others]


def look_alike_calls(rank):
    """(name, arguments, options). The arrays are new each time."""

    def x():
        return sample("f4", (2, 2), rank)

    names = ["all_reduce", "reduce", "scan", "reduce_scatter", "broadcast", "scatter"]
    for name in [*names, "all_gather", "gather", "all_to_all", "shift"]:
        for each in look_alike_arrays(rank):
            yield name, (each,), {}
        yield name, (), {"x": x()}
        yield name, (x(),), {"out": None}
        yield name, (both := x(),), {"out": both}
        yield name, (both := frozen(x()),), {"out": both}
        yield name, (both := x(),), {"out": both[:]}
        yield name, (both := x(),), {"out": both.T}
        yield name, (), {"out": (both := x()), "x": both}
        yield name, (x(),), {"".join("out"): x()}
        for shape in ((2, 2), (4, 2), (1, 2), (2, 1), 4):
            for change in (np.array, frozen, unaligned, np.asfortranarray, np.int32, np.ma.array):
                yield name, (x(),), {"out": change(np.zeros(shape, "f4"))}
    alike = [0, 1, False, True, 1.0, np.int8(1), "1", None, -1, 2**64 + 1, [1], 2**32]
    keys = [("reduce", "root"), ("broadcast", "root"), ("gather", "root"), ("gather", "axis")]
    keys += [("gather", "return_counts"), ("scan", "exclusive"), ("shift", "periodic")]
    keys += [("shift", "by"), ("all_to_all", "split_axis"), ("all_to_all", "concat_axis")]
    for value in alike:
        for name, key in keys:
            yield name, (x(),), {key: value}
        yield "shift", (x(), value), {}
        yield "all_reduce", (value, "max"), {}
        yield "all_gather", (value,), {}
        if value is not None:  # Only the root would refuse that.
            yield "broadcast", (value,), {}
        yield "broadcast_object", (value,), {}
        yield "all_gather_object", (value,), {}
    for root, axis in itertools.product((0, 1), repeat=2):
        yield "gather", (x(),), {"root": root, "axis": axis}
        yield "gather", (x(),), {"axis": root, "root": axis}
    for counts in ([1, 1], (1, 1), [2, 0], [0, 2], [True, True], [1.0, 1.0], [2], [1, 1, 0], None):
        for name in ("reduce_scatter", "scatter", "all_to_all"):
            yield name, (x(),), {"counts": counts}
    for op in ("sum", "min", "max", coterie.ReduceOp.MIN, "mix", "band", None):
        yield "all_reduce", (x(), op), {}
        yield "all_reduce", (x(),), {"op": op}


def outcome(method, group, arguments, options):
    """Everything that a caller could see of a call."""
    try:
        result = method(group, *arguments, **options)
    except (TypeError, ValueError, OverflowError) as error:
        result = repr(error)
    given = [*arguments, *options.values()]
    arrays = [each for each in given if isinstance(each, np.ndarray)]
    return result, [result is each for each in arrays], [each.tobytes() for each in arrays]


def test_the_binding_takes_every_argument_as_python_does():
    def job(world):
        def new_method(name):  # It always goes through Python.
            return _native.method(getattr(coterie.Group, name).__wrapped__, None, True)

        calls = look_alike_calls(world.rank)
        firsts = [outcome(new_method(name), world, *rest) for name, *rest in calls]
        refused = sum(isinstance(result, str) for result, _, _ in firsts)
        assert min(refused, len(firsts) - refused) > 200
        for step in (1, -1):
            with world.subgroup([0, 1]) as group:
                for _ in range(2):
                    cases = list(zip(look_alike_calls(world.rank), firsts, strict=True))
                    for (name, *rest), first in cases[::step]:
                        same(outcome(getattr(coterie.Group, name), group, *rest), first, name)

    SHM.run(job, 2)


def test_a_repeated_call_uses_its_own_arrays_and_its_own_group(layout):
    def job(world):
        groups = [world, world.subgroup([2, 1, 0]), world.split(world.rank // 2)]
        placements, results = [oracle.hosts(group) for group in groups], []
        for seed in range(4):
            for group, hosts in zip(groups, placements, strict=True):
                xs = samples(group, "f4", (6, 2), seed)
                for name, call, expected in oracle.array_calls(group, xs, hosts):
                    out = None if expected is None else np.zeros_like(expected)
                    results.append((call(xs[group.rank]), expected, name))
                    results.append((call(xs[group.rank], out=out), expected, name))
        for result in results:
            same(*result)

    layout.run(job, 3)


def test_the_same_arguments_here_may_meet_other_ones_there(layout):
    def job(world):
        rank, own = world.rank, sample("f4", 2)
        for dtype, shape in [("f4", 2), ("f4", 5), ("f4", 0), ("i4", 2), ("f4", (2, 1)), ("f4", 2)]:
            other = sample(dtype, shape, 1)
            x = other if rank else own
            same(world.shift(x, periodic=True), own if rank else other)
            same(world.broadcast(x if rank else None, root=1), other)
            same(world.broadcast_object(x if rank else None, root=1), other)
            if other.dtype == own.dtype and other.ndim == 1:
                same(world.all_gather(x), np.concatenate([own, other]))

    layout.run(job, 2)


def test_arguments_that_change_between_calls_are_read_again():
    def job(world):
        x, out, counts = np.ones(4), np.zeros(4), [1, 3]
        for counts[:] in ([1, 3], [3, 1], [1, 3]):
            assert len(world.reduce_scatter(x, counts=counts)) == counts[world.rank]
        assert world.all_reduce(x, out=out) is world.all_reduce(x, out=out) is out
        out.flags.writeable = False
        with pytest.raises(ValueError, match="read-only"):
            world.all_reduce(x, out=out)
        # Each string is freed in turn, and the next one is likely to get its address.
        xs = samples(world, "f4", 3)
        for op in ["sum", "min", "max", "avg"] * 20:
            same(world.all_reduce(xs[world.rank], "".join(op)), reduced(xs, op))
        for async_op in (False, True, False):
            assert isinstance(world.all_reduce(x, async_op=async_op), coterie.Work) == async_op
        with pytest.raises(ValueError, match="timeout"):
            world.all_reduce(x, timeout=-1)

    SHM.run(job, 2)


def test_thousands_of_shapes():
    def job(world):
        ones = np.ones(2600, "i1")
        for length in [*range(2600), *range(0, 2600, 7)]:
            assert world.all_reduce(ones[:length]).tobytes() == b"\2" * length

    SHM.run(job, 2)
