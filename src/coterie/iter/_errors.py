"""A worker's failure, from the worker to the consumer."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Iterable
from typing import Any, NamedTuple

from coterie._errors import CoterieError, DeadlineError
from coterie._pickling import BareError
from coterie.iter import _pickles


class ShardError(CoterieError):
    """A shard raised, or its worker died or froze.

    `shard` is its index, `traceback` its traceback as text, and its exception is `__cause__`.
    As with Ray's errors, `except` clauses for the class of that exception catch this one too.
    """

    __module__ = "coterie.iter"

    def __init__(self, message: str, shard: int = -1, traceback: str = "") -> None:
        Exception.__init__(self, message)
        self._message = message
        self.shard = shard
        self.traceback = traceback

    def __str__(self) -> str:
        return self._message

    def __reduce__(self) -> tuple[Any, ...]:
        cause: Any = self.__cause__
        if cause is not None and not isinstance(cause, OSError | ShardError):
            cause = BareError(type(cause), cause.args, vars(cause))
        return shard_error, (self._message, self.shard, self.traceback, cause)


def shard_error(message: str, shard: int, trace: str, cause: BaseException | None) -> ShardError:
    error = ShardError(message, shard, trace)
    # A StopIteration would pass for the end of the stream.
    if isinstance(cause, Exception) and not isinstance(cause, ShardError | StopIteration):
        with contextlib.suppress(Exception):  # Some classes can't be derived from.
            kind: type = type(cause)
            both = _both(kind)
            dual = both.__new__(both)
            vars(dual).update(vars(cause) | vars(error))
            dual.args = cause.args
            if isinstance(cause, OSError) and isinstance(dual, OSError):
                dual.errno, dual.strerror = cause.errno, cause.strerror
                dual.filename = cause.filename
            error = dual
    error.__cause__ = cause
    return error


def is_frozen(error: ShardError) -> bool:
    """Such a worker is left alive until its iterator is closed, since a debugger may hold it."""
    return isinstance(error, DeadlineError) and not error.traceback


@functools.cache
def _both(cls: type) -> type[ShardError]:
    return type(f"ShardError({cls.__name__})", (ShardError, cls), {"__module__": "coterie.iter"})


class WorkerFailure(NamedTuple):
    """What went wrong, in a form that always pickles."""

    words: str  # They follow "shard 2".
    trace: str = ""
    pickles: tuple[Any, ...] = ()
    origin: int | None = None  # The shard before a repartition, if the fault was there.
    fatal: bool = False

    @classmethod
    def of(cls, error: BaseException, known: Iterable[str] = ()) -> WorkerFailure:
        if isinstance(error, Relayed):
            return error.failure
        pickles = []
        # Pickle calls an exception's __init__ with its `args`, which many subclasses don't expect.
        for args, state in ((error.args, vars(error)), ((str(error),), {})):
            bare = BareError(type(error), args, state)
            for candidate in (error, bare) if isinstance(error, OSError) else (bare,):
                with contextlib.suppress(Exception):
                    pickles.append(_pickles.ItemPickler(known).snapshot(candidate))
        summary = traceback.format_exception_only(error)[-1].strip()
        return cls(f"raised {summary}", "".join(traceback.format_exception(error)), tuple(pickles))

    def cause(self) -> Any:
        for snapshot in self.pickles:
            with contextlib.suppress(Exception):  # Its class may exist only in the worker.
                return _pickles.load(*snapshot)
        return None

    def error(self, shard: int) -> ShardError:
        cause = self.cause()
        who = f"shard {shard}"
        if self.origin is not None:
            shard, who = self.origin, f"shard {self.origin}, before repartition,"
        return shard_error(f"{who} {self.words}\n\n{self.trace}".rstrip(), shard, self.trace, cause)


FORGOTTEN = WorkerFailure(
    "lost its place: its actor was restarted, or its pipeline closed", fatal=True
)


class Relayed(BaseException):
    """Carries a failure through a partition's stages, whose `except Exception` must not eat it."""

    def __init__(self, failure: WorkerFailure) -> None:
        self.failure = failure
