"""Failures of a collective whose work goes on outside the core, on a GPU.

`call` is the collective's number, and `during` its words. A failure reaches all ranks.
"""

from collections.abc import Sequence

from coterie._native import Group

def next_call(group: Group, /) -> int: ...
def check_open(group: Group, /) -> None:
    """Raise if the group was closed or aborted."""

def check(group: Group, call: int, during: str, /) -> None:
    """Raise if the group has failed, as it does now if a member has died."""

def call_roll(group: Group, since: int, /) -> list[int]:
    """Ask the members that have neither left nor answered since this `time.monotonic_ns()`.

    Returns them. Once there is none, `check` knows of every failure that any had found by then.
    """

def time_out(group: Group, call: int, during: str, slow: Sequence[int], nanos: int, /) -> None:
    """Fail the group for the sake of the `slow` members, and raise."""

def give_up(group: Group, call: int, during: str, why: str, /) -> None:
    """Fail the group, and raise."""
