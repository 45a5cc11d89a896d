"""How long windows and results live."""

import weakref

import numpy as np
import pytest
from faulting import twin
from polling import eventually

import coterie


@pytest.mark.parametrize("end", ["drop", "close", "leave"])
def test_a_window_is_served_until_no_rank_can_use_it(layout, end):
    def job(world):
        group, array = twin(world), np.zeros(3)
        win, memory = group.window(array), weakref.ref(array)
        del array
        if world.rank < 2:
            work = win.put(1 + world.rank, 0, world.rank, async_op=True)
            del win
            work.wait()
        world.barrier()
        if world.rank == 2:
            assert win.get(np.empty(3), 0).tolist() == [1, 2, 0]
            batch = win.batch(1)
            batch.put(np.ones(3))
            {"drop": lambda: None, "close": win.close, "leave": group.close}[end]()
            del win
            if end == "drop":
                batch.submit().wait()
            del batch
        eventually(lambda: memory() is None)
        world.barrier()

    layout.run(job, 3)


def test_later_calls_leave_earlier_results_alone(layout):
    def job(world):
        array, other = world.zeros(10_000), 1 - world.rank
        win, results = world.window(array), []
        for step in range(20):
            array[:] = step
            handle = world.publish("x", array, readers=[0, 1], copy=step % 2 == 0)
            with coterie.shared_arrays():
                new = [world.all_reduce(array, "max")[1:], win.fetch_add(np.zeros(1), other)]
                new += world.fetch([(0, "x"), (1, "x"), (0, "x")])
            handle.wait()
            world.barrier()
            results += [(step, each) for each in new]
        array[:] = -1
        for step, result in results:
            assert (result == step).all()
            result[:] = -1

    layout.run(job, 2)
