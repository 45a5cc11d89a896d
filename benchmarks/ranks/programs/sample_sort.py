"""A sample sort of one batch of keys after another. Batches differ in length."""

from collections.abc import Iterator
from typing import Any

import numpy as np

STEPS = 200
SHORTEST, LONGEST, SAMPLES = 500, 1500, 16


def _sorted_batches(seed: int, rank: int, steps: int) -> Iterator[Any]:
    random = np.random.default_rng([seed, rank])
    for length in random.integers(SHORTEST, LONGEST, steps):
        yield np.sort(random.integers(1 << 31, size=length))


def _sample(keys: Any) -> Any:
    return keys[np.arange(SAMPLES) * len(keys) // SAMPLES]


def _counts(keys: Any, samples: Any) -> Any:
    """Return how many of the sorted keys go to each rank."""
    splitters = np.sort(samples)[SAMPLES::SAMPLES]
    ends = np.concatenate([[0], keys.searchsorted(splitters), [len(keys)]])
    return ends[1:] - ends[:-1]


def _checksum(keys: Any, first: int) -> int:
    """Weigh each key by its place in the whole batch, where this rank's start at `first`."""
    return int(keys @ np.arange(first, first + len(keys))) % 1_000_003


def with_coterie(world: Any, seed: int, steps: int) -> Any:
    checksums = []
    for keys in _sorted_batches(seed, world.rank, steps):
        samples = world.all_gather(_sample(keys))
        mine = world.all_to_all(keys, counts=_counts(keys, samples))
        mine.sort()
        checksums.append(_checksum(mine, world.scan(len(mine)) - len(mine)))
    return np.array(checksums)


def with_mpi(comm: Any, seed: int, steps: int) -> Any:
    checksums = []
    samples, incoming = np.empty(comm.size * SAMPLES, np.int64), np.empty(comm.size, np.int64)
    for keys in _sorted_batches(seed, comm.rank, steps):
        comm.Allgather(_sample(keys), samples)
        counts = _counts(keys, samples)
        comm.Alltoall(counts, incoming)
        mine = np.empty(incoming.sum(), np.int64)
        comm.Alltoallv([keys, counts], [mine, incoming])
        mine.sort()
        checksums.append(_checksum(mine, comm.scan(len(mine)) - len(mine)))
    return np.array(checksums)
