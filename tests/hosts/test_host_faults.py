"""Cut links, frozen hosts and busy ranks. Cases that must wait for long do it side by side."""

import ctypes
import math
import signal
import socket
import time

import netns
import numpy as np
import pytest
from meetings import total, values, wait_until_listening
from polling import LONG, eventually
from sockets_of import tcp_listeners, unix_listeners

import coterie

NOTICED_WITHIN = 15
LARGE = 2 << 20  # Elements of float32: more than the sockets' buffers hold.


def blame(call):
    """The ranks that `call` names in its error."""
    try:
        return f"no error, but {call()}"
    except (coterie.PeerLostError, coterie.DeadlineError) as error:
        assert all(f"rank {rank} " in str(error) for rank in error.ranks)
        return error.ranks


# In each case the last rank's link is cut. What the others call is given here.


def idle(world, last):
    eventually(lambda: world.lost, LONG)
    world.barrier()


def in_a_collective(world, last):
    world.all_reduce(np.ones(3))


def in_a_new_subgroup(world, last):
    world.subgroup(range(world.size)).barrier()


def in_the_background(world, last):
    work = world.barrier(async_op=True)
    eventually(work.done, LONG)
    work.wait()


def in_recv(world, last):
    world.recv(last)


def in_recv_from_anyone(world, last):
    world.recv()


def in_send(world, last):
    world.send(np.zeros(LARGE, np.float32), last)


def wait_for_the_last(world, case):
    yield
    yield blame(lambda: case(world, world.size - 1))


def reduce_for_ever(world):
    data = np.ones(LARGE, np.float32)
    yield
    yield blame(lambda: [world.all_reduce(data, out=data) for _ in range(1000)])


def stream_for_ever(world):
    data = np.ones(LARGE, np.float32)
    yield
    move = (lambda: world.recv(0, out=data)) if world.rank else (lambda: world.send(data, 1))
    yield blame(lambda: [move() for _ in range(1000)])


def wait_out(world, stall):
    """While the last rank stalls, others wait for it in a collective, a receive and a send."""
    data, last = np.full(LARGE, world.rank, np.float32), world.size - 1
    yield
    if world.rank == last:
        stall()
        works = [world.send(7, 0, async_op=True), world.recv(1, async_op=True)]
    elif world.rank == 0:
        works = [world.recv(last, async_op=True)]
    else:
        works = [world.send(data, last, async_op=True)]
    assert (world.all_reduce(data) == 3).all()
    results = [work.wait() for work in works]
    assert np.all(results[-1] == [7, None, 1][world.rank])
    lost = world.lost
    return total(world), lost


def say_nothing(pid):
    """Connect to each listener of a rank on this host. Returns how much it said, to its hang-up."""
    with socket.socket(socket.AF_UNIX) as near:
        near.connect(*unix_listeners(pid))
        with socket.create_connection(*tcp_listeners(pid)) as far:
            return [len(sock.recv(4096, socket.MSG_WAITALL)) for sock in (near, far)]


def resume(ranks):
    for rank in ranks:
        rank.resume()


