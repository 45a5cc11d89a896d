"""Private groups of two ranks, in which large messages between GPUs travel.

NCCL has no tags, and a send that nobody receives would hold up its stream. So the message itself is
only an offer. Once a receive has matched that, the receiver accepts it, and both ranks make a
broadcast in their pair, in the order of the acceptances.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref

import numpy as np

from coterie._errors import CoterieError
from coterie._gpu.group import OnGpus
from coterie._runtime import reports
from coterie._runtime.failures import Cause, Finding, Found
from coterie._work import Work

SENDER, RECEIVER = 0, 1


class Pair:
    def __init__(self, parent: OnGpus, src: int, dst: int, generation: int) -> None:
        self.group = parent._child((src, dst), f"link#{generation}", parent._name)
        self.state = self.group._gpu_state
        self.generation = generation
        self.tickets = itertools.count()
        self.started = 0  # How many broadcasts this rank has begun.
        self.lock = threading.RLock()
        owner, words = weakref.ref(parent), f"a message from rank {src} to rank {dst} on a GPU"

        def explain(finding: Finding) -> CoterieError:
            if (group := owner()) is None:
                return CoterieError(f"the group of {words} is gone")
            # Only the pair was aborted, and the user's group goes on.
            found = [
                (rank, Cause.GAVE_UP if cause == Cause.ABORTED else cause, text)
                for rank, cause, text in finding.found
            ]
            return reports.explain(group, finding._replace(call=None, found=found, during=words))

        def warn(during: str, waited: float, found: Found) -> None:
            if (group := owner()) is not None:
                group._warn(words, waited, found)

        # The pair's own numbers for its two ranks would mean nothing to the user.
        self.group._reporter = reports.Reporter(explain, warn)

    @classmethod
    def between(cls, parent: OnGpus, src: int, dst: int, generation: int) -> Pair:
        state = parent._gpu_state
        with state.lock:
            if (src, dst, generation) not in state.pairs:
                state.pairs[src, dst, generation] = cls(parent, src, dst, generation)
            pair = state.pairs[src, dst, generation]
        assert isinstance(pair, cls)
        return pair

    def acceptance(self, ticket: int, timeout: float) -> Work:
        """For the sender. The result is the number of the offer's broadcast."""
        work: Work = self.group.recv(RECEIVER, tag=ticket, timeout=timeout, async_op=True)
        return work

    def accept(self, ticket: int, timeout: float) -> None:
        """For the receiver, which holds `lock` until it has begun the broadcast."""
        self.group.send(np.array(self.started), SENDER, tag=ticket, timeout=timeout)
        self.started += 1

    def abort(self, error: BaseException) -> None:
        """Abort the pair. Its other messages fail too, since their order is lost."""
        with contextlib.suppress(CoterieError):
            why = str(error) if isinstance(error, Exception) else "it was interrupted"
            self.group.abort(why)
