"""A failure and the agreement after it take few links and few messages, in a job of many hosts."""

import collections
import functools
import math
import os
import signal
import time

import many_hosts
import pytest
from faulting import stop
from harness import TCP
from simulator import calls
from sockets_of import tcp_connections

import coterie
from coterie._recovery import runner


def count_messages():
    """From now on, the ranks to which this process sends each message of an agreement."""
    sent = []

    def counted(send, group, ranks, *rest):
        sent.extend(ranks)
        send(group, ranks, *rest)

    for name in "post", "conclude":
        setattr(runner.native, name, functools.partial(counted, getattr(runner.native, name)))
    return sent


def test_an_agreement_goes_through_its_leader():
    def ranks(world):
        sent, before = count_messages(), len(tcp_connections())
        assert world.agree(True) and not world.agree(world.rank != 3)
        opened = len(tcp_connections()) - before
        world.barrier()
        return collections.Counter(sent), opened

    leader, *others = TCP.run(ranks, 6)
    assert leader[0].keys() == {1, 2, 3, 4, 5} and max(leader[0].values()) <= 2 * 3
    for sent, opened in others:
        assert sent.keys() == {0} and sent[0] <= 2 * 2 and opened <= 2


def test_a_rank_that_has_decided_answers_those_whom_the_leader_did_not_tell(layout, board):
    def ranks(world):
        if world.rank == 0:
            conclude = runner.native.conclude

            def tell_only_rank_1(group, _, *rest):
                conclude(group, [1], *rest)
                board.when("decided.1")
                os._exit(0)

            runner.native.conclude = tell_only_rank_1
        verdict = world.agree(True)
        board.meet("decided", world.rank, [1, 2, 3])
        return verdict

    assert [each.value for each in layout.outcomes(ranks, 4)] == [None, True, True, True]


def test_a_follower_that_never_votes_does_not_hold_up_the_decision(layout, board):
    def ranks(world):
        if world.rank == 2:
            post = runner.native.post
            runner.native.post = lambda *args: (post(*args), board.last("decided", [0, 1, 3]))
        verdict = world.agree(True, timeout=math.inf)
        board.meet("decided", world.rank, range(4))
        return verdict, world.all_reduce(1)

    assert layout.run(ranks, 4) == [(True, 4)] * 4


def test_late_leaders_are_left_out_at_the_timeout_of_a_rank_that_follows_them(board):
    def ranks(world):
        if world.rank < 2:
            return board.when("agreed")
        board.meet("start", world.rank, range(2, 7))
        verdict = world.agree(True, timeout=0.5 if world.rank == 6 else 60)
        group = world.shrink()
        if group.rank == 0:
            board.post("agreed")
        return verdict, group.ranks

    assert TCP.run(ranks, 7, timeout=60, limit=40)[2:] == [(True, [2, 3, 4, 5, 6])] * 5


def test_a_failure_spreads_past_a_frozen_rank(board):
    def ranks(world):
        pid = world.broadcast(os.getpid(), root=1)
        board.meet("ready", world.rank, range(world.size))
        if world.rank == 1:
            return board.when("over")
        if world.rank == 0:
            stop(pid)
            world.abort("enough")
        with pytest.raises(coterie.ClosedError, match="enough"):
            world.recv(world.rank)  # This asks no other rank.
        board.meet("told", world.rank, {*range(world.size)} - {1})
        if world.rank == 0:
            os.kill(pid, signal.SIGCONT)
            board.post("over")

    TCP.run(ranks, 10)


@pytest.mark.slow
def test_ranks_that_finish_early_are_not_taken_for_dead():
    def ranks(world):
        if world.rank % 2:
            return time.sleep(world.rank / 1000)
        # These open links to ranks just as those leave.
        for rank in range(1, world.size, 2):
            world.send(1, rank, async_op=True, synchronous=True)
        for rank in range(1, world.size, 2):
            with pytest.raises(coterie.PeerLostError) as caught:
                world.recv(rank)
            assert "killed" not in str(caught.value)

    for _ in range(5):
        TCP.run(ranks, 24)


def make_calls(world):
    yield calls.sent(world, [8 * world.size])
    yield calls.sent(world, [8192 * world.size])


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_64_hosts_send_and_connect_as_the_simulator_counts():
    size = 64

    def compare(results):
        topology, connected = results[0][0], [set() for _ in results]
        for name, length in results[0][1]:
            count = calls.counted_call(name, topology, length)
            assert [moved[name, length][1] for _, moved in results] == count.network_bytes, name
            connected = [*map(set.union, connected, count.connected)]
        # A barrier ends init. It includes the ring along which deaths are told.
        return [*map(set.union, connected, calls.counted_call("barrier", topology, 0).connected)]

    with many_hosts.job(make_calls, size) as (_, ranks):
        expected = compare(many_hosts.values(ranks))
        assert [many_hosts.linked_hosts(rank.pid) for rank in ranks] == expected
        assert max(map(len, expected)) < 3 * math.log2(size)
        compare(many_hosts.step(ranks))


def lose_a_rank(world):
    # On a busy machine, a leader that is slow to answer would have the others look past it.
    runner.SILENCE = runner._ANSWER_SECONDS = many_hosts.PATIENCE
    world.all_reduce(1)
    sent = count_messages()
    yield
    with pytest.raises(coterie.PeerLostError) as caught:
        while True:
            world.all_reduce(1)
    group = world.shrink()
    yield caught.value.ranks, sum(rank in group.ranks for rank in sent)
    yield group.all_reduce(world.rank)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_64_hosts_lose_a_rank_and_shrink():
    size, victim = 64, 0

    def links(ranks):
        return [len(many_hosts.linked_hosts(rank.pid)) for rank in ranks]

    with many_hosts.job(lose_a_rank, size) as (_, ranks):
        many_hosts.values(ranks)
        before = links(ranks)
        for rank in ranks:
            rank.resume()
        ranks.pop(victim).signal(signal.SIGKILL)
        blamed, messages = zip(*many_hosts.values(ranks), strict=True)
        after = links(ranks)
        assert set(many_hosts.step(ranks)) == {sum(range(size)) - victim}
    counts = {"messages": sum(messages), "pairs before": sum(before) // 2}
    counts |= {"pairs after": sum(after) // 2, "most but the leader's": max(after[1:])}
    print(counts)
    assert all(each == [victim] for each in blamed)
    # Two go from each follower to the leader and three back, and a few cross the decision.
    assert counts["messages"] <= 6 * size
    assert counts["pairs after"] <= counts["pairs before"] + size * (math.log2(size) + 2)
    assert counts["most but the leader's"] < size // 2
