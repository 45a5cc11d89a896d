"""Times a library's collectives on one rank."""

import gc
import os
import pkgutil
import time
from collections.abc import Callable

from ranks.cases import CASES
from ranks.library import Library


class Timer:
    def __init__(self, library: str) -> None:
        cores = sorted(os.sched_getaffinity(0))
        self.library: Library = pkgutil.resolve_name(library)()
        # Only now, so that the library saw every core and its own threads may use them all.
        os.sched_setaffinity(0, [cores[self.library.rank % len(cores)]])
        gc.disable()

    def prepare(self, collective: str, nbytes: int, shared: bool = False) -> None:
        self.case = CASES[collective](self.library, nbytes // 4, shared)
        self.case.reset(1)

    def time(self, calls: int) -> float:
        """Return the seconds per call, after warming the caches that the last contender took."""
        if calls >= 4:
            self.case.reset(calls // 4)
            self.case.run()
        self.case.reset(calls)
        # Ranks that slept in the first barrier leave it at different times.
        self.library.barrier()
        self.library.barrier()
        start = time.perf_counter()
        self.case.run()
        return (time.perf_counter() - start) / calls

    def time_together(self, run: Callable[[], float]) -> float:
        """Start `run` on all ranks at once, and return the seconds that it reports."""
        self.library.barrier()
        self.library.barrier()
        seconds = run()
        # Some MPIs serve another rank's one-sided calls only from inside a call of their own.
        self.library.barrier()
        return seconds

    def count_wrong(self) -> int:
        """A request of its own, so that no rank checks while another is still being timed."""
        return self.case.count_wrong()
