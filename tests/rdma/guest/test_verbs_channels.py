"""Collectives and messages on queue pairs. The other folders' tests run on them too."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from faulting import busy_twin, die, stop
from meetings import checked_init, values
from numpy.testing import assert_array_equal
from on_verbs import VERBS, count, pinned, queue_pairs
from polling import eventually
from sockets_of import descriptors

import coterie
from coterie._bootstrap import rdma


def test_rings_of_unequal_and_tiny_sizes_carry_any_length(job):
    def rank(options, ring):
        rdma.ring_size = lambda peers: ring
        with checked_init(**options) as world:
            assert pinned() == 2 * ring + 4096
            other = 1 - world.rank
            for size in [0, 1, 95, 4063, 4064, 4065, 8191, 70_001, 300_007]:
                x = np.random.default_rng(size).integers(0, 100, size, np.uint8)
                assert_array_equal(world.all_reduce(x), 2 * x)
                work = world.send(x, other, async_op=True)
                assert_array_equal(world.recv(other), x)
                work.wait()

    rings = enumerate([4096, 65536])
    values([job.start(rank, job.options(r, 2, transport="verbs"), ring) for r, ring in rings])


def test_a_flood_to_a_frozen_rank_waits_for_credit_and_loses_nothing():
    def job(world):
        pid = int(world.all_gather(os.getpid())[1])
        x = np.zeros(1, int)
        if world.rank == 1:
            return [int(world.recv(0, out=x)[0]) for _ in range(601)]
        world.send(x, 1)
        stop(pid)
        for x[0] in range(1, 601):
            world.send(x, 1)
        os.kill(pid, signal.SIGCONT)

    not_ready = count("send_rnr_err")
    assert VERBS.run(job, 2)[1] == list(range(601))
    assert count("send_rnr_err") == not_ready


def test_a_killed_rank_is_named_by_a_sender_and_by_an_idle_receiver(board):
    def job(world):
        world.all_to_all(np.ones(3))
        if world.rank == 1:
            world.recv(0)
            if os.fork() == 0:  # A child must not keep the connections alive.
                board.when("over")
                os._exit(0)
            die()
        with pytest.raises(coterie.PeerLostError) as caught:
            while world.rank == 0:
                world.send(np.ones(50_000), 1)
            world.recv(1)
        assert caught.value.ranks == [1] and "RDMA" not in str(caught.value)
        with pytest.raises(coterie.PeerLostError):
            world.barrier()
        return world.subgroup([0, 2]).all_reduce(1)

    outcomes = VERBS.outcomes(job, 3, abandon=[1])
    board.post("over")
    assert [each.value for each in outcomes] == [2, None, 2], [each.trace for each in outcomes]


def test_a_cut_fabric_is_noticed_by_ranks_that_only_wait_though_tcp_is_well(job, change):
    def wait(world):
        world.send(0, 1 - world.rank)
        world.recv(1 - world.rank)
        world.barrier()
        yield
        world.recv(1 - world.rank, timeout=600)

    ranks = job.ranks(2, wait, transport="verbs")
    values(ranks)
    change("ip link set d0 down", "ip link set d0 up")
    for rank in ranks:
        rank.resume()
    errors = [rank.error(coterie.PeerLostError) for rank in ranks]
    assert [error.ranks for error in errors] == [[1], [0]]
    assert all("RDMA" in str(error) for error in errors), errors


def test_a_waiting_rank_is_woken_by_its_completion_channel():
    def wakings():  # The service thread's, which alone waits for descriptors.
        tasks = Path("/proc/self/task").iterdir()
        service = next(task for task in tasks if (task / "comm").read_text() == "coterie\n")
        status = (service / "status").read_text()
        return int(status.partition("voluntary_ctxt_switches:")[2].split()[0])

    def job(world):
        world.send(0, 1 - world.rank)
        world.recv(1 - world.rank)
        before = wakings()
        for _ in range(20):
            if world.rank == 0:
                time.sleep(0.04)
                world.send(0, 1)
            else:
                world.recv(0)
        return wakings() - before

    assert VERBS.run(job, 2)[1] >= 10


def test_a_fork_harms_nothing_and_a_close_gives_everything_back():
    def held():
        return pinned(), queue_pairs(), len(descriptors())

    def of_the_device():
        return [each for each in descriptors() if "infiniband" in each]

    def job(world):
        world.send(0, 1 - world.rank)  # A new group starts on the connection for messages.
        world.recv(1 - world.rank)
        before = held()
        world.barrier()
        group = busy_twin(world)
        assert held()[:2] == (before[0] * 3 // 2, 6) and of_the_device()
        if (child := os.fork()) == 0:
            inherited = of_the_device()
            del group
            world.close()
            os._exit(len(inherited))
        assert os.waitpid(child, 0)[1] == 0
        assert (group.all_reduce(np.ones(50_000)) == 2).all()
        group.close()
        eventually(lambda: held() == before)
        world.barrier()
        world.close()
        assert pinned() == 0 and not of_the_device()

    VERBS.run(job, 2)
