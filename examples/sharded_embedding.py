"""A click model whose embedding table is sharded, checked against training in one process.

coterie run -n 4 examples/sharded_embedding.py
"""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import coterie

ITEMS, WIDTH, BATCH, BASKET, STEPS = 50_000, 16, 512, 6, 100
TABLE_RATE, HEAD_RATE = 20.0, 0.5

Array = NDArray[Any]


def initial_model() -> tuple[Array, Array]:
    random = np.random.default_rng(0)
    return random.normal(scale=0.1, size=(ITEMS, WIDTH)), random.normal(scale=0.3, size=WIDTH)


def batches() -> Iterator[tuple[Array, Array]]:
    """Baskets of items, a few of which are very popular, and whether each was clicked."""
    random = np.random.default_rng(1)
    appeal = random.normal(size=ITEMS)
    for _ in range(STEPS):
        baskets = random.zipf(1.3, (BATCH, BASKET)) % ITEMS
        yield baskets, appeal[baskets].sum(axis=1) > 0


def gradients(vectors: Array, head: Array, clicks: Array) -> tuple[float, Array, Array]:
    """These baskets' share of the batch's loss, and its gradients for `vectors` and `head`."""
    hidden = np.tanh(vectors.mean(axis=1))
    scores = hidden @ head
    loss = (np.logaddexp(0, scores) - clicks * scores).sum() / BATCH
    slopes = (1 / (1 + np.exp(-scores)) - clicks) / BATCH
    of_vectors = np.outer(slopes, head) * (1 - hidden**2) / BASKET
    return loss, of_vectors.repeat(BASKET, axis=0), slopes @ hidden


def train(world: coterie.Group, shard: Array, head: Array) -> list[float]:
    """Rank r has rows r, r + size, ... of the table, so the popular ones are spread out."""
    losses = []
    for baskets, clicks in batches():
        own = slice(world.rank, None, world.size)
        vectors = world.gather_rows(shard, baskets[own], layout="cyclic")
        loss, of_vectors, of_head = gradients(vectors, head, clicks[own])

        of_table = coterie.SparseRows(baskets[own].ravel(), of_vectors, ITEMS)
        scattering = world.reduce_scatter(of_table, layout="cyclic", async_op=True)
        loss, of_head = world.all_reduce_many([loss, of_head])
        head -= HEAD_RATE * of_head
        owned = scattering.wait()
        shard[owned.rows // world.size] -= TABLE_RATE * owned.values
        losses.append(loss)
    return losses


def train_serially(table: Array, head: Array) -> None:
    for baskets, clicks in batches():
        _, of_vectors, of_head = gradients(table[baskets], head, clicks)
        np.subtract.at(table, baskets.ravel(), TABLE_RATE * of_vectors)
        head -= HEAD_RATE * of_head


def main() -> None:
    world = coterie.init()
    table, head = initial_model()
    shard, own_head = table[world.rank :: world.size].copy(), head.copy()
    losses = train(world, shard, own_head)
    trained = world.gather_rows(shard, range(ITEMS) if world.rank == 0 else [], layout="cyclic")

    if world.rank == 0:
        train_serially(table, head)
        error = max(np.abs(trained - table).max(), np.abs(own_head - head).max())
        print(f"{world.size} ranks took the loss from {losses[0]:.3f} to {losses[-1]:.3f}")
        print(f"largest difference from the serial model: {error:.1e}")
        if error > 1e-9:
            sys.exit("the parallel model is wrong")


if __name__ == "__main__":
    main()
