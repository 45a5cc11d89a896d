"""Every argument that ranks must pass alike is part of what they compare."""

import numpy as np
import pytest
from harness import MIXED

import coterie


def differences(rank, size):
    """(name, the usual arguments, those that the last rank passes instead)."""
    x, cube = np.ones(size, "f4"), np.ones((size, 2, 2), "f4")
    even, uneven = [1] * size, [2, 0] + [1] * (size - 2)
    for name in ("all_reduce", "reduce", "reduce_scatter", "scan"):
        yield name, {"x": x}, {"op": "avg"}
        yield name, {"x": x}, {"x": x[:, None]}
    yield "all_reduce", {"x": np.int64(1)}, {"x": 1.0}
    yield "all_reduce_many", {"xs": [x, x[:1]]}, {"xs": [x[:1], x]}
    yield "all_reduce_many", {"xs": []}, {"xs": [x[:0]]}
    yield "reduce_scatter", {"x": x, "counts": even}, {"counts": uneven}
    yield "scan", {"x": x}, {"exclusive": True}
    for name in ("all_gather", "gather"):
        yield name, {"x": cube}, {"x": cube.reshape(size, 4, 1)}
        yield name, {"x": cube, "axis": 1}, {"axis": 2}
    for usual, odd in [("M8[s]", "M8[ms]"), ("S4", "U1"), ("i2,i4", "i4,i2"), ("<i4,", ">i4,")]:
        yield "all_gather", {"x": np.zeros(1, usual)}, {"x": np.zeros(1, odd)}
    for name in ("broadcast", "scatter"):
        for odd in (x.view("i4"), x[:, None], np.ones(size + 1, "f4")):
            yield name, {"x": None if rank else x}, {"x": odd}
    yield "all_to_all", {"x": x}, {"x": list(x[:, None])}
    yield "all_to_all", {"x": cube}, {"x": cube[:, :1]}
    yield "all_to_all", {"x": cube, "concat_axis": 1}, {"concat_axis": 2}
    yield "all_to_all", {"x": cube, "concat_axis": 1}, {"counts": uneven}
    yield "shift", {"x": x}, {"by": -1}
    yield "shift", {"x": x}, {"periodic": True}
    yield "exchange", {"xs": {}, "sources": []}, {"xs": {0: x}}
    yield "exchange", {"xs": {}, "sources": []}, {"sources": [0]}
    yield "broadcast_object", {}, {"root": 1}
    yield "gather_object", {"obj": 0}, {"root": 1}


def all_ranks_notice(world, names=None):
    """Each difference breaks a group of its own. They run at once, as finding one takes a while."""
    calls = []
    for name, usual, odd in differences(world.rank, world.size):
        if names is None or name in names:
            group = world.subgroup(range(world.size))
            arguments = usual | (odd if world.rank == world.size - 1 else {})
            calls.append((name, getattr(group, name)(**arguments, async_op=True)))
    for name, work in calls:
        with pytest.raises(coterie.MismatchError, match=name):
            work.wait()
    world.barrier()


def test_a_difference_in_any_of_them_raises_on_all_ranks(layout):
    layout.run(all_ranks_notice, 3)


def test_an_array_unlike_the_roots_is_noticed_through_ranks_that_pass_none():
    MIXED.run(all_ranks_notice, 10, ["broadcast", "scatter"])
