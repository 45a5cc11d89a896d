"""What a communicator refers to: a Group, and what MPI's habits add to it."""

from __future__ import annotations

import functools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from coterie import _native
from coterie._arrays.inputs import NDArray
from coterie._errors import ClosedError, DeadlineError
from coterie._group import Group
from coterie._native import shortcuts
from coterie._system import settings
from coterie._work import Work
from coterie.mpi import _constants as c
from coterie.mpi._errhandlers import Handler
from coterie.mpi._errors import FAILURES, MpiError, has_finished, translated
from coterie.mpi._pickle import Pickle, SignedPickle

F = TypeVar("F", bound=Callable[..., Any])

# Open MPI buffers any number of messages up to these sizes, within a host and between hosts.
EAGER_ON_A_HOST, EAGER_BETWEEN_HOSTS = 4 << 10, 64 << 10
# Such a send waits this long for credit, so that a quick sender keeps pace with its receiver.
STALL = 0.01
_NAP = 0.002

contexts: dict[weakref.ref[Context], None] = {}
sends: dict[weakref.ref[Work], int] = {}
"""The non-blocking sends, and their ranks in the world. One that is under way stays alive."""


def shortcut(function: F) -> F:
    """native/python/shortcuts.cpp makes this call for ordinary arguments, as `function` would."""
    method = shortcuts.for_mpi(_native.method(function, None, False), function.__name__)
    return cast(F, functools.update_wrapper(method, function))


class Context:
    # For the shortcuts.
    __slots__ = ("__dict__", "__weakref__", "backlog", "eager", "group", "pickle")

    name = ""
    is_predefined = False
    grid: Any = None  # If it is Cartesian.
    attached: Any = None  # By Attach_buffer.
    _private: Group | None = None

    def __init__(
        self, group: Group, eager: int, pickle: Pickle | SignedPickle, handler: Handler
    ) -> None:
        self.group, self.rank, self.size = group, group.rank, group.size
        self.eager, self.pickle, self.handler = eager, pickle, handler
        self.attributes: dict[int, Any] = {}
        self.backlog: dict[int, Work] = {}  # The last buffered send to each rank that is behind.
        contexts[weakref.ref(self, contexts.pop)] = None

    def child(self, group: Group) -> Context:
        return Context(group, self.eager, self.pickle, self.handler)

    def dup(self) -> Context:
        return self.child(self.group.subgroup(range(self.size)))

    @functools.cached_property
    def ranks(self) -> list[int]:
        return self.group.ranks

    @property
    def private(self) -> Group:
        """For the layer's own messages, which no receive of the program's may match."""
        if self._private is None:
            self._private = self.group.subgroup(range(self.size), name="a reduction")
        return self._private

    def release(self) -> None:
        """Its group closes once the calls that are under way have ended, as MPI has it."""
        self.group, self._private, self.backlog = _FREED, None, {}

    def error(self, code: int, message: str) -> MpiError:
        error = MpiError(code, message)
        self.handler(self, error)
        return error

    def failure(self, cause: Exception) -> MpiError:
        """For one of FAILURES."""
        is_the_end = has_finished(cause) or isinstance(cause, ClosedError)
        if is_the_end and threading.current_thread().daemon and not _other_threads():
            raise SystemExit  # A listener that the program has left behind ends without a word.
        return self.error(*translated(cause).args)

    def hears_from_itself(self, source: int, tag: int, cause: Exception) -> bool:
        """For a wait that has failed. Once all other ranks have finished, a thread may yet send."""
        if source != c.ANY_SOURCE or not has_finished(cause):
            return False
        deadline = time.monotonic() + settings.default_timeout("inf")
        while True:
            may_send, group = _other_threads() and time.monotonic() < deadline, self.group
            if group is not _FREED and group.probe(
                self.rank, tag=None if tag < 0 else int(tag), poll=True
            ):
                return True
            if not may_send:
                return False
            time.sleep(_NAP)

    def is_root(self, root: int) -> bool:
        if not 0 <= root < self.size:
            raise self.error(c.ERR_ROOT, f"root is {root}, but ranks are 0 to {self.size - 1}")
        return root == self.rank

    def is_nobody(self, rank: int, tag: int, lowest: int) -> bool:
        """Checks a message's other end. `lowest` is -1 for a receive, which has wildcards."""
        if tag < lowest:
            raise self.error(c.ERR_TAG, f"the tag is {tag}, and may not be negative")
        if not lowest <= rank < self.size and rank != c.PROC_NULL:
            raise self.error(c.ERR_RANK, f"the rank is {rank}, but ranks are 0 to {self.size - 1}")
        return rank == c.PROC_NULL

    def load(self, taken: tuple[NDArray, int, int], status: Any) -> Any:
        """The object in a message, given with its source and tag."""
        data, source, tag = taken
        if status is not None:
            status._reset(source, tag, data.nbytes)
        return self.pickle.loads(data) if data.size else None

    # The sends take a checked rank and tag. As in mpi4py, those may be bools or floats.

    def send_small(self, data: NDArray | bytes, dest: int, tag: int) -> None:
        """Send up to `eager` bytes, and return whether or not anything receives them."""
        if not self.backlog or not self._is_behind(dest):
            try:
                self.group.send(data, int(dest), tag=int(tag), timeout=STALL)
                return
            except DeadlineError:
                pass  # The message has been withdrawn.
            except FAILURES as error:
                if has_finished(error):
                    return
                raise self.failure(error) from error
        self.backlog[dest] = self.send_copy(data, dest, tag)

    def _is_behind(self, dest: int) -> bool:
        # The oldest too, or one that is sent nothing more would keep all sends off the shortcut.
        for rank in (dest, *list(self.backlog)[:1]):
            if (work := self.backlog.get(rank)) is not None and work.done():
                self.backlog.pop(rank, None)
        return dest in self.backlog

    def send(self, data: NDArray | bytes, dest: int, tag: int, synchronous: bool = False) -> None:
        try:
            self.group.send(data, int(dest), tag=int(tag), synchronous=synchronous)
        except FAILURES as error:
            raise self.failure(error) from error

    def start_send(
        self, data: NDArray | bytes, dest: int, tag: int, synchronous: bool = False
    ) -> Work:
        try:
            work: Work = self.group.send(
                data, int(dest), tag=int(tag), synchronous=synchronous, async_op=True
            )
        except FAILURES as error:
            raise self.failure(error) from error
        sends[weakref.ref(work, sends.pop)] = self.ranks[int(dest)]
        return work

    def send_copy(self, data: NDArray | bytes, dest: int, tag: int) -> Work:
        return self.start_send(data.copy() if isinstance(data, np.ndarray) else data, dest, tag)


def _other_threads() -> bool:
    """Whether any runs that the process will wait for."""
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    return any(each.is_alive() and not each.daemon for each in others)


class _Freed:
    def __getattr__(self, name: str) -> Any:
        raise MpiError(c.ERR_COMM, "this communicator has been freed, or MPI has been finalized")


_FREED: Any = _Freed()
