"""Data-parallel linear regression, fed by a pipeline whose shards differ in length.

coterie run -n 3 examples/sharded_training.py
"""

import functools
import sys
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

import coterie
from coterie.iter import from_iterators

BATCHES = (5, 3, 0)  # In the shards of ranks 0, 1 and 2, and so on round again.
BATCH_SIZE, EPOCHS, RATE = 16, 30, 0.3
TRUTH = np.array([2.0, -3.0, 0.5])

Floats = NDArray[np.float64]


class Samples:
    """One shard's inputs. It stands in for a reader of files."""

    def __init__(self, shard: int) -> None:
        self.shard = shard

    def __iter__(self) -> Iterator[Floats]:
        count = BATCHES[self.shard % len(BATCHES)] * BATCH_SIZE
        return iter(np.random.default_rng(self.shard).normal(size=(count, len(TRUTH))))


def label(rows: list[Floats]) -> tuple[Floats, Floats]:
    inputs = np.stack(rows)
    return inputs, inputs @ TRUTH


def main(world: coterie.Group) -> bool:
    shards = [functools.partial(Samples, shard) for shard in range(world.size)]
    weights, steps = np.zeros(len(TRUTH)), 0
    with from_iterators(shards).local_shuffle(32).batch(BATCH_SIZE).for_each(label) as batches:
        for _ in range(EPOCHS):
            # Read with get_shard, the short shards would leave the others alone in all_reduce.
            for inputs, targets in batches.for_rank(world, uneven="pad"):
                gradient = inputs.T @ (inputs @ weights - targets) / len(inputs)
                weights -= RATE * world.all_reduce(gradient) / world.size
                steps += 1
    right = np.allclose(weights, TRUTH) and steps == EPOCHS * max(BATCHES)
    if world.rank == 0:
        print(f"{steps} steps on {world.size} ranks found the weights {weights.round(3)}")
    return bool(world.all_reduce(right, "all"))


if __name__ == "__main__":
    with coterie.init() as world:
        right = main(world)
    sys.exit(0 if right else "the weights are wrong")
