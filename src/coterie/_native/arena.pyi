"""Shared arrays, for processes that are not ranks of one world."""

from typing import Any

def descriptor() -> int:
    """This process's arena, which holds all of its `shared_bytes`. Don't close it."""

def locate(array: Any) -> int | None:
    """The offset of a contiguous array in this process's arena, if it is there."""

class View:
    """Another process's arena. It outlasts that process."""

    def __init__(self, fd: int) -> None:
        """Takes over `fd`."""

    def at(self, offset: int, size: int) -> Any:
        """A read-only array of bytes, which the owner must not free or change while it is read."""
