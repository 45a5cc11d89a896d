"""Tests the link between every two ranks, in both directions."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from coterie._errors import CoterieError
from coterie._group import Group

_ROUND_TRIPS = 50
_PASSES = 3
_WORDS = (4 << 20) // 8
# Larger jobs test many pairs at once, so that the time grows with the size and not its square.
_MOST_RANKS_IN_TURN = 8
_MOST_ROWS = 28


class EndResult(NamedTuple):
    """What one end of a link found."""

    transport: str
    latency: float  # Half a round trip, in seconds.
    bandwidth: float  # Away from this end, in bytes per second.
    wrong: int  # Words that reached this end changed.
    obstacle: str  # Why it has no RDMA, though both ends do.


class LinkResult(NamedTuple):
    low: int
    high: int
    transport: str
    latency: float
    up: float  # From `low` to `high`.
    down: float
    wrong: int
    obstacle: str


def schedule(size: int) -> list[list[tuple[int, int]]]:
    """Rounds of pairs. Each pair comes once, and no rank twice in a round."""
    pairs = list(itertools.combinations(range(size), 2))
    if size <= _MOST_RANKS_IN_TURN:
        return [[pair] for pair in pairs]
    rounds: list[list[tuple[int, int]]] = [[] for _ in range(size)]
    for pair in pairs:
        rounds[sum(pair) % size].append(pair)
    return rounds


def measure(world: Group) -> list[LinkResult]:
    """Every link on rank 0, and none elsewhere."""
    halves = {}
    for pairs in schedule(world.size):
        world.barrier()
        for peer in (sum(pair) - world.rank for pair in pairs if world.rank in pair):
            try:
                halves[peer] = _test(world, peer)
            except CoterieError as error:
                error.add_note(f"Rank {world.rank} was testing its link to rank {peer}.")
                raise
    if (found := world.gather_object(halves)) is None:
        return []
    links = []
    for low, high in itertools.combinations(range(world.size), 2):
        near, far = found[low][high], found[high][low]
        figures = min(near.latency, far.latency), near.bandwidth, far.bandwidth
        links.append(
            LinkResult(low, high, near.transport, *figures, near.wrong + far.wrong, near.obstacle)
        )
    return links


def table(links: Sequence[LinkResult]) -> str:
    lines = ["ranks        transport  latency (us)  GB/s there  GB/s back  data"]
    shown = sorted(links, key=lambda link: (-link.wrong, min(link.up, link.down)))[:_MOST_ROWS]
    for link in sorted(shown):
        data = f"{link.wrong} words WRONG" if link.wrong else "ok"
        figures = _figures(link.transport, link.latency, link.up, link.down)
        lines.append(f"{f'{link.low} - {link.high}':<13}{figures}  {data}")
    if len(shown) < len(links):
        lines.append(f"Those are the worst {len(shown)}. Over all, with many tested at once:")
        for transport in sorted({link.transport for link in links}):
            some = [(k.latency, k.up, k.down) for k in links if k.transport == transport]
            medians: Iterable[float] = map(statistics.median, zip(*some, strict=True))
            lines.append(f"{'median':<13}{_figures(transport, *medians)}")
    if hindered := [link for link in links if link.obstacle]:
        first, count = hindered[0], len(hindered)
        where = f"{first.low} - {first.high}" + (f" and {count - 1} more" if count > 1 else "")
        lines.append(f"RDMA failed for {where}: {first.obstacle}")
    bad = sum(link.wrong > 0 for link in links)
    verdict = f"{bad} delivered WRONG data" if bad else "all data arrived intact"
    return "\n".join([*lines, f"{len(links)} link{'s' * (len(links) > 1)} tested: {verdict}"])


def _figures(transport: str, latency: float, up: float, down: float) -> str:
    return f"{transport:<9}{latency * 1e6:14.1f}{up / 1e9:12.3f}{down / 1e9:11.3f}"


def _test(world: Group, peer: int) -> EndResult:
    wrong = _follow(world, peer) if peer < world.rank else 0
    latency, bandwidth, wrong_echoes = _lead(world, peer)
    wrong += _follow(world, peer) if peer > world.rank else 0
    # Only now, since a connection finds out whether it gets RDMA as it opens.
    directory = world._directory
    obstacle = directory.reach.of(peer)[2] if directory.reach else ""
    return EndResult(
        directory.transport_to(peer), latency, bandwidth, wrong + wrong_echoes, obstacle
    )


def _lead(world: Group, peer: int) -> tuple[float, float, int]:
    word, echo = np.zeros((2, 1), np.uint64)
    trips, passes, wrong = [], [], 0
    for trip in range(_ROUND_TRIPS):
        word[0] = trip + 1
        start = time.perf_counter()
        world.send(word, peer)
        world.recv(peer, out=echo)
        trips.append(time.perf_counter() - start)
        wrong += int(echo[0] != word[0])
    for turn in range(_PASSES):
        data = _pattern(world.rank, peer, turn)
        world.recv(peer, out=echo)  # It has finished checking the last pass.
        start = time.perf_counter()
        world.send(data, peer)
        world.recv(peer, out=echo)
        passes.append(time.perf_counter() - start)
    world.recv(peer, out=echo)
    return statistics.median(trips) / 2, _WORDS * 8 / min(passes), wrong


def _follow(world: Group, peer: int) -> int:
    word, data = np.zeros(1, np.uint64), np.zeros(_WORDS, np.uint64)
    for _ in range(_ROUND_TRIPS):
        world.send(world.recv(peer, out=word), peer)
    wrong = 0
    for turn in range(_PASSES):
        world.send(word, peer)
        world.recv(peer, out=data)
        world.send(word, peer)
        wrong += int(np.count_nonzero(data != _pattern(peer, world.rank, turn)))
    world.send(word, peer)
    return wrong


def _pattern(source: int, target: int, turn: int) -> npt.NDArray[np.uint64]:
    """Words that differ by position, link and pass, so that stale or stray data shows."""
    first = (source << 44) + (target << 24) + turn * _WORDS
    words = np.arange(first, first + _WORDS, dtype=np.uint64)
    words *= np.uint64(0x9E3779B97F4A7C15)
    return words
