"""What is particular to windows on RDMA. The tests of tests/rma run on it too."""

import ctypes
import errno
import os
import resource
import signal
import socket
import struct

import numpy as np
import pytest
from faulting import stop
from harness import Layout
from meetings import checked_init, values
from numpy.testing import assert_array_equal
from on_verbs import VERBS, limit_locked_memory, pinned

import coterie


def test_reads_and_writes_need_nothing_of_the_target_s_process():
    def job(world):
        pid = int(world.all_gather(os.getpid())[1])
        x, out = np.arange(200_000), np.zeros(200_000, int)
        array = np.zeros_like(x)
        with world.window(array) as win:
            assert win._routes()[1 - world.rank] == "verbs"
            if world.rank == 0:
                stop(pid)
                win.put(x, 1)
                assert_array_equal(win.get(out, 1), x)
                os.kill(pid, signal.SIGCONT)
            world.barrier()
            assert world.rank == 0 or (array == x).all()

    VERBS.run(job, 2)


def test_signalling_every_request_without_credits_overruns_and_the_policy_does_not():
    def job(world):
        x, array = np.arange(2000), np.zeros(2000, int)
        with world.window(array, queue_depth=8) as win:
            if world.rank == 0:
                win.put_blocks(x, 1, x, x, 1)
                assert win.stats() == {"posted": 2000, "signalled": 500, "peak_outstanding": 8}
                win._tune(reckless=True)
                with pytest.raises(coterie.CoterieError, match="completion queue overran"):
                    win.put_blocks(x, 1, x, x, 1)
            world.barrier()
            assert world.rank == 0 or (array == x).all()

    VERBS.run(job, 2)


@pytest.mark.parametrize("staged", [False, True])
def test_a_write_overtakes_a_read_unless_there_is_a_fence(staged):
    def job(world):
        array = np.zeros(300, int)
        passing = np.zeros(100, int) if staged else array[200:]
        with world.window(array) as win:

            def count_stale(fence):
                batch, stale = win.batch(1), 0
                batch.get(passing, 0)
                if fence:
                    batch.fence()
                batch.put(passing, 100)
                for step in range(1, 41):
                    win.put(np.full(100, step), 1, 0)
                    batch.submit().wait()
                    stale += (win.get(np.zeros(100, int), 1, 100) != step).any()
                return stale

            counts = [count_stale(False), count_stale(True)] if world.rank == 0 else None
            world.barrier()
            return counts

    without, with_fence = VERBS.run(job, 2)[0]
    assert without > 0 and with_fence == 0


def test_memory_is_registered_only_while_it_is_in_use():
    def job(world):
        size = 1 << 20
        world.all_to_all(np.ones(2))
        before, array = pinned(), np.zeros(size, np.uint8)
        with world.window(array) as win:
            assert pinned() - before >= size
            win.put(array[:1], 1 - world.rank)
            idle = pinned()
            for value in range(1, 4):  # Likely at one address, and on new pages each time.
                win.put(np.full(size, value, np.uint8), 1 - world.rank)
                assert (win.get(np.empty(size, np.uint8), 1 - world.rank) == value).all()
                assert pinned() == idle
            world.barrier()  # The other rank may still be reading this one's array.
            if os.fork() == 0:
                os._exit(0)
            os.wait()
            array[:] = 0
            world.barrier()
            win.put(np.uint8(9), 1 - world.rank, 5)
            world.barrier()
            assert array.sum() == 9
        assert pinned() == before

    VERBS.run(job, 2)


def test_what_the_limit_on_locked_memory_refuses_is_staged_or_served(job):
    def rank(options):
        limit_locked_memory(64 << 20)
        with checked_init(**options) as world:
            x, before = np.arange(300_000), pinned()
            if world.rank == 0:  # Room for a ring, but not for an array.
                resource.setrlimit(resource.RLIMIT_MEMLOCK, (before + (1200 << 10),) * 2)
            array = np.zeros_like(x)
            win = world.window(array)
            win.put(x, 1 - world.rank)
            assert_array_equal(win.get(np.zeros_like(x), 1 - world.rank), x)
            world.barrier()
            assert_array_equal(array, x)
            assert world.rank == 1 or pinned() - before == 1 << 20
            return win._routes()[1 - world.rank]

    ranks = [job.start(rank, job.options(r, 2), env={"_COTERIE_HOST": r}) for r in range(2)]
    assert values(ranks) == ["verbs", "served"]


def test_a_registration_ends_before_a_shared_array_s_pages_are_swapped():
    def job(world):
        pid = int(world.all_gather(os.getpid())[1])
        array = world.zeros(20_000)
        win = world.window(array)
        if world.rank != 2:
            pair = world.subgroup([0, 1])
            pair.all_reduce(pair.zeros(1024))  # Only a group with its own channel lends arrays.
            pair.barrier()
        if world.rank == 0:
            before = pinned()
            stop(pid)
            with pytest.raises(coterie.DeadlineError):
                pair.all_reduce(array, out=array, timeout=0.1)
            assert before - pinned() >= array.nbytes
            os.kill(pid, signal.SIGCONT)
        world.barrier()
        if world.rank == 2:
            with pytest.raises(coterie.CoterieError):
                win.put(1.0, 0, timeout=0.3)
        world.barrier()

    Layout(hosts="aab").run(job, 3)


def hide_that_forks_copy_pinned_pages():
    """libibverbs asks by a netlink socket. Refused that, it acts as it does before Linux 5.12."""
    load, unless_equal, answer = 0x20, 0x15, 0x06
    call_socket, netlink_rdma, fail, allow = 41, 20, 0x50000, 0x7FFF0000
    steps = [(load, 0, 0, 0), (unless_equal, 0, 5, call_socket)]
    steps += [(load, 0, 0, 16), (unless_equal, 0, 3, socket.AF_NETLINK)]
    steps += [(load, 0, 0, 32), (unless_equal, 0, 1, netlink_rdma)]
    steps += [(answer, 0, 0, fail | errno.EPROTONOSUPPORT), (answer, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in steps))
    set_seccomp, with_filter = 22, 2
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    assert ctypes.CDLL(None).prctl(set_seccomp, with_filter, program, 0, 0) == 0


def test_on_an_old_kernel_a_fork_spares_the_queues_and_the_child_has_the_shared_arrays(job):
    def rank(options):
        hide_that_forks_copy_pinned_pages()
        with checked_init(**options) as world:
            enabled = 1
            assert ctypes.CDLL("libibverbs.so.1").ibv_is_fork_initialized() == enabled
            other, shared = 1 - world.rank, world.zeros(5000, int)[1:]
            with world.window(shared) as win, world.window(np.zeros(5000)) as private:
                assert win._routes()[other] == "verbs" != private._routes()[other]
                if (child := os.fork()) == 0:
                    os._exit(int(shared[:-1].any()))
                assert os.waitpid(child, 0)[1] == 0
                win.put(np.array([7]), other, len(shared) - 1)
                world.barrier()
                assert shared[-1] == 7

    values([job.start(rank, job.options(r, 2, transport="verbs")) for r in range(2)])