def test_a_cut_link_is_named_within_15_s(job):
    """Meanwhile a frozen host is not taken for one, and a silent stranger is dropped."""
    ports = iter(range(29500, 29600))

    def start(hosts, fn):
        address = f"node0:{next(ports)}"
        ranks = job.ranks(len(hosts), fn, hosts=hosts, address=address, timeout=math.inf)
        values(ranks)
        return ranks

    def waiting_in(case):
        return lambda world: wait_for_the_last(world, case)

    with netns.Network(10) as network, netns.Network(2) as slow:
        *rest, victim = network.hosts
        expected = []
        # Among ten hosts, some have no link yet to the one that is cut.
        cases = [(case, rest) for case in (in_a_collective, in_recv_from_anyone)]
        cases += [(case, rest[:2]) for case in (idle, in_the_background, in_recv, in_send)]
        cases += [(in_a_collective, [rest[0], rest[0], rest[1], rest[1]])]
        for case, hosts in cases:
            *others, _ = start([*hosts, victim], waiting_in(case))
            resume(others)
            expected += [(case.__name__, rank, [len(hosts)]) for rank in others]

        after_the_cut = []
        for case in (in_a_new_subgroup, in_recv):
            *others, _ = start([*rest, victim], waiting_in(case))
            after_the_cut += others
            expected += [(f"{case.__name__}, after the cut", rank, [9]) for rank in others]

        starting = {"address": f"node0:{next(ports)}", "timeout": math.inf}
        starters = [job.rank(0, 3, host=rest[0], **starting)]
        wait_until_listening(starters[0])
        starters.append(job.admitted(1, 3, host=victim, **starting))

        sleepers = start(rest[:3], lambda world: wait_out(world, lambda: None))
        sleepers[-1].freeze()
        resume(sleepers)
        stranger = job.start(say_nothing, sleepers[0].pid, host=rest[0])

        movers = [start(slow.hosts, fn) for fn in (reduce_for_ever, stream_for_ever)]
        for host in slow.hosts:
            host.shell("tc qdisc add dev eth0 root tbf rate 50mbit burst 64kb latency 20ms")
        for ranks in movers:
            resume(ranks)
            expected += [("mid-transfer", rank, [1 - number]) for number, rank in enumerate(ranks)]
        eventually(lambda: min(host.bytes_sent() for host in slow.hosts) > 1 << 20, LONG)

        victim.cut()
        slow.hosts[1].cut()
        cut = time.monotonic()
        resume(after_the_cut)

        found = []
        for name, rank, lost in expected:
            named = rank.value() if rank.speaks_by(cut + NOTICED_WITHIN + 2) else "nobody"
            if named != lost or not 0 < rank.time - cut < NOTICED_WITHIN:
                found.append(f"{name}: named {named}, not {lost}, at {rank.time - cut:.1f} s")
        assert not found, "\n".join(found)
        for number, rank in enumerate(starters):
            assert rank.error(coterie.PeerLostError).ranks == [1 - number]
            assert rank.time - cut < NOTICED_WITHIN

        assert stranger.value() == [0, 0]  # It was dropped, and told nothing.
        time.sleep(max(0, cut + 11 - time.monotonic()))
        sleepers[-1].signal(signal.SIGCONT)
        assert values(sleepers) == [(6, [])] * 3


def test_a_frozen_host_is_named_at_the_deadline(job):
    def call(world):
        large, other = np.zeros(LARGE // 8, np.float32), world.subgroup(range(world.size))
        other.barrier()
        yield
        works = [
            world.all_reduce(1, timeout=0.5, async_op=True),
            other.all_reduce(large, timeout=0.5, async_op=True),
            world.recv(3, timeout=0.5, async_op=True),
        ]
        errors = []
        for work in works:
            with pytest.raises(coterie.DeadlineError) as caught:
                work.wait()
            errors.append(caught.value)
        yield errors

    with netns.Network(3) as network:
        ranks = job.ranks(6, call, hosts=[network.hosts[number] for number in (0, 1, 0, 2, 0, 2)])
        values(ranks)
        for frozen in (ranks.pop(5), ranks.pop(3)):
            frozen.freeze()
        resume(ranks)
        for errors in values(ranks):
            assert [error.ranks for error in errors] == [[3, 5], [3, 5], [3]]
            assert "frozen" in str(errors[0]) and "node2" in str(errors[2])


@pytest.mark.slow
@pytest.mark.timeout(180)
def test_a_rank_that_holds_the_gil_for_a_minute_is_not_declared_dead(job):
    def hold_the_gil():
        assert ctypes.PyDLL(None).sleep(61) == 0

    with netns.Network(2) as network:
        hosts = [network.hosts[number] for number in (1, 0, 1)]
        ranks = job.ranks(
            3,
            lambda world: wait_out(world, hold_the_gil),
            hosts=hosts,
            address="node1:29500",
            timeout=math.inf,
        )
        values(ranks)
        began = time.monotonic()
        resume(ranks)
        assert [rank.value(100) for rank in ranks] == [(6, [])] * 3
        assert min(rank.time for rank in ranks) - began > 60
