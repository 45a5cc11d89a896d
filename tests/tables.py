"""Sparse inputs, and what calls on them should return, worked out with NumPy alone."""

import numpy as np
import oracle

from coterie import SparseRows
from coterie._sparse import reducing

ROUTES = {"direct": (2**62, 2), "partitioned": (-1, 2), "dense": (-1, 0)}


def take_route(name):
    """Makes this rank's reductions go one way, unless they are between two ranks over TCP."""
    reducing.STRETCH = 70_000
    reducing.MOST_DIRECT, reducing.LEAST_DENSE = ROUTES[name]


def sample(count, height, dtype="float32", shape=(3,), *seed):
    rows = np.random.default_rng(seed).integers(0, height, count)
    return SparseRows(rows, oracle.sample(dtype, (count, *shape), *seed), height)


@np.errstate(all="ignore")
def merged(x):
    """(rows, values), with repeats added from the left."""
    wide = x.values.astype(np.float32) if x.values.dtype in oracle.HALVES else x.values
    rows, first, places = np.unique(x.rows, return_index=True, return_inverse=True)
    sums, later = wide[first], np.setdiff1d(np.arange(len(wide)), first)
    np.add.at(sums, places[later], wide[later])
    return rows, sums.astype(x.values.dtype)


def reduced(xs, op="sum", hosts=None):
    """(rows, values) of the dense reduction over the union, in which a missing row is -0."""
    parts = [merged(x) for x in xs]
    union = np.unique(np.concatenate([rows for rows, _ in parts]))
    dense = [-np.zeros((len(union), *values.shape[1:]), values.dtype) for _, values in parts]
    for table, (rows, values) in zip(dense, parts, strict=True):
        table[np.searchsorted(union, rows)] = values
    return union, oracle.reduced(dense, op, hosts)


def check(x, expected, height, note=""):
    assert isinstance(x, SparseRows), note
    oracle.same((x.rows, x.values, x.height), (*expected, height), note)


def traffic(world, call):
    """The result, and the bytes sent and received."""

    def totals():
        peers = world.stats()["peers"].values()
        return np.sum([(peer["bytes_sent"], peer["bytes_received"]) for peer in peers], 0)

    before = totals()
    result = call()
    return result, totals() - before
