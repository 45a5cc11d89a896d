"""What `elastic` puts back after a failed step, and gives to a newcomer."""

import collections
import dataclasses
import random
import time
import types
import typing

import numpy as np
import pytest

from coterie import _pickling
from coterie._elastic.snapshot import Snapshot


class Layers(list):
    pass


class Attributes(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class WriteOnce(collections.OrderedDict):
    def __setitem__(self, key, value):
        assert key not in self
        super().__setitem__(key, value)

    clear = None


class Pair(typing.NamedTuple):
    w: object
    count: int = 0


@dataclasses.dataclass(slots=True)
class Slotted:
    w: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    w: object


class Plain:
    def __init__(self, w):
        self.w, self.itself, self.method = w, self, self.read

    def read(self):
        return self.w


HOLDERS = [
    lambda w: collections.OrderedDict(w=w),
    lambda w: collections.defaultdict(list, w=w),
    lambda w: collections.Counter(w=w),
    lambda w: collections.UserDict(w=w),
    lambda w: collections.ChainMap({}, {"w": w}),
    lambda w: collections.deque([w], 3),
    lambda w: collections.UserList([w]),
    lambda w: types.SimpleNamespace(w=w),
    lambda w: Attributes(w=w),
    lambda w: WriteOnce(w=w),
    lambda w: Layers([w]),
    Pair,
    Slotted,
    Frozen,
    Plain,
]


def held_by(holder):
    if isinstance(holder, collections.abc.Mapping):
        return holder["w"]
    return holder.w if hasattr(holder, "w") else holder[0]


def received(state, into):
    snapshot = Snapshot(into)
    snapshot.content = _pickling.loads(_pickling.dumps(Snapshot(state).content))
    snapshot.restore()
    return into


@pytest.mark.parametrize("hold", HOLDERS)
def test_a_holder_and_its_array_stay_the_programs_own(hold):
    weights = np.zeros(2)
    holder = hold(weights)
    state = {"holder": holder}
    snapshot = Snapshot(state)
    weights += 1
    state.clear()
    snapshot.restore()
    assert state["holder"] is holder and held_by(holder) is weights and not weights.any()

    survivors = {"holder": hold(np.full(2, 7.0))}
    assert received(survivors, state)["holder"] is holder and weights.tolist() == [7, 7]
    made = received(survivors, {})["holder"]
    assert type(made) is type(holder) and held_by(made).tolist() == [7, 7]
    for setting in ("maxlen", "default_factory"):
        assert getattr(made, setting, None) == getattr(holder, setting, None)


def test_items_attributes_and_generators_are_put_back_in_place():
    ordered, recent, seen = collections.OrderedDict(a=1, b=2), collections.deque([1, 2], 2), {1}
    counts, plain, data = collections.Counter("aab"), Plain(1), bytearray(b"a")
    masked, ordered.version = np.ma.array([1.0, 2.0], mask=[0, 1]), 1
    rngs = random.Random(0), np.random.default_rng(0), np.random.RandomState(0)
    snapshot = Snapshot({"all": [ordered, recent, seen, counts, plain, data, masked, rngs]})
    draws = [rng.random() for rng in rngs]
    ordered.move_to_end("a")
    recent.append(3), seen.add(2), counts.update("bc"), data.extend(b"b")
    ordered.version, plain.w, plain.new, masked[:] = 2, 2, 1, 5
    snapshot.restore()
    assert (list(ordered), ordered.version, list(recent), seen) == (["a", "b"], 1, [1, 2], {1})
    assert (counts, data, masked.tolist()) == ({"a": 2, "b": 1}, b"a", [1, None])
    assert plain.method() == 1 and plain.itself is plain and not hasattr(plain, "new")
    assert [rng.random() for rng in rngs] == draws


def test_a_newcomers_constants_are_replaced_and_not_changed():
    default, shared = Frozen(0), [1]
    survivors = {"config": Frozen(1), "when": time.gmtime(0), "a": shared, "b": shared}
    state = received(survivors, {"config": default, "when": time.gmtime(1)})
    assert state == survivors and default.w == 0 and state["a"] is state["b"]
