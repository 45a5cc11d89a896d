"""What a rank holds, and what it reads while it waits, doesn't grow with the ranks on its host."""

import contextlib
import ctypes
import mmap
import os
import pathlib
import re
import signal
import socket

import numpy as np
import pytest
from faulting import die, others, stop, twin
from harness import SHM
from polling import LONG, eventually
from sockets_of import descriptors

import coterie

MIB = 1 << 20
_MAPPING = re.compile(
    r"^(\w+)-(\w+) rw-s \S+ \S+ (\d+) +/memfd:coterie.*?^Rss: +(\d+)", re.MULTILINE | re.DOTALL
)


def segments():
    """By inode: the start and size of each shared mapping, and whether any of it has been used."""
    found = _MAPPING.findall(pathlib.Path("/proc/self/smaps").read_text())
    return {
        int(inode): (int(start, 16), int(end, 16) - int(start, 16), used != "0")
        for start, end, inode, used in found
    }


def segments_read_during(action):
    """Their pages are taken out of this process's table, which then shows those that come back."""
    for start, size, _ in segments().values():
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
    action()
    return sum(used for _, _, used in segments().values())


def own_bytes(at_start):
    """Of the channels for messages and one-sided calls, once each has been used both ways.

    Half of those that are new are then this rank's. The only segments that it keeps open are the
    one with its pools, and its arena.
    """
    pairs = sum(size for inode, (_, size, _) in segments().items() if inode not in at_start)
    paths = pathlib.Path("/proc/self/fd").iterdir()
    kept = [each.stat().st_size for each in paths if "memfd:coterie" in os.path.realpath(each)]
    return pairs // 2 + max(kept)


def talk(world, window, partners, length):
    """Messages, reads and writes, to and from all of `partners` at once."""
    sends = [world.send(np.full(length, world.rank), each, async_op=True) for each in partners]
    for _ in partners:
        x, source = world.recv(return_source=True)
        assert x.shape == (length,) and (x == source).all()
    coterie.wait_all(sends)
    reads = [window.get(np.empty(length), each, async_op=True) for each in partners]
    for each, x in zip(partners, coterie.wait_all(reads), strict=True):
        assert (x == each).all()
        window.put(np.ones(20), each, length)


def use_everything(world, board, length):
    at_start, counts = segments(), {}
    with world.window(np.full(length + 20, float(world.rank))) as window:
        talk(world, window, others(world, world.rank), length)
        world.barrier()
        held = own_bytes(at_start)
        board.meet("counted", world.rank, range(world.size))

        def wait():
            with pytest.raises(coterie.DeadlineError):
                world.recv(timeout=0.1)
            assert (
                window.get(np.empty(1), (world.rank + 1) % world.size)
                == (world.rank + 1) % world.size
            )

        if world.rank == 0:
            wait()  # It looks once more at each rank that has sent since the last such receive.
            counts["read"] = segments_read_during(wait)
            board.post("read")
        board.when("read")
    x = world.zeros(4096)
    with world.window(x) as window:
        for each in range(world.size):
            window.fetch_add(1, each)
        world.barrier()
    assert world.all_reduce(x, out=x)[0] == world.size**2

    group = twin(world)
    if world.rank != 1:
        with pytest.raises(coterie.DeadlineError):
            group.barrier(timeout=0.1)
    world.barrier()
    counts["descriptors"] = len(descriptors())
    board.meet("over", world.rank, range(world.size))
    if world.rank == 2:
        die()
    with pytest.raises(coterie.PeerLostError):
        world.barrier()
    living = world.shrink()
    x = living.zeros(4096)
    for _ in range(2):
        living.all_reduce(x, out=x)
    living.barrier()
    return counts | {"bytes": held, "after a shrink": len(descriptors())}


