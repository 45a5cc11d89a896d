"""What an agreement needs of the control plane. Members are numbered as in the group.

To summon a rank is to fail its waiting calls, so that it comes to the agreement.
"""

from collections.abc import Sequence

from coterie._native import Group

def enter(group: Group, number: int, /) -> None:
    """This rank has come to that agreement, so a summons to it fails no more calls."""

def post(group: Group, members: Sequence[int], number: int, message: bytes, /) -> None:
    """Send a message of that agreement to each in turn, without waiting."""

def has_left_for(group: Group, members: Sequence[int], /) -> bool:
    """Whether all that was sent to them would outlive this process."""

def conclude(group: Group, members: Sequence[int], number: int, decision: bytes, /) -> None:
    """As `post`. The service thread then gives the same to any rank that writes about it."""

def summon(group: Group, why: str, /) -> None:
    """Fail the waiting calls, in the group and its descendants, of all that have yet to come."""

def evict(group: Group, members: Sequence[int], /) -> None:
    """End all their calls, and break the group's later collectives."""

def is_evicted(group: Group, /) -> bool: ...
def collect(
    group: Group, /
) -> tuple[int, list[tuple[int, int, bytes]], list[tuple[int, int, str]], bool]:
    """(event count, new messages, blames for all who are gone, whether a call has failed).

    A message comes with its sender and its agreement's number. It raises if the group has ended.
    """

def heed_ancestors(group: Group, during: str, /) -> None:
    """Raise if a group that this one comes from has summoned this rank."""

def await_news(group: Group, seen: int, timeout: float, /) -> None:
    """Sleep while the event count is `seen`, for a tick at most."""

def sound_out(group: Group, member: int, /) -> tuple[int, bool, bool]:
    """Ask its service thread for a sign of life.

    Returns a number that grows with each answer, whether it had then made a collective call that
    this rank has not, and whether it had come to this rank's agreement.
    """
