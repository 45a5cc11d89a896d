"""Times whole programs on one rank."""

import gc
import time
from typing import Any

import numpy as np

from ranks.programs import PROGRAMS
from ranks.timer import Timer


class ProgramTimer(Timer):
    def __init__(self, library: str) -> None:
        super().__init__(library)
        self.result = np.empty(0)
        gc.enable()  # A real program pays for the garbage that its library makes.

    def run(self, name: str, seed: int, steps: int) -> float:
        """Return the seconds that one run takes, from making its input to having its answer."""
        module = PROGRAMS[name]
        program = module.with_mpi if self.library.is_mpi else module.with_coterie

        def timed() -> float:
            start = time.perf_counter()
            self.result = program(self.library.world, seed, steps)
            return time.perf_counter() - start

        return self.time_together(timed)

    def answer(self) -> tuple[int, Any]:
        return self.library.rank, self.result.tolist()
