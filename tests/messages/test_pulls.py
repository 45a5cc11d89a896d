"""Large messages, which a rank that also sends may read straight from their sender's memory."""

import contextlib
import os
import signal

import numpy as np
import pytest
from faulting import stop
from harness import SHM
from numpy.testing import assert_array_equal
from polling import eventually

from coterie import DeadlineError, PeerLostError


def keep_sending(world):
    """A large send from rank 1 that stays under way until rank 0 receives tag 9."""
    return world.send(np.zeros(10_000), 0, tag=9, async_op=True) if world.rank == 1 else None


def may_read(pid):
    with contextlib.suppress(PermissionError), open(f"/proc/{pid}/mem", "rb"):
        return True
    return False


@pytest.mark.parametrize("size", [2, 3])
def test_messages_are_right_whichever_way_they_go(size):
    def ranks(world):
        ahead, behind = (world.rank + 1) % size, (world.rank - 1) % size
        for step in range(40):  # The first few of each range of sizes go either way in turn.
            length = [65_537, 300_001, (1 << 20) + 1, 2 << 20, 5_000_003][step % 5]
            values = np.random.default_rng(step).integers(0, 200, length, np.uint8)
            out = [None, np.empty_like(values), np.empty(2 * length, np.uint8)[::2]][step % 3]
            sending = world.send(values + world.rank, ahead, async_op=True)
            assert_array_equal(world.recv(behind, out=out), values + behind)
            sending.wait()

    SHM.run(ranks, size)


@pytest.mark.parametrize("fate", [signal.SIGCONT, signal.SIGKILL])
def test_what_was_pulled_counts_only_once_its_sender_says_so(fate):
    x = np.arange(1, 300_000)

    def ranks(world):
        pid, standing = world.broadcast(os.getpid()), keep_sending(world)
        if world.rank == 0:
            works = [world.send(x, 1, async_op=True) for _ in range(2)]
            world.send(0, 1, tag=1)
            return [work.wait() for work in works], world.recv(1, tag=9)
        world.recv(0, tag=1), world.recv(0)  # The second of its size is the first to be pulled.
        stop(pid)
        out, pulls = np.zeros_like(x), may_read(pid)
        work = world.recv(0, out=out, timeout=2 if fate == signal.SIGCONT else 20, async_op=True)
        eventually(lambda: not pulls or np.array_equal(out, x))
        if fate == signal.SIGKILL:
            os.kill(pid, fate)
            for each in work, standing:
                with pytest.raises(PeerLostError):
                    each.wait()
            return pulls
        with pytest.raises(DeadlineError):
            work.wait()
        out[:] = -1
        os.kill(pid, fate)
        assert_array_equal(world.recv(0), x)
        assert (out == -1).all()
        standing.wait()
        return pulls

    outcome = SHM.outcomes(ranks, 2)[1]
    assert outcome.error is None, outcome.trace
    if not outcome.value:
        pytest.skip("ranks may not read each other's memory here")


def test_a_send_that_was_withdrawn_earlier_is_not_pulled(board):
    def ranks(world):
        x, standing = np.ones(50_000), keep_sending(world)
        if world.rank == 0:
            world.send(x, 1)  # The next of its size would be pulled.
            with pytest.raises(DeadlineError):
                world.send(x, 1, timeout=0.05)
            world.send(np.full(1, 2.0), 1)
            board.post("sent")
            return world.recv(1, tag=9)
        world.recv(0)
        board.when("sent")
        room = np.zeros_like(x)
        world.recv_into(room, 0)
        assert room[0] == 2 and not room[1:].any()
        standing.wait()

    SHM.run(ranks, 2)


def test_sends_and_receives_that_time_out_midway_lose_and_spoil_nothing():
    def ranks(world):
        random, standing = np.random.default_rng(world.rank), keep_sending(world)
        x = np.empty(400_000, int)
        for step in range(150):
            for attempt in range(1, 10**6):
                x[:] = step if world.rank == 0 else -1
                with contextlib.suppress(DeadlineError):
                    timeout = random.uniform(0, 5e-4 * attempt)
                    if world.rank == 0:
                        world.send(x, 1, timeout=timeout)
                    else:
                        assert (world.recv(0, out=x, timeout=timeout) == step).all()
                    break
                x[::512] = -2  # A pull that is still under way would see this.
        world.recv(1, tag=9) if world.rank == 0 else standing.wait()

    SHM.run(ranks, 2)
