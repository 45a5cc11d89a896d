"""A bad argument raises before anything is sent, and the group goes on if all ranks refuse."""

import threading

import numpy as np
import oracle
import pytest

X, GRID = np.ones(4), np.ones((4, 2))
ROOTED = ["reduce", "gather", "scatter", "broadcast"]
ROOTED += ["broadcast_object", "gather_object", "scatter_object"]


class OnGpu:
    def __dlpack_device__(self):
        return 10, 0  # ROCm


def bad_calls(rank):
    """(error, words in its message, call's name, arguments, options), for two ranks."""
    for name in ("all_reduce", "reduce", "reduce_scatter", "scan"):
        for op in ("mean", "SUM", ""):
            yield ValueError, "unknown op.*avg", name, (X, op), {}
        for op in (None, 0, b"sum", ["sum"]):
            yield TypeError, "op must be", name, (X, op), {}
    yield TypeError, "op must be", "reduce_scatter", (X, np.add), {}
    for name in ROOTED:
        for root in (2, -1, 2**70):
            yield ValueError, "root is", name, (X[:2],), {"root": root}
        for root in (True, 0.0, "0", None, [0]):
            yield TypeError, "root must be an integer", name, (X[:2],), {"root": root}
    for name in ("reduce_scatter", "scatter", "all_to_all"):
        yield ValueError, "scalar has none", name, (1.0,), {}
        for counts in ([4], [1, 1, 2], [], [5, -1], [1, 2], [2**64, 0]):
            yield ValueError, "counts", name, (X,), {"counts": counts}
        for counts in (2, [2.0, 2.0], [True, 3], "22", [[2], [2]], {1, 3}, {1: 2, 3: 2}):
            yield TypeError, "counts", name, (X,), {"counts": counts}
    axes = [("all_gather", "axis"), ("gather", "axis")]
    for name, key in [*axes, ("all_to_all", "split_axis"), ("all_to_all", "concat_axis")]:
        for error, axis in [
            (ValueError, 2),
            (ValueError, -3),
            (TypeError, None),
            (TypeError, True),
        ]:
            yield error, key, name, (GRID,), {key: axis}
    flags = [(name, "return_counts") for name in ("all_gather", "gather", "all_to_all")]
    for name, key in [*flags, ("scan", "exclusive"), ("shift", "periodic")]:
        for value in ("no", None, 2, 1.0):
            yield TypeError, key, name, (X,), {key: value}
    for name in ("broadcast", "scatter"):
        yield TypeError, "x is None", name, (None,), {"root": rank}
    yield TypeError, "by must be", "shift", (X, 1.0), {}
    yield TypeError, "x must be", "shift", (None,), {"periodic": True}

    yield TypeError, "list of arrays", "all_reduce_many", (GRID,), {}
    yield TypeError, r"xs\[1\]", "all_reduce_many", ([X, None],), {}
    yield ValueError, "unknown op", "all_reduce_many", ([], "mean"), {}
    yield TypeError, "out must be a list", "all_reduce_many", ([X],), {"out": X}
    yield ValueError, "out has 2", "all_reduce_many", ([X],), {"out": [X, X]}
    yield ValueError, "x has 1 arrays", "all_to_all", ([X],), {}
    yield TypeError, r"x\[1\]", "all_to_all", ([X, "text"],), {}
    yield ValueError, "cut already", "all_to_all", ([X, X],), {"counts": [4, 4]}
    yield ValueError, "cut already", "all_to_all", ([GRID, GRID],), {"concat_axis": 1}
    yield TypeError, "out must be too", "all_to_all", ([X, X],), {"out": np.ones(8)}
    yield ValueError, "out has 1", "all_to_all", ([X, X],), {"out": [X]}
    other = 1 - rank
    yield TypeError, "must map ranks", "exchange", ([X], [other]), {}
    yield ValueError, "destinations", "exchange", ({2: X}, []), {}
    yield ValueError, "more than once", "exchange", ({}, [other, other]), {}
    yield TypeError, "sources", "exchange", ({}, other), {}
    yield ValueError, "itself", "exchange", ({}, [rank]), {}
    yield ValueError, "itself", "exchange", ({rank: X}, []), {}
    yield TypeError, "out must map", "exchange", ({other: X}, [other]), {"out": X}
    yield ValueError, "out has arrays for", "exchange", ({other: X}, [other]), {"out": {}}

    lock = threading.Lock()
    yield TypeError, "can't be pickled", "all_gather_object", (lock,), {}
    yield TypeError, "can't be pickled", "gather_object", (lock,), {}
    yield TypeError, "can't be pickled", "broadcast_object", (lock,), {"root": rank}
    for error, objs in [(TypeError, [0, lock]), (ValueError, [0]), (TypeError, {0: 5, 1: 6})]:
        yield error, "objs", "scatter_object", (objs,), {"root": rank}
    yield TypeError, "objs", "scatter_object", (), {"root": rank}
    for color in ([], float("nan"), X):
        yield TypeError, "color", "split", (color,), {}
    yield TypeError, "key", "split", (0, "first"), {}

    for error, timeout in [(ValueError, -1), (ValueError, np.nan), (TypeError, "1")]:
        yield error, "timeout", "barrier", (), {"timeout": timeout}
    yield TypeError, "required", "all_reduce", (), {}
    yield TypeError, "positional", "broadcast", (X, 0), {}
    yield TypeError, "unexpected keyword", "all_reduce", (X,), {"root": 0}
    wide = np.zeros(1, [(f"field{i}", "i1") for i in range(2000)])
    yield ValueError, "to describe", "shift", (wide,), {}


def test_each_is_refused_and_nothing_is_sent(layout):
    def job(world):
        for error, words, name, arguments, options in bad_calls(world.rank):
            for async_op in (False, True):
                with pytest.raises(error, match=words):
                    getattr(world, name)(*arguments, **options, async_op=async_op)
        bad_inputs = [
            (
                TypeError,
                "_object",
                ["text", {1: 2}, object(), np.array([None]), np.zeros(2, "O,i4")],
            ),
            (TypeError, "masked", [np.ma.array([1, 2], mask=[0, 1])]),
            (TypeError, "host memory", [OnGpu()]),
            (
                TypeError,
                "numbers.*_object",
                [[np.str_("a"), np.str_("b")], [1, None]],
            ),
            (ValueError, "rectangular", [[[1], [2, 3]]]),
        ]
        for _, call, _ in oracle.array_calls(world, [X, X], None)[:-1]:
            for error, words, values in bad_inputs:
                for value in values:
                    with pytest.raises(error, match=words):
                        call(value)
        stats = world.stats()
        return stats["calls"], stats["peers"][1 - world.rank]["bytes_sent"], world.all_reduce(1)

    assert layout.run(job, 2) == [({}, 0, 2)] * 2
