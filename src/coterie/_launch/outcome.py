"""Turns what a rank of `spawn` sent back into a result or an error, for either engine."""

from __future__ import annotations

import contextlib
import pickle
from typing import IO, Any

from coterie._bootstrap.launcher_socket import ErrorReport
from coterie._errors import RankError

MIN_RANKS_ADVICE = (
    "That ended the job. If the function can go on without a rank, pass min_ranks= with the fewest "
    "that it needs."
)


def raised(rank: int, who: str, report: ErrorReport, *, loaded: bool) -> RankError:
    what = "raised" if loaded else "could not load the function:"
    error = RankError(
        f"{who} {what} {report.summary}\n\n{report.traceback.rstrip()}",
        rank,
        report.traceback,
    )
    error.__cause__ = RuntimeError(f"{report.summary} (the exception itself can't be pickled)")
    if report.pickled is not None:
        with contextlib.suppress(Exception):  # Its class may exist only in the rank.
            error.__cause__ = pickle.loads(report.pickled)
    return error


def result(rank: int, file: IO[bytes]) -> Any:
    with file:
        file.seek(0)
        try:
            return pickle.load(file)
        except MemoryError:
            raise
        except Exception as error:
            message = f"the result of rank {rank} can't be unpickled: {error!r}"
            raise RankError(message, rank) from error
