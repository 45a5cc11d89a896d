"""What every rank runs."""

from __future__ import annotations

import collections
import math
import statistics
import sys
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from coterie._tools.bench.cases import Case
from coterie._tools.bench.options import BenchOptions, format_size
from coterie._tools.bench.values import Values, find_dtype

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


@dataclass(frozen=True)
class DeviceRow(Row):
    route: str | None
    nccl_us: float | None
    """The time with torch's backend, if that can make the call and gets it right."""
    gloo_us: float | None


def measure(world: Group, options: BenchOptions) -> list[Row]:
    """Return the same rows on every rank. Rank 0 reports progress."""
    if options.device == "cpu":
        return _measure(world, options, Case, None)
    from coterie._tools.bench import device

    with device.peers(world, options) as peers:
        return _measure(world, options, device.DeviceCase, peers)


def _measure(
    world: Group, options: BenchOptions, case: type[Case], peers: dict[str, Any] | None
) -> list[Row]:
    collective = options.collective
    op = options.op if collective.reduces else "sum"
    values = Values(find_dtype(options.dtype), op, world.size)
    counts = options.counts(world.size, values.dtype.itemsize)
    rows = []
    for number, count in enumerate(counts, 1):
        size = count * collective.blocks(world.size) * values.dtype.itemsize
        if world.rank == 0:
            print(f"{number}/{len(counts)} {collective} {format_size(size)}", file=sys.stderr)
        before = _calls_by_route(world)
        seconds, wrong = _time(world, case(world, options, values, count), options.seconds)
        algbw = size / seconds / 1e9
        busbw = algbw * collective.bus_factor(world.size)
        rows.append(Row(size, count, seconds * 1e6, algbw, busbw, wrong))
        if peers is not None:
            route = "+".join(sorted(_calls_by_route(world) - before)) or None
            times = (
                _time_peer(world, options, values, count, peers.get(n)) for n in ("nccl", "gloo")
            )
            rows[-1] = DeviceRow(
                **vars(rows[-1]), route=route, nccl_us=next(times), gloo_us=next(times)
            )
    return rows


def _calls_by_route(world: Group) -> collections.Counter[str]:
    return collections.Counter(world.stats().get("gpu", {}).get("calls"))


def _time_peer(
    world: Group, options: BenchOptions, values: Values, count: int, peer: Any
) -> float | None:
    from coterie._tools.bench.device import PeerCase

    if peer is None:
        return None
    case = PeerCase(world, options, values, count, peer)
    if not world.all_reduce(case.works(), "all"):
        return None
    seconds, wrong = _time(world, case, options.seconds)
    return None if wrong else seconds * 1e6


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
