"""recv_into, and a probe that doesn't wait."""

import os

import numpy as np
import pytest
from harness import SHM
from polling import eventually

import coterie


def test_any_array_that_fits_lands_at_the_start(layout):
    lengths = [0, 3, 5_000, 100_000]  # Whole, streamed, and after a handshake.

    def job(world):
        for async_op in (False, True):
            for tag, length in enumerate(lengths):
                sent = np.arange(2 * length, dtype="i4").reshape(2, length)
                if world.rank == 1:
                    world.send(sent, 0, tag=tag)
                    continue
                room = np.full(100_001, -1, "i8")
                found = world.recv_into(room, tag=None, async_op=async_op)
                assert (found.wait() if async_op else found) == (1, tag, sent.nbytes)
                assert room[:length].tobytes() == sent.tobytes()
                assert (room[length:] == -1).all()

    layout.run(job, 2)


def test_strided_buffers_and_others_keep_what_is_not_written():
    def job(world):
        grid, swapped, plain = np.zeros((4, 3)), np.full(2, 7, ">u2"), bytearray(b"....")
        for message, buffer in (
            (np.array([1.0, 2.0]), grid[:, 1]),
            (b"ab", swapped),
            (b"a", plain),
        ):
            world.send(message, 0)
            world.recv_into(buffer, 0)
        assert grid.tolist() == [[0, 1, 0], [0, 2, 0], [0, 0, 0], [0, 0, 0]]
        assert (swapped.tobytes(), plain) == (b"ab\0\7", b"a...")

    SHM.run(job, 1)


def test_a_message_that_is_too_long_is_dropped_and_an_object_stays(layout):
    def job(world):
        if world.rank == 1:
            for length in (3, 100_000, 1):
                world.send(np.ones(length), 0)
            return world.send_object("kept", 0)
        room = np.zeros(2)
        for nbytes in (24, 800_000):
            with pytest.raises(ValueError, match=f"{nbytes} bytes, but the buffer has room for 16"):
                world.recv_into(room, 1)
        assert world.recv_into(room, 1) == (1, 0, 8) and room.tolist() == [1, 0]
        with pytest.raises(ValueError, match=r"is an object\. It is still there"):
            world.recv_into(room, 1)
        assert world.recv_object(1) == "kept"

    layout.run(job, 2)


def test_a_poll_finds_what_has_come_and_notices_a_death(layout):
    def job(world):
        assert world.probe(tag=1, poll=True) is None
        with pytest.raises(ValueError, match="can't have async_op"):
            world.probe(poll=True, async_op=True)
        world.barrier()
        if world.rank == 1:
            world.send(np.ones(5), 0, tag=1, synchronous=True)
            os._exit(1)
        assert eventually(lambda: world.probe(poll=True)).nbytes == 40
        assert world.probe(tag=2, poll=True) is None
        world.recv(1, tag=1)
        with pytest.raises(coterie.PeerLostError):
            eventually(lambda: world.probe(1, poll=True))
        return "noticed"

    assert layout.outcomes(job, 2)[0].value == "noticed"
