"""What the collectives should return, worked out with NumPy alone, and inputs to try them on."""

import functools
import os

import ml_dtypes
import numpy as np

bfloat16 = np.dtype(ml_dtypes.bfloat16)
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
HALVES = [np.dtype("float16"), bfloat16]
FLOATS = [*HALVES, np.dtype("float32"), np.dtype("float64")]
COMPLEX = [np.dtype("complex64"), np.dtype("complex128")]
DTYPES = [np.dtype(bool), *INTEGERS, *FLOATS, *COMPLEX]
OPS = ["sum", "prod", "min", "max", "avg", "any", "all", "band", "bor", "bxor"]


def ops_for(dtype):
    """The ops that have exactly one meaning for a dtype."""
    if dtype in COMPLEX:
        return ["sum", "prod", "avg"]
    if dtype in FLOATS:
        return ["sum", "prod", "min", "max", "avg", "any", "all"]
    return [op for op in OPS if op != "avg" and (op != "sum" or dtype in INTEGERS)]


PAIRS = [(op, dtype) for dtype in DTYPES for op in ops_for(dtype)]


def sample(dtype, shape, *seed):
    """Values with some zeros. Integers fill their range, and floats round in any order."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(seed)
    count = int(np.prod(shape))
    if dtype.kind == "b":
        values = rng.random(count) < 0.7
    elif dtype.kind in "iu":
        values = rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    else:
        parts = count * (2 if dtype.kind == "c" else 1)
        values = (rng.random(parts) - 0.5) * 8 * rng.random(parts)
        values = values.view(complex) if dtype.kind == "c" else values
    return np.where(rng.random(count) < 0.1, 0, values).astype(dtype).reshape(shape)


def samples(world, dtype, shape, seed=0):
    """Every rank's input. `shape` may be a function of the rank."""
    shapes = [shape(rank) if callable(shape) else shape for rank in range(world.size)]
    return [sample(dtype, each, seed, rank) for rank, each in enumerate(shapes)]


def hosts(group):
    """Each host's ranks, by the labels that the harness gave them. This is a collective."""
    found = {}
    for rank, label in enumerate(group.all_gather_object(os.environ["_COTERIE_HOST"])):
        found.setdefault(label, []).append(rank)
    return list(found.values())


def reduced(arrays, op, hosts=None):
    """The reduction in the promised order: in pairs over each host, and then over the hosts."""
    wide = [_widened(array, op) for array in arrays]
    partials = [_pairwise([wide[i] for i in host], op) for host in hosts or [range(len(wide))]]
    return _finished(_pairwise(partials, op), op, arrays[0].dtype, len(arrays), len(arrays))


def scanned(arrays, op, count):
    """The first `count` arrays reduced from the left, or None."""
    if count == 0:
        return None
    wide = [_widened(array, op) for array in arrays[:count]]
    total = functools.reduce(functools.partial(_combine, op=op), wide)
    return _finished(total, op, arrays[0].dtype, len(arrays), count)


def cut(array, size, counts=None, axis=0):
    if counts is None:
        return np.array_split(array, size, axis)
    return np.split(array, np.cumsum(counts)[:-1], axis)


def same(actual, expected, note=""):
    """The same type, dtype, shape and bits, through lists, tuples and dicts."""
    assert type(actual) is type(expected), f"{type(actual)} is not {type(expected)} {note}"
    if isinstance(expected, dict):
        same(list(actual.items()), list(expected.items()), note)
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), f"{actual} is not {expected} {note}"
        for pair in zip(actual, expected, strict=True):
            same(*pair, note)
    elif isinstance(expected, np.ndarray | np.generic):
        specs = [(each.dtype, each.shape) for each in (actual, expected)]
        assert specs[0] == specs[1], f"{specs[0]} is not {specs[1]} {note}"
        for name in expected.dtype.names or ():
            same(actual[name], expected[name], note)
        if expected.dtype.names is None:
            assert actual.tobytes() == expected.tobytes(), f"{actual} is not {expected} {note}"
    else:
        assert actual == expected, f"{actual!r} is not {expected!r} {note}"


