"""What every rank runs."""

from __future__ import annotations

import math
import statistics
import sys
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from coterie._bench.cases import Case
from coterie._bench.request import Request, format_size
from coterie._bench.values import Values, find_dtype

if TYPE_CHECKING:
    from coterie import Group

ROUNDS = 5


@dataclass(frozen=True)
class Row:
    size: int
    """Bytes in the larger buffer."""
    count: int
    """Elements in one rank's block."""
    time_us: float
    algbw_gb_s: float
    busbw_gb_s: float
    wrong: int
    """Wrong elements over all ranks, in the worst round."""


def measure(world: Group, request: Request) -> list[Row]:
    """Return the same rows on every rank. Rank 0 reports progress."""
    collective = request.collective
    op = request.op if collective.reduces else "sum"
    values = Values(find_dtype(request.dtype), op, world.size)
    counts = request.counts(world.size, values.dtype.itemsize)
    rows = []
    for number, count in enumerate(counts, 1):
        size = count * collective.blocks(world.size) * values.dtype.itemsize
        if world.rank == 0:
            print(f"{number}/{len(counts)} {collective} {format_size(size)}", file=sys.stderr)
        seconds, wrong = _time(world, Case(world, request, values, count), request.seconds)
        algbw = size / seconds / 1e9
        busbw = algbw * collective.bus_factor(world.size)
        rows.append(Row(size, count, seconds * 1e6, algbw, busbw, wrong))
    return rows


def _time(world: Group, case: Case, seconds: float) -> tuple[float, int]:
    """Return the median time of a call, and the most wrong elements that any round left."""
    # Two rounds are not timed: one touches new pages, and one sets the pace.
    calls, times, wrong = 1, [], 0
    for _ in range(2 + ROUNDS):
        each, errors = _round(world, case, calls)
        times.append(each)
        wrong = max(wrong, errors)
        calls = math.ceil(seconds / ROUNDS / min(times))
    return statistics.median(times[2:]), wrong


def _round(world: Group, case: Case, calls: int) -> tuple[float, int]:
    # Every rank is the root equally often. A fixed root would run ahead of the others.
    roots = list(range(world.size)) * math.ceil(calls / world.size)
    case.spoil()
    world.barrier()
    start = time.perf_counter()
    case.run(roots)
    slowest = world.all_reduce(time.perf_counter() - start, "max")
    return slowest / len(roots), world.all_reduce(case.count_wrong())
