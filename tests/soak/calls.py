"""Random calls of every kind. All ranks draw the same ones, and each checks what it gets."""

import collections
import contextlib
import random

import numpy as np
from soak.messages import interrupted_collectives, numbered_messages

import coterie

_LENGTHS = [1, 3, 20, 300, 5_000, 5_000, 40_000, 150_000]
_DTYPES = ["float32", "float64", "int32", "int64"]
# Inputs are stretches of this, so that data from another call, rank or place differs.
_TABLE = np.random.default_rng(0).integers(1, 1000, 1 << 20, dtype=np.int32)
_HEIGHT = 1000
_CANARY = -7


class WrongAnswer(AssertionError):
    pass


class Caller:
    """`lent` gets the arrays that peers could write, once a call has failed: see `check_lent`."""

    def __init__(self, group, seed, timeout, lent):
        self.group, self.rank, self.size = group, group.rank, group.size
        self.draw, self.limit, self.lent = random.Random(seed), {"timeout": timeout}, lent
        self.pending, self.text = [], ""
        self.faults = collections.Counter()  # Calls that were broken off.

    def run(self, count, kinds=None):
        for _ in range(count):
            kind = self.draw.choice(kinds or KINDS)
            self.root = self.draw.randrange(self.size)
            self.length, self.dtype = self.draw.choice(_LENGTHS), self.draw.choice(_DTYPES)
            self.starts = [self.draw.randrange(1 << 19) for _ in range(self.size)]
            self.text = f"{kind.__name__} of {self.dtype}[{self.length}] in {self.group!r}"
            kind(self)
        for work, expected, text in self.pending:
            self.text = text
            self.check(work.wait(), expected)
        self.pending.clear()

    def input(self, rank, length=None):
        start = self.starts[rank]
        return _TABLE[start : start + (self.length if length is None else length)].astype(
            self.dtype
        )

    def inputs(self, length=None):
        return [self.input(rank, length) for rank in range(self.size)]

    def check(self, got, expected):
        if np.shape(got) != np.shape(expected) or not np.array_equal(got, expected):
            raise WrongAnswer(f"wrong answer from {self.text}: {got!r}, and not {expected!r}")

    def give_up(self, array):
        array[...] = _CANARY
        self.lent.append((array, self.text))


def check_lent(lent):
    """No rank that has woken since may have written to the arrays of failed calls."""
    while lent:
        array, text = lent.pop()
        if (array != _CANARY).any():
            raise WrongAnswer(f"a late write reached the array of {text}")


def all_reduce(c):
    op, inputs = c.draw.choice(["sum", "max"]), c.inputs()
    expected = sum(inputs) if op == "sum" else np.max(inputs, axis=0)
    c.check(c.group.all_reduce(inputs[c.rank], op, **c.limit), expected)


def all_reduce_of_shared_arrays(c):
    x = c.group.empty(c.length, c.dtype)
    x[:] = c.input(c.rank)
    try:
        c.group.all_reduce(x, out=x, **c.limit)
    except coterie.CoterieError:
        c.give_up(x)
        raise
    c.check(x, sum(c.inputs()))


def all_reduce_in_the_background(c):
    inputs = c.inputs()
    work = c.group.all_reduce(inputs[c.rank], async_op=True, **c.limit)
    c.pending.append((work, sum(inputs), c.text))


def reduce_scatter_and_scan(c):
    inputs = c.inputs()
    block = c.group.reduce_scatter(inputs[c.rank], **c.limit)
    c.check(block, np.array_split(sum(inputs), c.size)[c.rank])
    c.check(c.group.scan(inputs[c.rank], **c.limit), sum(inputs[: c.rank + 1]))


def broadcast(c):
    x = c.input(c.root)
    c.check(c.group.broadcast(x if c.rank == c.root else None, root=c.root, **c.limit), x)


