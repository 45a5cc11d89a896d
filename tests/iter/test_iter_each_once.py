"""Each item comes once, with the value that it had when it was made."""

import dataclasses
import enum
import itertools
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from random import random

import numpy as np
import pytest
from numpy.random import rand

from coterie.iter import LocalIterator


def test_a_repartition_restarts_in_one_pass_for_all_partitions(engine):
    it = engine.from_range(40, 1).local_shuffle(40).repartition(2)
    everything = list(range(40))
    first = list(it.gather_sync())
    assert sorted(first) == sorted(it.gather_async()) == everything
    assert it.take(40) != first

    it.get_shard(1).take(1)  # Its pass is never finished.
    assert sorted(it.gather_sync()) == everything
    zeros = [list(it.get_shard(0)) for _ in range(2)]
    ones = [list(it.get_shard(1)) for _ in range(2)]
    assert [sorted(a + b) for a, b in zip(zeros, ones, strict=True)] == [everything] * 2


def test_lists_restart_and_generators_continue_through_unions_and_two_repartitions(local):
    listed = local.from_range(6, 1).local_shuffle(6).repartition(2)
    it = listed.union(local.from_items([6], 1)).repartition(2)
    assert [sorted(it.gather_async()) for _ in range(3)] == [list(range(7))] * 3

    mixed = local.from_iterators([range(3), iter(range(3, 50))]).repartition(2)
    assert sorted(mixed.take(3) + list(mixed.gather_async())) == list(range(50))
    assert sorted(mixed.gather_async()) == [0, 1, 2]


def test_copies_that_each_read_one_partition_shuffle_alike(local):
    it = local.from_range(40, 1).local_shuffle(40).repartition(2)
    a, b = (pickle.loads(pickle.dumps(it)) for _ in range(2))
    first, second = ([*a.get_shard(0), *b.get_shard(1)] for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(40))
    assert first != second


def test_a_slow_item_holds_up_none_that_were_dealt_before_it(engine):
    def items():
        yield from range(6)
        time.sleep(1000)

    even, odd = engine.from_iterators([items]).repartition(2).shards()
    assert even.take(3) == [0, 2, 4]
    assert odd.take(3) == [1, 3, 5]


def test_readings_of_generators_lose_nothing_in_stages_or_in_a_round(engine):
    pairs = engine.from_iterators([iter(range(0, 20, 2)), iter(range(20, 40, 2))])
    it = pairs.combine(lambda x: [x, x + 1]).local_shuffle(5)
    seen = it.take(1) + it.take(3) + it.gather_async().take(2) + it.take(1)
    assert sorted(seen + list(it.gather_sync())) == list(range(40))


@dataclasses.dataclass
class Sample:
    values: object


class Slot:
    def __init__(self, values):
        self.values = values


def refilled():
    """Each item holds its number, in every kind of memory."""
    array, raw, listed = np.zeros(3, int), bytearray(1), [0]
    item = {"array": array, "rest": [(array[1:], raw), Sample(listed), Slot(array)]}
    for number in range(6):
        array[:] = raw[0] = listed[0] = number
        yield item


def numbers(items):
    found = []
    for item in items:
        (view, raw), sample, slot = item["rest"]
        (number,) = {*item["array"], *view, *raw, *sample.values, *slot.values}
        found.append(number)
    return sorted(found)


def slowly(item):
    time.sleep(0.01)
    return item


def test_stages_that_hold_items_copy_a_refilled_buffer(local):
    source = local.from_iterators([refilled])
    staged = source.batch(3).flatten().union(source.local_shuffle(3)).union(source.transform(list))
    for shard in staged.union(source.for_each(slowly, 3)).shards():
        assert numbers(list(shard)) == list(range(6))

    here = LocalIterator(lambda _: refilled())
    for it in (here.batch(3).flatten(), here.shuffle(3), here.transform(list), here):
        assert numbers(list(it)) == list(range(6))


