"""Collectives that Python makes in several rounds."""

from typing import Any

from coterie._native import Group, Prepared, Work

class Turn:
    """Takes the group's next number. No later collective starts until this one is over.

    All rounds have the `words` and their signature. `size` is the input's, in bytes.
    """

    def __init__(
        self,
        group: Group,
        words: tuple[str, str, str | None],
        size: int,
        nanos: int,
        blocks: bool,
        /,
    ) -> None: ...
    def run(self, round: Prepared, /) -> Any: ...
    def start(self, round: Prepared, /) -> Work:
        """In the background, once the last is done."""
    def end(self) -> None: ...
    def give_up(self, why: str, /) -> None:
        """Fail the call on all ranks, unless it has failed or ended already."""