def all_gather_of_unequal_lengths(c):
    inputs = [c.input(rank, c.draw.randrange(c.length // 2 + 2)) for rank in range(c.size)]
    c.check(c.group.all_gather(inputs[c.rank], **c.limit), np.concatenate(inputs))


def all_to_all(c):
    inputs = c.inputs()
    expected = np.concatenate([np.array_split(x, c.size)[c.rank] for x in inputs])
    c.check(c.group.all_to_all(inputs[c.rank], **c.limit), expected)


def all_gather_object(c):
    inputs = c.inputs(c.length // 8)
    c.check(c.group.all_gather_object(inputs[c.rank], **c.limit), inputs)


def sparse_all_reduce(c):
    count = min(c.length, 2_000)
    rows = [_TABLE[start + 1 :][:count] for start in c.starts]
    values = [x.reshape(count, 2) for x in c.inputs(2 * count)]
    expected = np.zeros((_HEIGHT, 2), c.dtype)
    np.add.at(expected, np.concatenate(rows), np.concatenate(values))
    own = coterie.SparseRows(rows[c.rank], values[c.rank], _HEIGHT)
    c.check(c.group.all_reduce(own, **c.limit).to_dense(), expected)


def gather_rows(c):
    table, ids = c.input(c.root, _HEIGHT), c.input(c.rank, min(c.length, 300)).astype(int)
    shard = np.array_split(table, c.size)[c.rank]
    c.check(c.group.gather_rows(shard, ids, **c.limit), table[ids])


def send_and_recv(c):
    ahead, behind, tag = (c.rank + c.root) % c.size, (c.rank - c.root) % c.size, c.starts[0]
    source = c.draw.choice([behind, None])
    sent = c.group.send(c.input(c.rank), ahead, tag=tag, async_op=True, **c.limit)
    c.check(c.group.recv(source, tag=tag, **c.limit), c.input(behind))
    sent.wait()


def subgroup(c):
    members = c.draw.sample(range(c.size), c.draw.randint(1, c.size))
    if c.rank in members:
        with c.group.subgroup(members) as group:
            c.check(group.all_reduce(c.input(c.rank), **c.limit), sum(map(c.input, members)))


def many_groups(c):
    """More than can have channels of their own, each with a call under way."""
    length, pending = min(c.length, 5_000), []
    with contextlib.ExitStack() as stack:
        for _ in range(c.draw.choice([5, 20, 40])):
            members = c.draw.sample(range(c.size), c.draw.randint(1, c.size))
            make = c.draw.choice([np.empty, c.group.empty])
            if c.rank in members:
                group, x = stack.enter_context(c.group.subgroup(members)), make(length, c.dtype)
                x[:] = c.input(c.rank, length)
                works = [group.all_reduce(x, async_op=True, **c.limit) for _ in range(2)]
                pending += [(work, sum(c.input(r, length) for r in members)) for work in works]
        for work, expected in pending:
            c.check(work.wait(), expected)


def window(c):
    """The array has three parts: one that a rank puts, one that all add to, and a counter."""
    n, ahead, behind = c.length // 2 + 1, (c.rank + 1) % c.size, (c.rank - 1) % c.size
    array = c.draw.choice([c.group.zeros, np.zeros])(2 * n + 1, c.dtype)
    inputs = c.inputs(n)
    try:
        with c.group.window(array, **c.limit) as opened:
            opened.put(inputs[c.rank], ahead, **c.limit)
            opened.accumulate(inputs[c.rank], c.root, n, **c.limit)
            ticket = opened.fetch_add(1, c.root, 2 * n, **c.limit)
            c.check(np.sort(c.group.all_gather(ticket, **c.limit)), np.arange(c.size))
            c.check(array[:n], inputs[behind])
            c.check(opened.get(np.empty(n, c.dtype), c.root, n, **c.limit), sum(inputs))
            c.group.barrier(**c.limit)
    except coterie.CoterieError:
        c.give_up(array)
        raise


def publish_and_fetch(c):
    name, others = f"value {c.starts[0]}", [rank for rank in range(c.size) if rank != c.rank]
    publication = c.group.publish(name, c.input(c.rank))
    values = c.group.fetch([(rank, name) for rank in others], **c.limit)
    c.check(values, [c.input(rank) for rank in others])
    publication.wait(**c.limit)


KINDS = [
    all_reduce,
    all_reduce_of_shared_arrays,
    all_reduce_in_the_background,
    reduce_scatter_and_scan,
    broadcast,
    all_gather_of_unequal_lengths,
    all_to_all,
    all_gather_object,
    sparse_all_reduce,
    gather_rows,
    send_and_recv,
    numbered_messages,
    subgroup,
    many_groups,
    window,
    publish_and_fetch,
]
# For the rounds in which calls are broken off.
FOCUSES = {"interrupt": [numbered_messages, interrupted_collectives], "cancel": [numbered_messages]}
IN_SUBGROUPS = [subgroup, many_groups, numbered_messages, interrupted_collectives]
