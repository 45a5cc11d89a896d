"""What to measure. The command line imports this, so it imports nothing heavy."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import StrEnum, auto

_UNITS = ("", "K", "M", "G")


class Collective(StrEnum):
    all_reduce = auto()
    all_reduce_many = auto()
    reduce = auto()
    reduce_scatter = auto()
    scan = auto()
    all_gather = auto()
    gather = auto()
    scatter = auto()
    broadcast = auto()
    all_to_all = auto()
    shift = auto()
    exchange = auto()
    send_recv = auto()
    barrier = auto()

    @property
    def reduces(self) -> bool:
        return "reduce" in self or self is Collective.scan

    def blocks(self, ranks: int) -> int:
        """Return how many equal blocks make up the larger buffer."""
        by_rank = ("reduce_scatter", "all_gather", "gather", "scatter", "all_to_all")
        return ranks if self in by_rank else 1

    def bus_factor(self, ranks: int) -> float:
        """Return nccl-tests' ratio of bus bandwidth to algorithm bandwidth."""
        if self in ("all_reduce", "all_reduce_many"):
            return 2 * (ranks - 1) / ranks
        return (ranks - 1) / ranks if self.blocks(2) == 2 else 1.0


@dataclass(frozen=True)
class BenchOptions:
    collective: Collective
    sizes: tuple[int, ...]
    dtype: str = "float32"
    op: str = "sum"
    shared: bool = False
    seconds: float = 0.1
    """How long to time each size."""
    device: str = "cpu"
    """Any other is a device of torch's."""

    def counts(self, ranks: int, itemsize: int) -> list[int]:
        """Return the elements in a block at each size: rounded down, but never to none."""
        if self.collective is Collective.barrier:
            return [0]
        unit = itemsize * self.collective.blocks(ranks)
        return sorted({max(1, size // unit) for size in self.sizes})


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+) ?(?:([KMG])i?)?B?", text, re.IGNORECASE | re.ASCII)
    if not match or not int(match[1]):
        raise ValueError(f"{text!r} is not a size. Write it as 8, 64K, 16M or 1G.")
    return int(match[1]) << 10 * _UNITS.index((match[2] or "").upper())


def format_size(nbytes: int) -> str:
    power = max(p for p in range(len(_UNITS)) if p == 0 or (nbytes and nbytes % 1024**p == 0))
    return f"{nbytes >> 10 * power} {_UNITS[power]}{'iB' if power else 'B'}"


def size_range(first: int, last: int, factor: int) -> tuple[int, ...]:
    if first > last:
        raise ValueError(f"{format_size(first)} is above the largest size, {format_size(last)}")
    sizes = [first]
    while sizes[-1] * factor <= last:
        sizes.append(sizes[-1] * factor)
    return tuple(sizes)