@pytest.mark.timeout(400)
@pytest.mark.parametrize("size", [8, 12, pytest.param(48, marks=pytest.mark.slow)])
def test_descriptors_segments_and_reads_are_bounded(board, size):
    outcomes = SHM.outcomes(use_everything, size, board, 10_000, timeout=200, limit=300)
    assert not [each.trace for each in outcomes if each.error]
    counts = [each.value for each in outcomes if each.value]
    most = {name: max(each.get(name, 0) for each in counts) for name in counts[0]}
    print(most)
    assert len(counts) == size - 1
    assert most["descriptors"] < 32 and most["after a shrink"] < 32
    assert MIB < most["bytes"] < 6 * MIB
    # Its own, both channels to the one that it reads from, and those of the ranks that it watches.
    assert 3 <= most["read"] <= 9


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_rank_that_talks_to_255_others():
    def ranks(world):
        at_start = segments() if world.rank == 0 else {}
        with world.window(np.full(10_020, float(world.rank))) as window:
            talk(world, window, [0] if world.rank else others(world, 0), 10_000)
            world.barrier()
            counts = world.rank or (own_bytes(at_start), len(descriptors()))
            world.barrier()
        return counts

    held, open_files = SHM.run(ranks, 256, timeout=600, limit=800)[0]
    print(held, open_files)
    assert 4 * MIB < held < 6 * MIB and open_files < 32


def test_frozen_receivers_that_hold_the_pool_do_not_hold_up_the_living(board):
    """Each takes half of what is left, so in the end even one message doesn't fit."""
    size = 12

    def message(number):
        return np.full(3000 if number < 40 else 300_000, number)

    def ranks(world):
        pids = world.all_gather(os.getpid())
        if world.rank > 1:
            board.post(f"ready.{world.rank}")
            board.when("woken")
            for number in range(8):
                assert np.array_equal(world.recv(0), message(number))
        elif world.rank == 1:
            for number in range(42):
                assert np.array_equal(world.recv(), message(number))
            board.post("received")
        else:
            board.last("ready", range(2, size))
            sends = []
            for frozen in range(2, size):
                stop(pids[frozen])
                sends += [world.send(message(n), frozen, async_op=True) for n in range(8)]
            for number in range(42):
                world.send(message(number), 1)
            board.when("received")
            assert not all(each.done() for each in sends)
            for pid in pids[2:]:
                os.kill(pid, signal.SIGCONT)
            board.post("woken")
            coterie.wait_all(sends)

    SHM.run(ranks, size)


def test_frozen_neighbours_do_not_hide_a_death(board):
    victim, frozen, living = 3, (1, 2, 4), [0, 5]

    def ranks(world):
        pids = world.all_gather(os.getpid())
        board.meet("ready", world.rank, range(6))
        if world.rank not in living:
            return board.when("never")
        if world.rank == 0:
            for rank in frozen:
                stop(pids[rank])
            os.kill(pids[victim], signal.SIGKILL)
        eventually(lambda: world.lost == [victim], LONG)
        board.meet("known", world.rank, living)
        return True

    outcomes = SHM.outcomes(ranks, 6, abandon=(victim, *frozen))
    assert [outcomes[rank].value for rank in living] == [True, True]


def test_what_a_rank_left_for_a_frozen_one_is_read_before_its_end(board):
    """There are more senders than a datagram socket's queue has places."""
    size = 14

    def ranks(world):
        pids = world.all_gather(os.getpid())
        if world.rank == 0:
            board.post("ready")
            board.when("woken")
            eventually(lambda: len(world.lost) == size - 2, LONG)
            return [int(world.recv(source)[-1]) for source in range(2, size)]
        board.when("ready")
        stop(pids[0])
        board.meet("stopped", world.rank, range(1, size))
        if world.rank > 1:
            world.send(np.full(500, world.rank), 0)
            die()
        eventually(lambda: len(world.lost) == size - 2, LONG)
        os.kill(pids[0], signal.SIGCONT)
        return board.post("woken")

    first = SHM.outcomes(ranks, size)[0]
    assert first.value == list(range(2, size)), first.trace


def test_strangers_at_the_local_sockets_change_nothing():
    def ranks(world):
        name = f"\0{world._directory.members[1 - world.rank].socket}"
        with contextlib.ExitStack() as stack:
            for words in b"", b"x", bytes(60), bytes(1000):
                sock = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
                sock.settimeout(LONG)
                sock.connect(f"{name}-segments")
                with contextlib.suppress(ConnectionError):
                    if words:
                        socket.send_fds(sock, [words], [0])
                with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as bell:
                    bell.sendto(words, f"{name}-wake")
                with contextlib.suppress(ConnectionResetError):
                    assert sock.recv(1) == b""
        world.send(world.rank, 1 - world.rank)
        return world.recv(), world.all_reduce(1), world.lost

    assert SHM.run(ranks, 2) == [(1, 2, []), (0, 2, [])]
