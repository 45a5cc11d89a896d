"""The buffers of each collective, the values put in them, and the result that must come out.

Values are random whole numbers of 16 bits, different on each rank and in each round, so sums are
exact in any order and a stale or misplaced block shows. They repeat with a prime period, which
lets a large array be filled and checked quickly and with no copy of its size.
"""

import numpy as np

from ranks.library import Array, Library, Loop

PERIOD = 16381

# Each in-place sum multiplies the values by the group's size. Starting from the smallest normal
# float32 leaves room for this many doublings, so no call meets a denormal or an infinity.
SMALLEST = np.float32(2.0**-126)
DOUBLINGS = 228


def batch_length(ranks: int) -> int:
    """How many sums in place can follow each other."""
    return DOUBLINGS // (ranks.bit_length() - 1)


def random_values(seed: int, rank: int) -> Array:
    return np.random.default_rng([seed, rank]).integers(1, 2**16, PERIOD).astype(np.float32)


def _fill(x: Array, values: Array) -> None:
    for start in range(0, len(x), PERIOD):
        x[start : start + PERIOD] = values[: len(x) - start]


def _count_wrong(x: Array, values: Array, offset: int = 0) -> int:
    values = np.roll(values, -offset)
    return sum(
        int(np.count_nonzero(x[start : start + PERIOD] != values[: len(x) - start]))
        for start in range(0, len(x), PERIOD)
    )


class Case:
    """One collective on one rank. `count` is the length of its larger buffer."""

    loop: Loop

    def __init__(self, library: Library, count: int, shared: bool) -> None:
        self.rank, self.size = library.rank, library.size
        self.block = count // self.size
        self.seed = 0
        self.x = library.empty(count, shared)

    def reset(self, calls: int) -> None:
        """Take fresh values and get ready for `run` to make this many calls."""
        self.seed += 1
        self.roots = [(self.seed + call) % self.size for call in range(calls)]
        self.mine = self.values(self.rank)
        self.fill()

    def values(self, rank: int) -> Array:
        return random_values(self.seed, rank)

    def total(self) -> Array:
        return sum(map(self.values, range(1, self.size)), self.values(0))

    def fill(self) -> None:
        _fill(self.x, self.mine)

    def run(self) -> None:
        self.loop(self.roots)

    def count_wrong(self) -> int:
        """Return how many elements differ from what the calls of `run` must leave."""
        raise NotImplementedError


class AllReduce(Case):
    """In place, on a group whose size is a power of two, so that repeated sums stay exact."""

    def __init__(self, library: Library, count: int, shared: bool) -> None:
        super().__init__(library, count, shared)
        self.loop, self.refills = library.all_reduce(self.x), library.refills

    def reset(self, calls: int) -> None:
        super().reset(calls)
        length = batch_length(self.size)
        self.batches = [self.roots[start : start + length] for start in range(0, calls, length)]

    def values(self, rank: int) -> Array:
        # A total of so many bits stays exact when all ranks add it up again, in any order.
        bits = 24 - 2 * (self.size.bit_length() - 1)
        return (super().values(rank) % (2**bits - 1) + 1) * SMALLEST

    def run(self) -> None:
        if self.refills:
            return self.loop(self.roots)
        self.loop(self.batches[0])
        for batch in self.batches[1:]:
            self.fill()
            self.loop(batch)

    def count_wrong(self) -> int:
        growth = float(self.size) ** (len(self.batches[-1]) - 1)
        return _count_wrong(self.x, (self.total().astype(np.float64) * growth).astype(np.float32))


class Broadcast(Case):
    """In place. The root moves on with every call, or it would run ahead of the others."""

    def __init__(self, library: Library, count: int, shared: bool) -> None:
        super().__init__(library, count, shared)
        self.loop = library.broadcast(self.x)

    def count_wrong(self) -> int:
        return _count_wrong(self.x, self.values(self.roots[0]))


class AllGather(Case):
    def __init__(self, library: Library, count: int, shared: bool) -> None:
        super().__init__(library, count // library.size, shared)
        self.out = library.empty(count, shared)
        self.loop = library.all_gather(self.x, self.out)

    def count_wrong(self) -> int:
        blocks = enumerate(np.split(self.out, self.size))
        return sum(_count_wrong(block, self.values(rank)) for rank, block in blocks)


class ReduceScatter(Case):
    def __init__(self, library: Library, count: int, shared: bool) -> None:
        super().__init__(library, count, shared)
        self.out = library.empty(self.block, shared)
        self.loop = library.reduce_scatter(self.x, self.out)

    def count_wrong(self) -> int:
        return _count_wrong(self.out, self.total(), self.rank * self.block)


class AllToAll(Case):
    def __init__(self, library: Library, count: int, shared: bool) -> None:
        super().__init__(library, count, shared)
        self.out = library.empty(count, shared)
        self.loop = library.all_to_all(self.x, self.out)

    def count_wrong(self) -> int:
        blocks = enumerate(np.split(self.out, self.size))
        offset = self.rank * self.block
        return sum(_count_wrong(block, self.values(rank), offset) for rank, block in blocks)


CASES: dict[str, type[Case]] = {
    "all_reduce": AllReduce,
    "all_gather": AllGather,
    "reduce_scatter": ReduceScatter,
    "broadcast": Broadcast,
    "all_to_all": AllToAll,
}
