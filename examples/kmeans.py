"""Data-parallel k-means, checked against the same computation in one process.

coterie run -n 4 examples/kmeans.py
"""

import sys
import time

import numpy as np
from numpy.typing import NDArray

import coterie

POINTS, DIMENSIONS, CLUSTERS, MOST_STEPS = 40_000, 16, 8, 200

Floats = NDArray[np.float64]


def make_points() -> Floats:
    random = np.random.default_rng(0)
    centres = random.normal(scale=1.0, size=(CLUSTERS, DIMENSIONS))
    labels = random.integers(CLUSTERS, size=POINTS)
    return centres[labels] + random.normal(size=(POINTS, DIMENSIONS))


def k_means(group: coterie.Group, points: Floats, centres: Floats) -> tuple[Floats, int]:
    """The centres of all ranks' points, and the steps that it took to find them."""
    labels = np.full(len(points), -1)
    for step in range(1, MOST_STEPS + 1):
        nearest = ((centres**2).sum(axis=1) - 2 * points @ centres.T).argmin(axis=1)
        if not group.all_reduce(bool((nearest != labels).any()), "any"):
            return centres, step
        labels = nearest
        members = np.eye(CLUSTERS)[labels]
        sums, counts = group.all_reduce_many([members.T @ points, members.sum(axis=0)])
        centres = np.where(counts[:, None] > 0, sums / np.maximum(counts, 1)[:, None], centres)
    return centres, MOST_STEPS


def serial_k_means(points: Floats, centres: Floats) -> Floats:
    for _ in range(MOST_STEPS):
        distances = np.stack([((points - centre) ** 2).sum(axis=1) for centre in centres])
        labels = distances.argmin(axis=0)
        moved = np.stack([points[labels == k].mean(axis=0) for k in range(CLUSTERS)])
        if np.array_equal(moved, centres):
            break
        centres = moved
    return centres


def main() -> None:
    world = coterie.init()
    everything = make_points() if world.rank == 0 else None
    points = world.scatter(everything)
    start = world.broadcast(points[:CLUSTERS])
    print(f"holding {len(points):,} of {POINTS:,} points")

    began = time.perf_counter()
    centres, steps = k_means(world, points, start)
    elapsed = time.perf_counter() - began
    copies = world.gather(centres[None])

    if everything is not None:
        error = np.abs(centres - serial_k_means(everything, start)).max()
        alike = (copies == centres).all()
        print(f"{world.size} ranks found {CLUSTERS} clusters in {steps} steps, {elapsed:.2f} s")
        print(f"the same bits on every rank: {'yes' if alike else 'NO'}")
        print(f"largest difference from the serial answer: {error:.1e}")
        if error > 1e-9 or not alike:
            sys.exit("the parallel answer is wrong")


if __name__ == "__main__":
    main()
