"""Ctrl-C in a step that is made of several calls."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from coterie._group import Group


@contextlib.contextmanager
def as_one_collective(name: str, groups: Iterable[Group]) -> Iterator[None]:
    """An interruption breaks `groups`, since a second try would repeat what the first had done."""
    try:
        yield
    except BaseException as error:
        for group in groups:
            group._break_if_interrupted(name, error)
        raise
