"""In an actor: the batches that were sent from a generator, until their reader has taken them.

Several processes may read one actor, and a task ends with what it fetched ahead. So a reader says
how many items it took, and the rest go to the next reader.
"""

from __future__ import annotations

import collections
import sys
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from coterie.iter import _records
from coterie.iter._connection import Reply
from coterie.iter._errors import WorkerFailure


class Sent(NamedTuple):
    failure: WorkerFailure | None
    runs: list[Any]
    data: bytes
    skip: int  # How many of its items an earlier reader took.


class Lease:
    def __init__(self, pipeline: Hashable, holder: str | None) -> None:
        self.pipeline, self.holder = pipeline, holder
        self.batches: collections.deque[Sent] = collections.deque()
        self._taken = 0

    def recording(self, reply: Reply) -> Reply:
        def record(failure: WorkerFailure | None, value: Any, parts: Sequence[bytes]) -> None:
            data = b"".join(parts)
            self.keep(Sent(failure, value[0], data, value[2]))
            reply(failure, value, [data])

        return record

    def keep(self, sent: Sent) -> None:
        if sent.runs or sent.failure is not None:
            self.batches.append(sent)

    def acknowledge(self, taken: int) -> None:
        """Let go of the reader's first `taken` items. A failure stays, for the next to meet."""
        while self.batches and taken > self._taken:
            first = self.batches.popleft()
            left = _records.length(first.runs) - first.skip
            step = min(left, taken - self._taken)
            self._taken += step
            if step < left or first.failure is not None:
                self.batches.appendleft(first._replace(skip=first.skip + step))
                return


def orphaned(leases: Sequence[Lease]) -> Lease | None:
    """One whose holder died, so that nobody knows which of its items were used."""
    held = [lease for lease in leases if lease.batches and lease.holder is not None]
    if not held:
        return None
    living = sys.modules["ray"]._private.state.workers()
    return next((lease for lease in held if lease.holder not in living), None)


LOST = WorkerFailure(
    "may have lost items: a Ray task or actor died while it read this generator, and held some "
    "that it had fetched. Make the pipeline anew to start from the beginning."
)