def array_calls(world, xs, hosts):
    """(name, call, result) for each collective on one array, where `call(x, **options)` makes it.

    `xs` has every rank's input, as NumPy arrays of one shape with at least one axis.
    """
    rank, size, last = world.rank, world.size, world.size - 1
    total, joined = reduced(xs, "sum", hosts), np.concatenate(xs)
    cases = [
        ("all_reduce", {}, total),
        ("reduce", {"root": last}, total if rank == last else None),
        ("reduce_scatter", {}, cut(total, size)[rank]),
        ("scan", {}, scanned(xs, "sum", rank + 1)),
        ("scan", {"exclusive": True}, scanned(xs, "sum", rank)),
        ("all_gather", {}, joined),
        ("all_gather", {"axis": -1}, np.concatenate(xs, -1)),
        ("gather", {"root": last}, joined if rank == last else None),
        ("scatter", {"root": last}, cut(xs[last], size)[rank]),
        ("broadcast", {"root": last}, xs[last]),
        ("all_to_all", {}, np.concatenate([cut(x, size)[rank] for x in xs])),
        ("all_to_all", {"concat_axis": -1}, np.concatenate([cut(x, size)[rank] for x in xs], -1)),
        ("shift", {"periodic": True}, xs[rank - 1]),
    ]
    calls = [
        (f"{name}{options}", functools.partial(getattr(world, name), **options), result)
        for name, options, result in cases
    ]

    def many(x, out=None):
        return world.all_reduce_many([x], out=None if out is None else [out])[0]

    def exchange(x, out=None):
        src = (rank - 1) % size
        return world.exchange({(rank + 1) % size: x}, [src], out=_maybe(out, {src: out}))[src]

    def listed(x, out=None):
        return world.all_to_all([x] * size, out=_maybe(out, [out] * size))[last]

    extra = [("many", many, total), ("exchange", exchange, xs[rank - 1])]
    return [*calls, *extra, ("all_to_all of a list", listed, xs[last])]


def _maybe(out, wrapped):
    return None if out is None else wrapped


def _widened(array, op):
    array = array[np.newaxis]  # So that no step makes a scalar of a 0-d array.
    array = array.astype(np.float32) if array.dtype in HALVES else array
    return (array != 0).astype(array.dtype) if op in ("any", "all") else array


def _pairwise(level, op):
    while len(level) > 1:
        pairs = [_combine(a, b, op) for a, b in zip(level[::2], level[1::2], strict=False)]
        level = pairs + level[2 * len(pairs) :]
    return level[0]


@np.errstate(all="ignore")
def _combine(a, b, op):
    if op == "prod" and a.dtype.kind == "c":  # NumPy's own may use FMA.
        product = np.empty_like(a)
        product.real = a.real * b.real - a.imag * b.imag
        product.imag = a.real * b.imag + a.imag * b.real
        return product
    if op in ("min", "max") and a.dtype.kind == "f":
        a_wins = np.signbit(a) if op == "min" else ~np.signbit(a)
        return np.where(a == b, np.where(a_wins, a, b), _UFUNCS[op](a, b))
    return _UFUNCS[op](a, b)


_UFUNCS = {"sum": np.add, "avg": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
_UFUNCS |= {"any": np.maximum, "all": np.minimum}
_UFUNCS |= {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}


@np.errstate(all="ignore")
def _finished(total, op, dtype, divisor, operands):
    total = np.array(total, order="C")
    if total.dtype.kind in "fc":
        parts = total.view(total.real.dtype)
        if op == "avg":
            parts /= parts.dtype.type(divisor)
        if operands > 1:
            parts[np.isnan(parts)] = np.nan
    return total.astype(dtype)[0, ...]
