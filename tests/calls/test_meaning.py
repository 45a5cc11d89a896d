"""Labels, units, masks and large ints are never dropped on the way into an array."""

import collections

import numpy as np
import oracle
import pytest
from harness import SHM
from oracle import same

from coterie import SparseRows

X = np.array([1.0, 2.0])


class Convertible:
    def __init__(self, array, **attributes):
        self.array = array
        vars(self).update(attributes)

    def __array__(self, dtype=None, copy=None):
        return self.array


class Quantity(np.ndarray):
    """As astropy's and unyt's."""

    unit = "km"


class Metres(float):
    units = "m"


class Column(Convertible):
    """As Arrow's, which turns nulls into NaN."""

    null_count = 1


def lossy(pd):
    """Values of two elements, and the word that their refusal has."""
    masked = np.ma.masked_equal(X, 2)
    yield from (("labels", pd.Series(X, index)) for index in (["a", "b"], [1, 0], range(1, 3)))
    yield "labels", pd.DataFrame({"a": X})
    yield "labels", Convertible(X, dims=("time",))
    yield "round", pd.DataFrame([[2**53 + 1, 0.5]] * 2)
    yield "missing", pd.Series([1, None], dtype="Int64")
    yield "missing", pd.array([1, None])
    yield "categories", pd.Categorical([1, 2])
    yield "time zone", pd.date_range("2020", periods=2, tz="UTC")
    yield "missing", Column(X)
    yield from (("masked", x) for x in (masked, Convertible(masked), [1.0, np.ma.masked]))
    yield from (("units", x) for x in (X.view(Quantity), Convertible(X.view(Quantity))))
    yield from (("units", x) for x in (Convertible(X, units="m"), [Metres(1), 2.0]))


def test_every_call_refuses_them_at_any_depth():
    def job(world):
        import pandas as pd

        window = world.window(np.zeros(8))
        cases = oracle.array_calls(world, [X], oracle.hosts(world))
        calls = [call for name, call, _ in cases if not name.startswith("all_to_all{")] + [
            lambda x: world.all_to_all([[x]]),
            lambda x: world.send(x, 0),
            lambda x: world.gather_rows(x, [0]),
            lambda x: world.gather_rows(X, x),
            lambda x: SparseRows([0, 1], x, 2),
            SparseRows.from_dense,
            lambda x: window.put(x, 0),
            lambda x: window.accumulate(x, 0),
        ]
        for words, value in lossy(pd):
            for x in (value, [value], ([X.tolist()], collections.deque([value]))):
                for call in calls:
                    with pytest.raises(TypeError, match=words):
                        call(x)
        for words, out in [("masked", np.ma.zeros(2)), ("units", X.copy().view(Quantity))]:
            for call in (
                lambda out: world.all_reduce(X, out=out),
                lambda out: world.recv(0, out=out),
                lambda out: SparseRows([0], X[:1], 2).add_to(out),
                world.window,
            ):
                with pytest.raises(TypeError, match=words):
                    call(out)
        with pytest.raises(TypeError, match="labels"):
            world.all_to_all(X, counts=pd.Series({1: 2}))

        # These have nothing to lose.
        for x in (pd.Series(X), pd.Index(X), pd.Series(X).array, Convertible(X, dims=object())):
            same(world.all_reduce(x), X)
            same(world.all_reduce([x]), X[None])
        same(world.all_reduce(pd.DataFrame(X)), X[:, None])
        same(world.all_reduce(collections.namedtuple("Sample", "index mask")(1.0, 2.0)), X)
        records = np.rec.fromarrays([X, X, X], names="mask,unit,index")
        assert world.broadcast(records).tolist() == records.tolist()

    SHM.run(job, 1)


def test_a_list_is_refused_if_an_array_would_change_it():
    def job(world):
        big = 2**53 + 1
        changed = [
            [big, 0.5],
            [[1j], [big]],
            [np.int64(big), 0.5],
            [np.array([big]), np.array([0.5])],
            [np.uint64(2**63 + 1), np.int64(-1)],
            [2**63 + 1, -1],
            [2**64],
            [np.datetime64("3000-01-01"), np.datetime64(1, "ns")],
        ]
        for x in changed:
            for call in (world.broadcast, world.all_gather, lambda x: world.send(x, 0)):
                with pytest.raises(OverflowError):
                    call(x)
        same(world.broadcast([2**60, 0.5]), np.array([2.0**60, 0.5]))
        same(world.broadcast([2**63 + 1, 1]), np.array([2**63 + 1, 1], np.uint64))
        same(world.broadcast([np.float32(1), np.float32(2)]), X.astype(np.float32))
        endless = []
        endless += [endless, endless]
        with pytest.raises(ValueError, match="too deep"):
            world.broadcast(endless)

    SHM.run(job, 1)
