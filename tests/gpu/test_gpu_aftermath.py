"""What a failure leaves behind on a GPU: other communicators, pairs and late copies."""

import threading

import numpy as np
import pytest
from gpu import simulated_arrays, simulation
from gpu.machines import CALLS, NCCL, STAGED, same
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
    works = [group.all_reduce(x, timeout=1.5, async_op=True) for group in groups]
    eventually(lambda: len(ended) == 2)
    for work in works:
        with pytest.raises(coterie.DeadlineError):
            work.wait()


def test_one_abort_does_not_hold_up_another(tmp_path):
    NCCL.run(tmp_path, aborts_two, 2)


def loses_a_message(world, kit):
    x = kit.put(np.ones(600))
    CALLS["message"](world, x)
    world.barrier()
    with kit.other_stream():
        kit.stall(lambda: world.rank == 1)
        with pytest.raises(coterie.CoterieError, match="a message from rank 0 to rank 1"):
            CALLS["message"](world, x, timeout=1)
    eventually(lambda: is_aborted(kit))
    out = kit.put(np.full(600, world.rank + 2.0))
    CALLS["message"](world, out)
    same(kit, world.all_reduce(out), np.full(600, 4.0))


def test_a_message_whose_work_is_aborted_leaves_the_group_usable(tmp_path):
    NCCL.run(tmp_path, loses_a_message, 2)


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
            self._own.stream.handle = handle
        return self._own.stream


def has_a_stream_per_thread(world, kit):
    simulation.streams = PerThread(simulation.streams, simulated_arrays.current().handle)
    work = world.all_gather(kit.put([world.rank]), async_op=True)
    same(kit, work.wait(), [0, 1])


def test_a_call_in_the_background_follows_a_per_thread_stream(tmp_path):
    STAGED.run(tmp_path, has_a_stream_per_thread, 2)
