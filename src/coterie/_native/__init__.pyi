"""The C++ core. Private: nothing here is promised to stay."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from coterie._native import verbs as verbs

PROTOCOL_VERSION: int
CALLS: tuple[str, ...]
"""The names of the kinds of call, in the order of their statistics."""

Undelivered = tuple[list[tuple[int, int, str]], float, bool, bool]
"""Blames for the ranks that lack messages, the seconds that they had, whether this rank has another
error to deal with, and whether delivery goes on in the background."""

class Planner:
    """`choices` has the all_reduce from each size up, and `write` gives a plan's steps and lap."""

    def __init__(
        self,
        rank: int,
        size: int,
        capacity: Any,
        slices: int,
        may_meet: bool,
        most_bundled: int,
        choices: Sequence[tuple[int, int]],
        write: Callable[[int, Sequence[int]], tuple[Iterable[Any], int]],
        signing_key: bytes,
        /,
    ) -> None: ...

class Prepared:
    """A call whose arguments have been read. It is made once."""

def prepare(
    planner: Planner,
    call: str,
    /,
    *,
    words: tuple[str, str, str | None] | None = None,
    finish: Callable[..., Any] | None = None,
    numbers: tuple[int, object] | None = None,
    descriptor: bytes | None = None,
    raw: bool = False,
    **arguments: Any,
) -> Prepared:
    """Read the `arguments` of the Group's method of that name. An array may be an Input.

    A collective's result is `finish(result)`. `numbers` has the flags of coterie._calls.numbers,
    and what all get from this rank in the exact part; `finish` then also gets a list of those, or
    None. `descriptor` stands for that of `x`, or in a receive of `out`. With `raw`, objects are
    arrays of bytes and so is what arrives, in a receive together with its descriptor.
    """

class Envelope(tuple[int, int]):
    source: int
    tag: int
    nbytes: int
    shape: tuple[int, ...] | None
    dtype: str | None

class Origin:
    """A new world, for making its first group."""

def open_world(
    rank: int,
    key: bytes,
    addresses: Sequence[tuple[str, int, bool, int]],
    listeners: Sequence[int],
    crowded: bool,
    fabric: verbs.Fabric,
    /,
) -> Origin:
    """Start the service thread, which owns `listeners`.

    An address is a host, a port or 0 for a Unix socket, and whether data goes there in the clear.
    """

class Layout:
    """The base of the one in coterie/_runtime/layout.py. `description` is for the journal."""

    def __init__(
        self,
        ranks: Sequence[int],
        planner: Planner,
        timeout: float,
        world_key: int,
        uncounted: int,
        description: bytes,
        /,
    ) -> None: ...

class Group(Protocol):
    """The base of coterie.Group. As a protocol, the lower layers can add what else they need."""

    def __init__(self, source: Origin | Group, layout: Layout, id: int, /) -> None:
        """`source` is a new world, or the group that this one comes from."""
    def _is_closed(self) -> bool: ...
    def _start_counting(self) -> None:
        """Leave the calls so far out of the statistics and of the numbers in messages."""
    def _refuse(self, call: str, /) -> None:
        """Use up the number of a collective that this rank can't make."""
    def _abort(self, reason: str, /) -> None: ...
    def _break_off(self, call: str, /) -> None:
        """Fail the next collective and all later ones, on all ranks: this one was interrupted."""
    def _count_unclaimed(self, change: int, /) -> None:
        """See `Work._withdraw`."""
    def _waiting(self, most: int, /) -> list[tuple[int, int]]:
        """The sender and tag of messages that nothing has received."""
    def _deliver(self, is_failing: bool, /) -> Undelivered:
        """Wait until the other hosts have all messages that were sent in this world."""
    def _leave(self, error: str, /) -> Undelivered:
        """Close the group. The last of its world also waits as `_deliver` does, for a while."""
    def _lost(self) -> list[int]: ...
    def _statistics(self) -> tuple[list[tuple[int, int, float]], list[tuple[int, int, float]]]:
        """(calls, bytes, waited) for each kind of call, and (sent, received, waited) by rank."""

    # The core calls these, and coterie.Group defines them.
    def _error(self, *fields: Any) -> Exception: ...
    def _closed_error(self, forked: bool) -> Exception: ...
    def _busy_error(self) -> Exception: ...
    def _warn(self, during: str, waited: float, found: list[tuple[int, int, str]]) -> None: ...

