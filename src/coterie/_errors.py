"""The errors that Coterie raises when the arguments were fine but the job is not."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any


class CoterieError(Exception):
    """The base of Coterie's own errors. They all pickle whole."""

    __module__ = "coterie"

    _awaited_pids: Sequence[int] = ()  # Of the ranks that the call gave up waiting for.

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle drops __cause__ unless it is in the state, which is restored by setattr.
        cause = {} if self.__cause__ is None else {"__cause__": self.__cause__}
        return type(self), self.args, self.__dict__ | cause


class PeerLostError(CoterieError):
    """A rank that the call needed died, left or became unreachable.

    `ranks` lists the lost ones. `host`, `pid` and `last_error` describe the one that most likely
    failed first, where known.
    """

    __module__ = "coterie"

    _has_finished = False  # They all closed the group, with no error.

    def __init__(
        self,
        message: str,
        ranks: Iterable[int] = (),
        host: str | None = None,
        pid: int | None = None,
        last_error: str | None = None,
    ) -> None:
        super().__init__(message)
        self.ranks = list(ranks)
        self.host = host
        self.pid = pid
        self.last_error = last_error


class MismatchError(CoterieError):
    """Ranks made different calls. `calls` maps each of `ranks` to its call, in words."""

    __module__ = "coterie"

    def __init__(self, message: str, calls: Mapping[int, str] | None = None) -> None:
        super().__init__(message)
        self.calls = dict(calls or {})
        self.ranks = sorted(self.calls)


class DeadlineError(CoterieError, TimeoutError):
    """The timeout passed. `ranks` lists those that had not arrived."""

    __module__ = "coterie"

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class ClosedError(CoterieError):
    """The group was closed or aborted, or is used in a forked child. `reason` says why."""

    __module__ = "coterie"

    _by_peer = False  # Another rank closed its window, perhaps for a loss that it met first.

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = message if reason is None else reason


class AuthError(CoterieError):
    """The job's token is wrong or missing, or an object that arrived is not signed with it."""

    __module__ = "coterie"


class RankError(CoterieError):
    """The function given to `spawn` failed.

    `rank` failed first, `traceback` is its traceback as text, and its exception is `__cause__`.
    """

    __module__ = "coterie"

    def __init__(self, message: str, rank: int = -1, traceback: str = "") -> None:
        super().__init__(message)
        self.rank = rank
        self.traceback = traceback


def name_ranks(ranks: Iterable[int]) -> str:
    """Words for some ranks: "rank 2", "ranks 1, 4 and 6", "ranks 0 and 8-63"."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    words: list[str] = []
    for run in runs:
        words += [f"{run[0]}-{run[-1]}"] if len(run) > 3 else map(str, run)
    if not words:
        return "no rank"
    if len(words) == 1:
        return f"rank {words[0]}" if len(runs[0]) == 1 else f"ranks {words[0]}"
    return f"ranks {', '.join(words[:-1])} and {words[-1]}"
