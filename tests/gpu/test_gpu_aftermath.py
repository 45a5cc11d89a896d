"""What a failure leaves behind on a GPU: other communicators, late copies and unraised errors."""

import threading

import numpy as np
import pytest
from faulting import Board
from gpu import simulated_arrays, simulation
from gpu.machines import NCCL, STAGED, same
from polling import eventually

import coterie
from coterie._cuda import devices


def is_aborted(kit):
    return all(each.aborted for each in kit.driver.library.communicators)


def aborts_two(world, kit):
    x, groups = kit.put(np.ones(600)), [world.split(0) for _ in range(2)]
    for group in groups:
        kit.get(group.all_reduce(x))
    # As NCCL's does, an abort now waits for all of the GPU's work, the other group's included.
    both, ended = threading.Barrier(2, timeout=20), []
    kit.driver.library.after_abort = lambda: ended.append(both.wait())
    kit.stall(lambda: False)
    for group in groups:
        group.all_reduce(x, timeout=1.5)
    eventually(lambda: len(ended) == 2)
    for group in groups:
        with pytest.raises(coterie.DeadlineError):
            group.barrier()


def test_one_abort_does_not_hold_up_another(tmp_path):
    NCCL.run(tmp_path, aborts_two, 2)


def loses_a_message(world, kit, board):
    x, group = kit.put(np.ones(600)), world.split(0)
    for timeout in (30, 1.5):
        group.send(x, 1, timeout=timeout) if world.rank == 0 else group.recv(0, out=x)
        if timeout == 30:
            kit.get(x)
            board.meet("connected", world.rank, range(2))
            kit.stall(lambda: world.rank == 1)
    eventually(lambda: is_aborted(kit))
    with pytest.raises(coterie.CoterieError, match="a message from rank 0 to rank 1"):
        group.barrier()
    group.close()  # The error has been raised.


def test_a_message_that_fails_after_its_call_fails_the_group(tmp_path):
    NCCL.run(tmp_path, loses_a_message, 2, Board(tmp_path))


def times_out_twice(world, kit):
    x, group = kit.put(np.ones(600)), world.split(0)
    kit.get(group.all_reduce(x))
    with pytest.raises(coterie.DeadlineError):
        group.recv(timeout=0.01)
    world.barrier()
    kit.stall(lambda: False)
    group.all_reduce(x, timeout=1.5)
    eventually(lambda: is_aborted(kit))
    with pytest.raises(coterie.DeadlineError, match="all_reduce"):
        group.close()


def test_a_harmless_error_does_not_hide_a_later_failure(tmp_path):
    NCCL.run(tmp_path, times_out_twice, 2)


def reuses_out(world, kit, call):
    gate, given = threading.Event(), kit.put(np.ones(600))
    out, zeros = kit.put(np.ones(600)), kit.put(np.zeros(600))
    if call == "recv":
        given, out, zeros = given[:8], out[:8], zeros[:8]
        world.send(np.ones(8), 0)
        world.probe(0)
        world._timeout = 0.1
    kit.stall(gate.is_set)
    with pytest.raises(coterie.DeadlineError):
        if call == "recv":
            world.recv(0, out=out, timeout=0.1)
        else:
            world.broadcast(given, out=out, timeout=0.5)
    out[...] = zeros
    gate.set()
    kit.get(out)
    simulation.streams[devices.device(0).up].synchronize()
    same(kit, out, np.zeros(out.shape))


@pytest.mark.parametrize(("call", "size"), [("recv", 1), ("broadcast", 2)])
def test_a_call_that_failed_does_not_write_over_later_work(call, size, tmp_path):
    STAGED.run(tmp_path, reuses_out, size, call)


class PerThread(dict):
    """Streams, of which one handle means another in each thread, as CuPy's default may."""

    def __init__(self, streams, handle):
        super().__init__(streams)
        self._handle, self._own = handle, threading.local()
        self._own.stream = streams[handle]

    def __getitem__(self, handle):
        if handle != self._handle:
            return super().__getitem__(handle)
        if not hasattr(self._own, "stream"):
            self._own.stream = simulation.Stream()
        return self._own.stream


def has_a_stream_per_thread(world, kit):
    simulation.streams = PerThread(simulation.streams, simulated_arrays.current().handle)
    work = world.all_gather(kit.put([world.rank]), async_op=True)
    same(kit, work.wait(), [0, 1])


def test_a_call_in_the_background_follows_a_per_thread_stream(tmp_path):
    STAGED.run(tmp_path, has_a_stream_per_thread, 2)
