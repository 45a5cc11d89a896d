"""grow, with newcomers that are started by hand."""

import logging.handlers
import os
import signal
import time

import netns
import pytest
from faulting import die
from harness import reserved_port
from meetings import Meeting, values
from polling import LONG, eventually

import coterie
from coterie._recovery import growth, join_listener, runner
from coterie._runtime.failures import Blame, Cause


@pytest.fixture
def job():
    with reserved_port() as port, Meeting("127.0.0.1", port) as meeting:
        yield meeting


def standing(group):
    """Also hands on rank 0's state, and checks that all hold the same group."""
    assert group.broadcast_object(None if group.joined else "state") == "state"
    assert group.all_gather(group.ranks[group.rank]).tolist() == group.ranks
    return group.ranks, group.generation, group.joined


def come(address, token, prepare=None, timeout=30):
    if prepare is not None:
        prepare()
    return standing(coterie.join(address, token=token, timeout=timeout))


def members(job, layout, size, fn):
    hosts = (
        [{"_COTERIE_HOST": layout.hosts[rank]} for rank in range(size)] if layout.hosts[1:] else []
    )
    options = {"transport": layout.transport}
    return [job.rank(r, size, fn, env=hosts[r] if hosts else None, **options) for r in range(size)]


def test_newcomers_come_last_and_get_the_state(job, layout):
    def work(world):
        assert world.subgroup([world.rank]).grow().size == 1
        group = world.grow(min_size=5)
        assert world.all_reduce(1) == 3 and not world.joined
        return standing(group)

    early = job.start(come, job.address, job.token)  # While the first ranks are still meeting.
    ranks = members(job, layout, 3, work)
    late = job.start(come, job.address, job.token)
    assert values(ranks) == [([0, 1, 2, 3, 4], 1, False)] * 3
    assert values([early, late]) == [([0, 1, 2, 3, 4], 1, True)] * 2


def test_a_job_outlives_all_its_first_ranks(job):
    def work(group):
        while group.generation < 5:
            if group.size == 1:
                group = group.grow(min_size=2)
            elif group.agree(True) and group.rank == 0:
                die()
            else:
                group = group.shrink()
        yield standing(group)

    def come_and_work(address, token):
        return work(coterie.join(address, token=token, timeout=30))

    first = job.rank(0, 1, work)
    for _ in range(2):
        last = job.start(come_and_work, job.address, job.token)
        with pytest.raises(EOFError):
            first.value()
        first = last
    newest = job.start(come_and_work, job.address, job.token)
    assert [(len(ranks), *rest) for ranks, *rest in values([last, newest])] == [
        (2, 5, False),
        (2, 5, True),
    ]


def test_with_nobody_waiting(job):
    def work(world):
        assert world.grow() is world
        with pytest.raises(coterie.DeadlineError, match="it has 2 ranks and needs 3"):
            world.grow(min_size=3, timeout=0.1)
        with pytest.raises(ValueError, match="Pass address="):
            world.subgroup([0, 1]).grow(min_size=3)
        with pytest.raises(ValueError, match="min_size must be at least 1"):
            world.grow(min_size=0)
        return standing(world)

    assert values(job.ranks(2, work)) == [([0, 1], 0, False)] * 2
    error = job.start(come, job.address, job.token, timeout=0.2).error(coterie.DeadlineError)
    assert "The job may have ended" in str(error)


def test_a_long_wait_for_newcomers_logs_one_warning(job):
    def wait_in_vain(world):
        growth.WARN_AFTER, log = 0, logging.handlers.BufferingHandler(100)
        logging.getLogger("coterie").addHandler(log)
        with pytest.raises(coterie.DeadlineError):
            world.grow(min_size=3, timeout=0.3)
        return [record.getMessage() for record in log.buffer if record.levelname == "WARNING"]

    for (warning,) in values(job.ranks(2, wait_in_vain)):
        assert "in grow: it has 2 ranks and needs 3" in warning


def test_a_wrong_token_is_turned_away_and_harms_nobody(job):
    ranks = job.ranks(2, lambda world: standing(world.grow(min_size=3)))
    job.start(come, job.address, "another").error(coterie.AuthError)
    assert job.start(come, job.address, job.token).value() == ([0, 1, 2], 1, True)
    assert values(ranks) == [([0, 1, 2], 1, False)] * 2


def die_before_the_meeting():
    growth.start_world = lambda *_: die()


def die_in_the_meeting():
    coterie._bootstrap.startup._host = lambda *_: die()


def die_before_the_verdict():
    start = growth.start_world
    growth.start_world = lambda *args: (start(*args), die())


