"""Values by name, and windows. Ranks are numbered as in the group; `text` is the call in words."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from coterie._native import Group, Vigil

_Array = np.ndarray[Any, Any]
_Keys = dict[str, bytes]

class Call:
    """A call under way, which is broken off if this goes away first."""

    def done(self) -> bool: ...
    def cancelled(self) -> bool: ...
    def cancel(self) -> bool: ...
    def wait(self, group: Group, timeout: float, /) -> bool: ...
    def warn(self, group: Group, vigil: Vigil, waited: float, /) -> bool: ...
    def complete(self, group: Group, /) -> None:
        """Wait for its end, and raise its error."""

class Publication:
    """It is withdrawn if this goes away first."""

    def is_live(self) -> bool: ...
    def withdraw(self) -> None: ...
    def wait(self, group: Group, text: str, timeout: float | None, /) -> None: ...

def publish(
    group: Group, name: str, parts: Sequence[_Array], readers: Sequence[int] | None, copy: bool, /
) -> Publication:
    """Raises KeyError if the name is live."""

def fetch(
    group: Group,
    wanted: Sequence[tuple[int, str, str]],
    text: str,
    timeout: float | None,
    in_background: bool,
    /,
) -> Call:
    """`wanted` has each value's owner, its name, and words for the two."""

def take_values(fetch: Call, /) -> list[list[_Array]]: ...

class Draft:
    """The descriptors of a batch. Verbs and ops are numbered as in the core."""

    def add(self, verb: int, array: _Array, offset: int, op: int, /) -> None: ...
    def add_blocks(
        self, verb: int, array: _Array, local: _Array, remote: _Array, lengths: _Array, /
    ) -> None: ...
    def fence(self) -> None: ...
    def notify(self, tag: int, /) -> None: ...

class Window:
    """It is closed if this goes away first. A blocking call gives None, and any other a Call."""

    def open(self, group: Group, /) -> list[_Keys]:
        """Start to serve it. Gives each rank's keys to it, by carrier."""
    def connect(self, group: Group, lengths: Sequence[int], keys: Sequence[_Keys], /) -> list[str]:
        """Gives the name of what carries reads and writes to each rank."""
    def submit(
        self, group: Group, batch: Draft, rank: int, text: str, timeout: Any, async_op: bool, /
    ) -> Call | None: ...
    def wait_notify(
        self, group: Group, src: int, tag: int, text: str, timeout: Any, async_op: bool, /
    ) -> Call | None: ...
    def close(self, patient: bool, /) -> None: ...
    def stats(self) -> tuple[int, int, int]: ...
    def tune(self, largest: int, reckless: bool, /) -> None: ...

def make_window(
    group: Group, id: int, array: _Array, type: int | None, depth: int, /
) -> Window: ...
