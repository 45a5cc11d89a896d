"""What a rank lets its launcher know about who is in the job."""

from __future__ import annotations

from collections.abc import Iterable

from coterie._bootstrap import tether
from coterie._runtime.protocol import GroupLike

roll: dict[tuple[str, int], tuple[int, bool]] = {}
"""For a launcher with no tether: by host and pid, a generation and whether it has that rank."""


def seated(is_seated: bool) -> None:
    _tell(tether.Seated(is_seated))


def wanted() -> None:
    _tell(tether.Wanted())


def admitted(group: GroupLike, generation: int) -> None:
    _note(group, range(group.size), generation, True)


def left_out(group: GroupLike, ranks: Iterable[int], generation: int) -> None:
    _tell(tether.LeftOut(_note(group, ranks, generation + 1, False)))


def _note(group: GroupLike, ranks: Iterable[int], generation: int, is_in: bool) -> list[int]:
    members = [group._directory.members[group._ranks[rank]] for rank in ranks]
    roll.update({(each.host, each.pid): (generation, is_in) for each in members})
    return [each.pid for each in members]


def _tell(message: tether.Message) -> None:
    if (link := tether.current()) is not None:
        link.send(message)