def die_after_the_verdict():
    growth.notify.admitted = lambda *_: die()


def persist(group, size):
    while True:
        try:
            group = group.grow(min_size=size) if group.size < size else group
            group.barrier()
            agreed = group.agree(True)
        except coterie.PeerLostError:
            agreed = False
        if agreed:
            return group.all_gather(os.getpid()).tolist()
        group = group.shrink()


def come_and_persist(address, token, size, fault=None):
    if fault is not None:
        fault()
    return persist(coterie.join(address, token=token, timeout=30), size)


@pytest.mark.parametrize("fault", [die_before_the_meeting, die_in_the_meeting])
def test_a_newcomer_that_dies_on_its_way_in_harms_nobody(job, fault):
    ranks = job.ranks(2, lambda world: standing(world.grow(min_size=3)))
    with pytest.raises(EOFError):
        job.start(come, job.address, job.token, fault).value()
    assert job.start(come, job.address, job.token).value() == ([0, 1, 2], 1, True)
    assert values(ranks) == [([0, 1, 2], 1, False)] * 2


def test_a_newcomer_that_always_fails_gets_a_second_try_but_not_for_ever(job):
    def fail_to_come(address, token):
        tries = []

        def fail(*_):
            tries.append(time.sleep(0 if tries else 1.0))  # The first outlasts grow's timeout.
            raise coterie.PeerLostError("no route")

        growth.start_world = fail
        signal.signal(signal.SIGUSR1, signal.default_int_handler)
        yield
        with pytest.raises(KeyboardInterrupt):
            coterie.join(address, token=token)
        yield len(tries)

    def work(world):
        yield
        world.grow(min_size=2, timeout=1.0)

    both = newcomer, member = job.start(fail_to_come, job.address, job.token), job.rank(0, 1, work)
    values(both)
    for each in both:
        each.resume()
    member.error(coterie.DeadlineError)
    newcomer.signal(signal.SIGUSR1)
    assert newcomer.value() > 1


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(
    "fault",
    [die_before_the_meeting, die_in_the_meeting, die_before_the_verdict, die_after_the_verdict],
)
def test_a_member_dies_during_a_grow(job, victim, fault):
    def work(world):
        if world.rank == victim:
            fault()
        return persist(world, 4)

    ranks = job.ranks(3, work)
    ranks.append(job.start(come_and_persist, job.address, job.token, 4))
    with pytest.raises(EOFError):
        ranks.pop(victim).value()
    began = time.monotonic()
    ranks.append(job.start(come_and_persist, job.address, job.token, 4))
    first, *rest = values(ranks)
    assert rest == [first] * 3 and first[:2] == [rank.pid for rank in ranks[:2]]
    assert sorted(first) == sorted(rank.pid for rank in ranks)
    # No rank has sat out a deadline.
    assert time.monotonic() - began < join_listener.RENDEZVOUS_TIME


def test_a_rank_that_was_left_out_learns_so_after_the_others_have_grown(job):
    """Over TCP, ranks that it has no link to would otherwise seem to have exited."""

    def work(world):
        runner.SILENCE = 1.0
        yield
        if world.rank == 2:
            eventually(lambda: runner.native.is_evicted(world), LONG)
            yield [runner._has_exited(world, Blame(rank, Cause.DIED, "", "", 0)) for rank in (0, 1)]
            world.shrink(min_size=1)
        with world, world.shrink() as shrunk:
            group = shrunk.grow(min_size=3)
        yield standing(group)

    ranks = job.ranks(3, work, transport="tcp")
    values(ranks)
    ranks[2].freeze()
    for rank in ranks:
        rank.resume()
    newcomer = job.start(come, job.address, job.token)
    assert values([*ranks[:2], newcomer]) == [([0, 1, 3], 2, joined) for joined in (0, 0, 1)]
    ranks[2].signal(signal.SIGCONT)
    assert ranks[2].value() == [False, False]
    ranks[2].resume()
    assert ranks[2].error(coterie.ClosedError).reason == "left out"


def test_a_newcomer_finds_rank_0_on_another_host():
    def work(world):
        if world.agree(True) and world.rank == 0:
            die()
        return standing(world.shrink().grow(min_size=3))

    with netns.Network(4) as network, Meeting("node0", 29500) as job:
        _, *ranks = job.ranks(3, work, hosts=network.hosts)
        addresses = [f"node{number}:29500" for number in range(3)]
        newcomer = job.start(come, addresses, job.token, host=network.hosts[3])
        assert values([*ranks, newcomer]) == [([1, 2, 3], 2, joined) for joined in (0, 0, 1)]
