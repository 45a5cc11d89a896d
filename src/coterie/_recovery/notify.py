"""Tells the launcher who is in the job."""

from __future__ import annotations

from collections.abc import Iterable

from coterie._bootstrap import launcher_socket
from coterie._runtime.protocol import GroupLike

membership: dict[tuple[str, int], tuple[int, bool]] = {}
"""For Ray, which has no launcher socket: (host, pid) to (generation, whether it is a member)."""


def set_in_world(in_world: bool) -> None:
    _tell(launcher_socket.InWorld(in_world))


def wanted() -> None:
    _tell(launcher_socket.NewcomersWanted())


def admitted(group: GroupLike, generation: int) -> None:
    _record(group, range(group.size), generation, True)


def left_out(group: GroupLike, ranks: Iterable[int], generation: int) -> None:
    _tell(launcher_socket.LeftOut(_record(group, ranks, generation + 1, False)))


def _record(group: GroupLike, ranks: Iterable[int], generation: int, is_in: bool) -> list[int]:
    members = [group._directory.members[group._ranks[rank]] for rank in ranks]
    membership.update({(each.host, each.pid): (generation, is_in) for each in members})
    return [each.pid for each in members]


def _tell(message: launcher_socket.Message) -> None:
    if (link := launcher_socket.current()) is not None:
        link.send(message)
