"""A rank that meets a loss closes its window, which may be all that another hears of it."""

import numpy as np
from faulting import die

import coterie


def test_a_step_with_a_window_is_run_again(layout):
    def ranks(world):
        def step(group, state):
            with group.window(np.zeros(1)) as window:
                group.barrier()
                if group.rank == 2:
                    die()
                while group.size == 3:
                    window.put(np.ones(1), group.rank + 1)
                group.barrier()
            return True

        return coterie.elastic(world, None, step, {}).size

    first, second, _ = layout.outcomes(ranks, 3)
    assert first.value == second.value == 2, first.trace + second.trace
