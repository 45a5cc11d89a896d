"""What a group is made from: its members, its name and its plans."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import msgspec

from coterie import _native
from coterie._arrays import checks
from coterie._bootstrap.directory import Directory
from coterie._bootstrap.rank_info import RankInfo
from coterie._plans.planner import Planner
from coterie._runtime import journal
from coterie._system.wire import frame, valid_text

_MOST_IN_A_NAME = 8


@dataclasses.dataclass(frozen=True)
class GroupHistory:
    """What a group hands down to those that are made from it."""

    generation: int = 0
    joined: bool = False
    has_live_evicted: bool = False  # Ranks of this world were left out that may still be alive.
    numbers: Sequence[int] | None = None  # In the first world, by rank in this one, if they differ.
    # The job's first rendezvous and secret, with which it admits newcomers. Subgroups have none.
    rank_info: RankInfo | None = None
    token: str | bytes | None = dataclasses.field(default=None, repr=False)


class Layout(_native.Layout):
    """All that is slow to work out for a new group. Groups that are made alike share one.

    They differ in a serial number, and each one's id is `seed ^ serial` on all its members.
    `ranks` are the members' numbers in the world.
    """

    def __init__(
        self,
        directory: Directory,
        ranks: Sequence[int],
        seed: int,
        name: str,
        timeout: float,
        history: GroupHistory,
    ) -> None:
        self.directory, self.ranks, self.seed = directory, tuple(ranks), seed
        self.name, self.timeout, self.history = name, timeout, history
        self.planner = Planner.of(
            directory.topology(ranks), self.ranks.index(directory.rank), directory.signing_key
        )
        self.place = f"{self.planner.rank}/{self.planner.size}"
        world = journal.world_key(directory)
        uncounted = int(seed == journal.WORLD_IDENTITY)  # The barrier that ends `init`.
        info = journal.GroupInfo(valid_text(name), world, self.ranks, self.planner.rank, uncounted)
        description = frame(msgspec.msgpack.encode(info))
        super().__init__(self.ranks, self.planner, timeout, world, uncounted, description)


def child_name(parent: str, members: Sequence[int]) -> str:
    shown = members if len(members) <= _MOST_IN_A_NAME else [*members[:3], "...", members[-1]]
    return f"{parent}[{', '.join(map(str, shown))}]"


def mesh_lines(axes: dict[str, int], rank: int, size: int) -> dict[str, tuple[int, ...]]:
    """The ranks that differ from `rank` along each axis only. The last axis varies fastest."""
    lengths = {axis: checks.integer(length, axis) for axis, length in axes.items()}
    free = [axis for axis, length in lengths.items() if length == -1]
    if len(free) == 1 and (rest := -math.prod(lengths.values())) > 0:
        lengths[free[0]] = size // rest
    if not lengths or min(lengths.values()) < 1 or math.prod(lengths.values()) != size:
        raise ValueError(f"a mesh of {axes} doesn't have the group's {size} ranks")
    lines, stride = {}, size
    for axis, length in lengths.items():
        stride //= length
        first = rank - rank // stride % length * stride
        lines[axis] = tuple(range(first, first + length * stride, stride))
    return lines
