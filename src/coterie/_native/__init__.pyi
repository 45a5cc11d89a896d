"""The C++ core. Private: nothing here is promised to stay."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from coterie._native import verbs as verbs

PROTOCOL_VERSION: int
LONGEST_FORM: int

Undelivered = tuple[list[tuple[int, int, str]], float, bool, bool]
"""Blames for the ranks that lack messages, the seconds that they had, whether this rank has another
error to deal with, and whether delivery goes on in the background."""

class Plan:
    """Steps from coterie._plans.steps, with their stages `stride` rounds apart.

    A swap only sends its whole input and folds that with what arrives, and has a shorter path.
    """

    def __init__(self, steps: Iterable[Any], stride: int, is_swap: bool, /) -> None: ...

class Recipe:
    """A coterie._calls.recipe.Draft, ready to run."""

    def __init__(self, draft: Any, /) -> None: ...

class Origin:
    """A world, for making one group in it."""

def open_world(
    rank: int,
    key: Sequence[int],
    addresses: Sequence[tuple[str, int]],
    listeners: Sequence[int],
    crowded: bool,
    fabric: verbs.Fabric,
    /,
) -> Origin:
    """Start the service thread, which owns `listeners`. Port 0 means an abstract Unix socket."""

class Group:
    """The base of coterie.Group, which must give it the hooks that are named in group.cpp."""

    def __init__(
        self,
        origin: Origin,
        id: int,
        ranks: Sequence[int],
        depth: int,
        ring: int,
        tray: int,
        limit: float,
        /,
    ) -> None: ...
    def _origin(self) -> Origin: ...
    def _is_closed(self) -> bool: ...
    def _start_counting(self) -> None:
        """Leave the calls so far out of the statistics and of the numbers in messages."""
    def _refuse(self, call: str, /) -> None:
        """Use up the number of a collective that this rank can't make."""
    def _abort(self, reason: str, /) -> None: ...
    def _break_off(self, call: str, /) -> None:
        """Fail the next collective and all later ones, on all ranks: this one was interrupted."""
    def _count_unclaimed(self, change: int, /) -> None:
        """See `Pending.withdraw`."""
    def _waiting(self, most: int, /) -> list[tuple[int, int]]:
        """The sender and tag of messages that nothing has received."""
    def _deliver(self, is_failing: bool, /) -> Undelivered:
        """Wait until the other hosts have all messages that were sent in this world."""
    def _leave(self, error: str, /) -> Undelivered:
        """Close the group. The last of its world also waits as `_deliver` does, for a while."""
    def _lost(self) -> list[int]: ...
    def _statistics(self) -> tuple[list[tuple[int, int, float]], list[tuple[int, int, float]]]:
        """(calls, bytes, waited) for each kind of call, and (sent, received, waited) by rank."""

class WaitWarning:
    """What a wait remembers, in order to log one warning when it grows long."""

class Pending:
    """A call made with async_op=True. It must be kept until it is done."""

    def done(self) -> bool: ...
    def cancelled(self) -> bool: ...
    def finishes(self) -> bool:
        """Whether `result` has work to do, such as filling a strided `out`."""
    def cancel(self) -> bool: ...
    def wait(self, timeout: float, /) -> bool: ...
    def warn(self, warning: WaitWarning, waited: float, /) -> bool:
        """For each tick of a wait other than `wait`. Returns whether the call has a deadline."""
    def result(self) -> Any:
        """The result, or the error, when done. It can be asked for again if it was interrupted."""
    def sends(self) -> bool: ...
    def withdraw(self) -> bool:
        """For when its waiter goes away. Returns False if it has taken effect, or is about to.

        A message's call is undone, and is then `cancelled`. A collective goes on, and until
        `claim` the group's next one breaks the group, since it may be meant as a second try.
        """
    def claim(self) -> None:
        """The program knows the outcome. Frees what `withdraw` would need."""

def method(
    prepare: Callable[..., Any], collective: bool, simplify: Callable[..., Any] | None, /
) -> Any:
    """A Group method that runs the requests that `prepare` returns, and remembers plain ones.

    `simplify(x)` is asked for a plain stand-in when `x` is not an array and there is no `out`.
    """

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
def authenticate(key: Sequence[int], words: Sequence[int], /) -> list[int]: ...