def test_no_two_items_share_memory(local):
    array = np.zeros(2)
    it = local.from_items([array] * 4, 1)
    a, b = it.gather_sync().duplicate(2)
    items = [*a, *b, *it.batch(4).gather_sync().flatten()]
    items += it.gather_sync().combine(lambda x: [x, x])
    items += it.gather_sync().for_each(lambda _: array)
    assert not any(np.shares_memory(x, y) for x, y in itertools.combinations(items, 2))


def test_only_what_may_change_is_copied():
    def new(_):
        array = np.zeros(2)
        return {"array": array, "address": id(array)}

    for item in LocalIterator(lambda _: range(3)).for_each(new):
        assert id(item["array"]) == item["address"]
    cycle = []
    cycle += [cycle, cycle]
    handles = [(Future(), np.zeros(2)), threading.Lock(), object(), new, Slot(3)]
    *kept, copy = LocalIterator(lambda _: [*handles, cycle]).batch(2).flatten()
    assert list(map(id, kept)) == list(map(id, handles))
    assert copy[0] is copy is not cycle


def test_a_refilled_tensor_is_copied_without_the_rest_of_its_storage():
    torch = pytest.importorskip("torch")

    def views(_):
        buffer = np.zeros(1000, np.int64)
        for number in range(3):
            buffer[:] = number
            yield torch.from_numpy(buffer[:1]), Sample(torch.from_numpy(buffer)[:1])

    (items,) = LocalIterator(views).batch(3)
    assert [(a.item(), b.values.item()) for a, b in items] == [(0, 0), (1, 1), (2, 2)]
    assert items[0][1].values.untyped_storage().nbytes() == 8


def test_classes_keep_their_identity_and_random_numbers_differ(engine):
    class Order(enum.Enum):
        STOP = 0

    class OddError(Exception):
        def order(self):
            return Order.STOP

    def draw(order):
        if order is not Order.STOP:
            raise OddError
        return order, rand(), random()

    method = OddError.order
    it = engine.from_items([Order.STOP, Order.STOP, None]).for_each(draw, 2, {"num_cpus": 0})
    orders, *draws = zip(*it.select_shards([1]).take(1), next(it.get_shard(1)), strict=True)
    assert orders == (Order.STOP, Order.STOP)
    assert all(first != second for first, second in draws)
    with pytest.raises(OddError):
        list(it.get_shard(0))
    assert OddError.order is method


INTERRUPTED = """
import os, signal, sys, threading, time
import numpy as np
from coterie.iter import LocalIterator, from_iterators

if address := sys.argv[1]:
    import ray
    ray.init(address=address, include_dashboard=False)

def numbers():
    for n in range(3000):
        time.sleep(0.02 * (n % 300 == 0))
        yield {"n": n, "data": np.zeros(50)}

def interrupt(*_):
    # Only within the library, since an item that has been returned is this program's to lose.
    frame = sys._getframe(1)
    while frame and frame.f_code is not LocalIterator.__next__.__code__:
        frame = frame.f_back
    if frame and not sent:
        sent.append(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGALRM, interrupt)
it = from_iterators([numbers])
items = it.gather_async().for_each(lambda x: x["n"]).shuffle(5).batch(2)
seen, sent, count = next(items), [], 0
signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
while len(seen) < 3000:
    try:
        seen += sum(items.take(3), [])
    except KeyboardInterrupt:
        count += 1
        sent.clear()
signal.setitimer(signal.ITIMER_REAL, 0)
assert sorted(seen) == list(range(3000)) and count and not list(items)
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

stuck = LocalIterator(lambda _: [0]).for_each(lambda _: signal.raise_signal(2) or time.sleep(1000))
try:
    next(stuck)
except KeyboardInterrupt:
    next(stuck)
"""


def test_ctrl_c_loses_no_item_and_ends_a_function_that_is_stuck(engine, request):
    address = ""
    if engine.name == "ray":
        address = request.getfixturevalue("ray").get_runtime_context().gcs_address
    command = [sys.executable, "-c", INTERRUPTED, address]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    assert "ClosedError: LocalIterator[unknown.for_each()] was stopped by Keyboard" in errors