class WaitWarning:
    """What a wait remembers, in order to log one warning when it grows long."""

class Work:
    """The base of coterie.Work. One that Python makes takes a Pending of coterie/_work.py."""

    def __init__(self, pending: Any, /) -> None: ...
    def wait(self, timeout: float | None = None) -> Any: ...
    def done(self) -> bool: ...
    def cancel(self) -> bool: ...
    def _is_done(self) -> bool: ...
    def _is_cancelled(self) -> bool: ...
    def _poll(self) -> bool:
        """As `done`, but it can still be withdrawn afterwards."""
    def _peek(self) -> Any:
        """The outcome, once `_poll` has found it done."""
    def _drive(self, timeout: float, /) -> bool:
        """Move the call along until it is done, and return whether it is."""
    def _hurry(self) -> None:
        """For a caller that will look for its end, and not wait."""
    def _warn(self, warning: WaitWarning, waited: float, /) -> bool:
        """For each tick of a wait other than `wait`. Returns whether the call has a deadline."""
    def _withdraw(self) -> bool:
        """For when its waiter goes away. Returns False if it has taken effect, or is about to.

        A message's call is undone, and is then cancelled. A collective goes on, and until it is
        waited for the group's next one breaks the group, since it may be meant as a second try.
        """

def unsettled_works() -> list[Work]: ...
def has_had_work() -> bool:
    """Since this was last asked."""

def stop_watching() -> bool:
    """Unless a Work is unsettled. The next one then calls `watch` in coterie/_work.py."""

def forget_works() -> None:
    """For a forked child."""

def method(
    function: Callable[..., Any],
    call: str | None,
    collective: bool,
    /,
) -> Any:
    """A method of Group with the signature of `function`, that makes the call of this name.

    For arguments that need Python, and always if there is no `call`, `function` gives a Prepared
    or a Start of coterie/_calls/rounds.py.
    """

INTERFACE: object
"""See native/communicator/interface.h."""

PYTHON_INTERFACE: object
"""See native/python/interface.h."""

def communicator_of(group: Group, kind: int = 0) -> object:
    """A receiver that gives no `out` makes this `Kind` of value of what is sent through it."""

def refuse_if_traced(call: str | None, /) -> None:
    """`refuse` of coterie/_tracers.py, if a tracer may be active."""

def check_op(op: str, dtype: str, /) -> None: ...
def describe(
    kind: int, sparse: bool, dtype: str, itemsize: int, shape: Sequence[int], /
) -> bytes: ...
def read_descriptor(descriptor: bytes, /) -> tuple[str, int, tuple[int, ...]]:
    """The dtype's name, its itemsize, and the shape."""

def array_at(
    owner: object, address: int, dtype: np.dtype[Any], shape: Any, strides: Any, /
) -> np.ndarray[Any, Any]:
    """An array over `owner`'s memory, which keeps it alive. Strides count elements."""

def finish_deliveries() -> list[Undelivered]:
    """Wait for the closes that go on in other threads. Returns those that lost messages."""

def fail_at_exit() -> None:
    """Make the exit status 1."""

def completions() -> int:
    """A count that changes when any call finishes in the background."""

def add_completion() -> None: ...
def await_completion(seen: int, timeout: float, /) -> None: ...
def shared_bytes(size: int, /) -> np.ndarray[Any, np.dtype[np.uint8]]:
    """Zeroed memory that the other ranks on this host can reach."""

def is_shared(array: np.ndarray[Any, Any], /) -> bool: ...
def check_timeout(timeout: object, /) -> None: ...
def instruction_sets() -> list[str]:
    """Those that the reduce kernels can use here. The first is the one they do."""

# For tests.
def reduce_with(
    instruction_set: str, reduction: Any, arrays: list[Any], out: np.ndarray[Any, Any], /
) -> None: ...
def set_warning_delay(seconds: float, /) -> None: ...
