"""Collectives that Python makes in several rounds."""

from typing import Any

from coterie._native import Group, Pending, Recipe

class Turn:
    """Takes the group's next number. No later collective starts until this one is over.

    `lead` gives all rounds their words and signature, and `size` is the input's, in bytes.
    """

    def __init__(
        self, group: Group, lead: Recipe, size: int, nanos: int, blocks: bool, /
    ) -> None: ...
    def submit(self, request: Any, /) -> Pending:
        """Start a round, once the last is done. If the call `blocks`, its caller must wait."""
    def end(self) -> None: ...
    def give_up(self, why: str, /) -> None:
        """Fail the call on all ranks, unless it has failed or ended already."""
