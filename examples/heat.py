"""Heat spreading in a plate that is cut into tiles, checked against the same steps in one process.

coterie run -n 4 examples/heat.py
"""

import math
import sys

import numpy as np
from numpy.typing import NDArray

import coterie

HEIGHT, WIDTH, TOLERANCE = 61, 47, 5e-4

Floats = NDArray[np.float64]


def make_plate() -> Floats:
    return np.random.default_rng(0).random((HEIGHT, WIDTH))


def relax(padded: Floats) -> float:
    """Take one Jacobi step inside the border, and return the largest change."""
    new = (padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]) / 4
    change = np.abs(new - padded[1:-1, 1:-1]).max()
    padded[1:-1, 1:-1] = new
    return float(change)


def exchange_halos(line: coterie.Group, padded: Floats) -> None:
    """Fill the first and last rows from the neighbours. At a wall the row is left as it is."""
    line.shift(padded[-2], +1, out=padded[0])
    line.shift(padded[1], -1, out=padded[-1])


def solve(world: coterie.Group, plate: Floats | None) -> tuple[Floats | None, int]:
    """Rank 0's plate once it has settled between cold walls, and the steps that it took."""
    rows = max(n for n in range(1, math.isqrt(world.size) + 1) if world.size % n == 0)
    mesh = world.mesh(y=rows, x=-1)
    column, row = mesh["y"], mesh["x"]

    band = column.scatter(plate) if row.rank == 0 else None
    tile = np.pad(row.scatter(None if band is None else band.T).T, 1)

    steps, change = 0, math.inf
    while change > TOLERANCE:
        exchange_halos(column, tile)
        exchange_halos(row, tile.T)
        change = world.all_reduce(relax(tile), "max")
        steps += 1

    band = row.gather(tile[1:-1, 1:-1], axis=1)
    return None if band is None else column.gather(band), steps


def solve_serially(plate: Floats) -> Floats:
    padded = np.pad(plate, 1)
    while relax(padded) > TOLERANCE:
        pass
    return padded[1:-1, 1:-1]


def main() -> None:
    world = coterie.init()
    plate, steps = solve(world, make_plate() if world.rank == 0 else None)
    if plate is not None:
        alike = np.array_equal(plate, solve_serially(make_plate()))
        print(f"{world.size} ranks settled a {HEIGHT} x {WIDTH} plate in {steps} steps")
        print(f"the same bits as the serial answer: {'yes' if alike else 'NO'}")
        if not alike:
            sys.exit("the parallel answer is wrong")


if __name__ == "__main__":
    main()
