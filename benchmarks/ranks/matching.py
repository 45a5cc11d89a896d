"""Times the matching of many waiting tags, in an order that favours neither end of a queue."""

import time
from typing import Any

import numpy as np

from ranks.timer import Timer


class MatchingTimer(Timer):
    """Rank 0 sends rank 1 a message for each tag, which holds that tag."""

    next_tag = 1

    def match(self, waiting: str, count: int) -> float:
        """Return the seconds to match `count` waiting "messages" or "receives", on new tags."""
        self.tags = self.next_tag + np.arange(count)
        self.next_tag += count
        self.received = np.zeros(count, np.int64)
        call = self._send if self.library.rank == 0 else self._receive
        works, order = [], []
        if self.library.rank == {"messages": 0, "receives": 1}[waiting]:
            works = [call(place, async_op=True) for place in range(count)]
        else:
            order = np.random.default_rng(self.next_tag).permutation(count).tolist()
            if waiting == "messages":
                self.library.world.probe(0, tag=self.next_tag - 1)  # The last one has arrived.

        def run() -> float:
            start = time.perf_counter()
            for place in order:
                call(place, async_op=False)
            for work in works:
                work.wait()
            return time.perf_counter() - start

        return self.time_together(run)

    def _send(self, place: int, async_op: bool) -> Any:
        x = self.tags[place : place + 1]
        return self.library.world.send(x, 1, tag=x.item(), async_op=async_op)

    def _receive(self, place: int, async_op: bool) -> Any:
        out, tag = self.received[place : place + 1], self.tags.item(place)
        return self.library.world.recv(0, tag=tag, out=out, async_op=async_op)

    def count_wrong(self) -> int:
        return int(np.count_nonzero(self.received != self.tags)) if self.library.rank else 0
