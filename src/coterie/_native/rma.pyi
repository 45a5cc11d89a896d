"""Values by name, and windows. Ranks are numbered as in the group; `text` is the call in words."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from coterie._native import Group, WaitWarning

_Array = np.ndarray[Any, Any]
_Keys = dict[str, bytes]

class Operation:
    """A call under way, which is interrupted when this is freed."""

    def __init__(self, group: Group, /) -> None:
        """An empty one for `fetch` or `wait_notify` to start, so that Ctrl-C can't lose it."""
    def done(self) -> bool: ...
    def cancelled(self) -> bool: ...
    def succeeded(self) -> bool: ...
    def cancel(self) -> bool:
        """End a fetch or a wait that is under way."""
    def interrupt(self) -> None:
        """Fail a transfer that is under way, and the later ones to its target."""
    def undo(self) -> bool:
        """Undo a finished wait for a notification, or a blocking fetch before `confirm`."""
    def release_arrays(self) -> None:
        """Drop the references to its arrays, if it is done."""
    def wait(self, group: Group, timeout: float, /) -> bool: ...
    def warn(self, group: Group, warning: WaitWarning, waited: float, /) -> bool: ...
    def complete(self, group: Group, /) -> None:
        """Wait for its end, and raise its error."""

class Publication:
    """A published value, which is withdrawn when this is freed."""

    def offer(self, group: Group, /) -> bool:
        """Start to serve it. Returns False if its name is live."""
    def is_live(self) -> bool: ...
    def withdraw(self) -> None: ...
    def wait(self, group: Group, text: str, timeout: float | None, /) -> None: ...

def make_publication(
    group: Group,
    name: str,
    parts: Sequence[_Array | bytes],
    readers: Sequence[int] | None,
    copy: bool,
    /,
) -> Publication: ...
def fetch(
    call: Operation,
    group: Group,
    wanted: Sequence[tuple[int, str, str]],
    text: str,
    timeout: float | None,
    in_background: bool,
    /,
) -> None:
    """`wanted` has each value's owner, its name, and words for the two."""

def values_of(fetch: Operation, /) -> list[list[_Array]]:
    """The parts of each value of a finished fetch. Every call gives the same arrays."""

def describe_plain(value: object, /) -> bytes | None:
    """The descriptor of a contiguous NumPy array, or None for a value that needs Python."""

def unpack_plain(descriptor: bytes, data: _Array, /) -> Any | None:
    """The value that lies in `data`, or None if it needs Python."""

def confirm(fetch: Operation, /) -> None:
    """Send a blocking fetch's receipts, unless a signal's handler raises first."""

class BatchBuilder:
    """The descriptors of a batch. Verbs and ops are numbered as in the core."""

    submissions: int

    def add(self, verb: int, array: _Array, offset: int, op: int, /) -> None: ...
    def add_blocks(
        self, verb: int, array: _Array, local: _Array, remote: _Array, lengths: _Array, /
    ) -> None: ...
    def fence(self) -> None: ...
    def notify(self, tag: int, /) -> None: ...

class Window:
    """This rank's part of a window, which is closed when this is freed."""

    def open(self, group: Group, /) -> list[_Keys]:
        """Start to serve it. Gives each rank's keys to it, by transport."""
    def connect(
        self,
        group: Group,
        lengths: Sequence[int],
        writable: Sequence[bool],
        keys: Sequence[_Keys],
        /,
    ) -> list[str]:
        """Gives the name of what carries reads and writes to each rank."""
    def refusals(self, group: Group, /) -> list[bool]:
        """For each rank, whether it must disconnect from this one, whose own end has failed."""
    def disconnect(self, group: Group, rank: int, /) -> None:
        """Leave all requests to that rank to its service thread."""
    def submit(
        self,
        group: Group,
        batch: BatchBuilder,
        rank: int,
        kind: str | None,
        text: str,
        timeout: Any,
        async_op: bool,
        /,
    ) -> Operation | None:
        """`kind` is what `Group.stats` counts it as. A blocking call gives None."""
    def wait_notify(
        self,
        call: Operation,
        group: Group,
        src: int,
        tag: int,
        text: str,
        timeout: Any,
        async_op: bool,
        /,
    ) -> None: ...
    def give_up(self, rank: int, text: str, /) -> None:
        """Fail this rank's pending and later transfers to `rank`, as `text` was interrupted."""
    def drop(self) -> bool:
        """Tell the others that this rank makes no more calls. Returns False in a forked child."""
    def has_users(self) -> bool:
        """Whether another rank may still make a call on this rank's array."""
    def close(self, graceful: bool, /) -> bool:
        """Returns False if a frozen rank can't be kept from writing to the array."""
    def stats(self) -> tuple[int, int, int]: ...
    def tune(self, largest: int, reckless: bool, /) -> None: ...

def make_window(group: Group, id: int, array: _Array, dtype: str, depth: int, /) -> Window: ...
def for_windows(method: Any, /) -> Any:
    """Turn what `coterie._native.method` gave into a method of `coterie.Window`."""
