"""Every way to wait for a call logs the one warning of a long wait."""

import asyncio
import functools
import logging
import math

import numpy as np
import pytest
from gpu.machines import STAGED
from harness import SHM

import coterie
from coterie import SparseRows, _native


def warnings_of(world, board, wait, release):
    """Rank 0 calls `wait`. Rank 1 calls `release` once that has logged a warning."""
    if world.rank == 1:
        board.when("warned")
        return release()
    warnings = []

    def note(record):
        warnings.append(record.getMessage())
        board.post("warned")

    handler = logging.Handler(logging.WARNING)
    handler.emit = note
    logging.getLogger("coterie").addHandler(handler)
    _native.set_warning_delay(0.15)
    try:
        wait()
    finally:
        _native.set_warning_delay(60)
        logging.getLogger("coterie").removeHandler(handler)
    return warnings


def by_await(world, work):
    async def wait():
        await work

    asyncio.run(wait())


def by_wait_any(world, work):
    endless = world.recv(tag=7, timeout=math.inf, async_op=True)
    assert coterie.wait_any([endless, work]) is work
    endless.cancel()


def collective(world):
    return world.barrier, "had not made the call", world.barrier


def rounds(world):
    call = functools.partial(world.all_reduce, SparseRows([1], [2.0], 3))
    return call, "had not made the call", call


def fetch(world):
    call = functools.partial(world.fetch, [(1, "x")])
    return call, "waiting for rank 1", lambda: world.publish("x", 1).wait()


@pytest.mark.parametrize(
    ("way", "kind"), [(by_await, collective), (by_wait_any, rounds), (by_wait_any, fetch)]
)
def test_await_and_wait_any_name_whom_they_wait_for(board, way, kind):
    def ranks(world):
        call, words, release = kind(world)
        found = warnings_of(world, board, lambda: way(world, call(async_op=True)), release)
        world.barrier()  # If rank 1 left, the receive from anyone would end too.
        return words, found

    (words, (warning,)), _ = SHM.run(ranks, 2)
    assert words in warning and "rank 1" in warning


def sends_from_a_gpu(world, kit, board):
    x = kit.put(np.ones(600))
    found = warnings_of(world, board, lambda: world.send(x, 1), lambda: world.recv(0, out=x))
    return found if world.rank == 0 else None


def test_a_send_from_a_gpu_names_its_receiver(tmp_path, board):
    (warning,), _ = STAGED.run(tmp_path, sends_from_a_gpu, 2, board)
    assert "from rank 0 to rank 1 on a GPU: it was waiting for rank 1" in warning
