"""Times everyday cases on one rank."""

import gc

from ranks.everyday import EVERYDAY, LAYERED
from ranks.timer import Timer


class CaseTimer(Timer):
    def choose(self, name: str) -> None:
        make, nbytes = (EVERYDAY | LAYERED)[name]
        self.case = make(self.library, nbytes)

    def time(self, calls: int) -> float:
        """Return the seconds per call, after warming the caches that the last contender took."""
        gc.collect(0)  # The collector is off, so all garbage is still in the youngest generation.
        if calls >= 4:
            self._run(calls // 4)
        return self._run(calls) / calls

    def _run(self, calls: int) -> float:
        self.case.reset(calls)
        return self.time_together(self.case.run)
