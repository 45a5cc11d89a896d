"""A rank that is out of descriptors holds calls up at worst, and then all ranks name it."""

import contextlib
import os
import resource
import time

import numpy as np
import pytest
from faulting import others, twin
from harness import SHM

from coterie import DeadlineError

RANKS = range(4)


@contextlib.contextmanager
def no_descriptors(limit=128):
    limits, taken = resource.getrlimit(resource.RLIMIT_NOFILE), []
    # The limit falls last. At it, this could take a spare that the core has closed for a moment.
    while not taken or taken[-1] < limit:
        taken.append(os.open(os.devnull, os.O_RDONLY))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    for descriptor in taken:
        os.close(descriptor)


def warmed_up(world):
    """Make the imports that later calls need."""
    world.all_reduce(1)
    with contextlib.suppress(DeadlineError):
        world.recv(timeout=0)


def test_on_shared_memory_calls_go_through():
    def ranks(world):
        warmed_up(world)
        with no_descriptors() if world.rank == 1 else contextlib.nullcontext():
            for _ in range(3):
                world.barrier()
                assert twin(world).all_reduce(1) == 4
            ahead, behind = (world.rank + 1) % 4, (world.rank - 1) % 4
            sent = world.send(np.ones(100_000), ahead, async_op=True)
            assert world.recv(behind).sum() == 100_000
            sent.wait()
            world.barrier()

    SHM.run(ranks, 4)


def test_a_call_waits_for_a_shortage_to_pass(layout, board):
    def ranks(world):
        warmed_up(world)
        group = twin(world) if world.rank == 2 else None
        if world.rank == 2:
            with no_descriptors(0):  # Not even a descriptor that was kept for this is of use.
                board.post("short")
                work = group.all_reduce(1, async_op=True)
                board.last("called", others(world, 2))
                time.sleep(0.1)
        else:
            board.when("short")
            work = twin(world).all_reduce(1, async_op=True)
            board.post(f"called.{world.rank}")
        return work.wait(), world.all_reduce(1), world.lost

    assert layout.run(ranks, 4) == [(4, 4, [])] * 4


@pytest.mark.parametrize("impatient", [0, 2])
def test_a_shortage_that_lasts_is_named_by_all(layout, board, impatient):
    def ranks(world):
        warmed_up(world)
        group = twin(world) if world.rank == 2 else board.when("short") and twin(world)
        with no_descriptors(0) if world.rank == 2 else contextlib.nullcontext():
            if world.rank == 2:
                board.post("short")
            board.meet("here", world.rank, RANKS)
            with pytest.raises(DeadlineError, match=r"rank 2 .* out of file descriptors") as caught:
                for _ in range(2):  # Others can finish the first, for which rank 2 need only write.
                    group.all_reduce(1, timeout=0.2 if world.rank == impatient else 0.5)
            board.meet("over", world.rank, RANKS)
        return caught.value.ranks, world.all_reduce(1), world.lost

    assert layout.run(ranks, 4) == [([2], 4, [])] * 4
