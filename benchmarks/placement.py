"""Place shuffled meshes, and compare the bytes between hosts with those of a layout in blocks."""

import math
import time

import numpy as np

import coterie

# The mesh, each host's block, whether it wraps round, and how many shuffles to try.
CASES = [
    ((4, 4), (2, 2), False, 200),
    ((32, 32), (4, 4), False, 3),
    ((32, 32), (2, 4), False, 3),
    ((32, 32), (4, 4), True, 3),
    ((16, 8, 8), (2, 2, 2), False, 3),
]


def main():
    random = np.random.default_rng(0)
    print("mesh, block, wraps: most bytes as shuffled and as placed, over blocks'; CPU time")
    for shape, block, wraps, shuffles in CASES:
        points = np.indices(shape).reshape(len(shape), -1)
        gaps = abs(points[:, :, None] - points[:, None, :])
        if wraps:
            gaps = np.minimum(gaps, np.reshape(shape, (-1, 1, 1)) - gaps)
        mesh = gaps.sum(axis=0) == 1
        _, blocks = np.unique(points.T // block, axis=0, return_inverse=True)
        slots = np.arange(len(mesh)) // math.prod(block)
        before = after = seconds = 0
        for _ in range(shuffles):
            shuffle = random.permutation(len(mesh))
            traffic = mesh[np.ix_(shuffle, shuffle)]
            start = time.process_time()
            order = coterie.place(traffic, math.prod(block))
            seconds += (time.process_time() - start) / shuffles
            before, after = max(before, cut(traffic, slots)), max(after, cut(traffic, slots[order]))
        best = cut(mesh, blocks.ravel())
        print(f"{shape}, {block}, {wraps}: {before / best:.2f} {after / best:.2f}; {seconds:.3f} s")


def cut(traffic, hosts):
    return traffic[hosts[:, None] != hosts].sum()


if __name__ == "__main__":
    main()
