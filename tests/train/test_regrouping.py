"""Ranks are killed at each call that a step or a regroup makes, and no step is lost or doubled."""

import contextlib
import itertools
import signal

import pytest
from faulting import die, others
from harness import SHM, Layout
from training import adam, assert_same, gradients, model, serial

import coterie
from coterie._plans.topology import Topology
from coterie.train import LossScaler, ShardedOptimizer, _replicas

# For the three dtypes of the model: the gradients' presence, 3 reductions and 3 shifts, the
# scaler's flag, and 3 gathers. A regroup makes an offer, an exchange and 3 gathers.
CALLS_IN_A_STEP, CALLS_IN_A_REGROUP = 11, 5


def after_calls(group, count, action):
    """Run `action` once `count` calls of the group have finished on this rank."""
    finished = itertools.count(1)

    def counted(call):
        def wrapper(*arguments, **options):
            result = call(*arguments, **options)
            if next(finished) == count:
                action()
            return result

        return wrapper

    names = "all_reduce reduce_scatter shift all_gather all_gather_object all_to_all_object"
    for name in names.split():
        setattr(group, name, counted(getattr(group, name)))
    if count == 0:
        action()


def fail():
    raise coterie.PeerLostError("the last message was lost on this rank alone")


class Run:
    """Its scale doubles at each step, and the step must be the optimizer's own."""

    def __init__(self, group, seed=0, replicas=2):
        self.params, self.scaler = model(seed), LossScaler(group, 1, growth_interval=1)
        options = {"scaler": self.scaler, "replicas": replicas, "lr": 9 if seed else 0.1}
        self.optimizer = ShardedOptimizer(group, self.params, adam, **options)

    def until(self, group, steps):
        for step in range(self.optimizer.steps, steps):
            found = gradients(step, group).items()
            self.optimizer.step({name: self.scaler.scale(x).astype(x.dtype) for name, x in found})
        self.check(steps)

    def check(self, steps):
        assert (self.optimizer.steps, self.scaler.loss_scale) == (steps, 2**steps)
        assert_same(self.params, serial(steps))


def survivors_of(outcomes, victims):
    for rank, outcome in enumerate(outcomes):
        assert outcome.error is None, outcome.trace
        assert outcome.exitcode == (-signal.SIGKILL if rank in victims else None)
    return [outcome.value for rank, outcome in enumerate(outcomes) if rank not in victims]


def lose_a_rank_in_a_step(world, victim, count, done, undo):
    group = world.subgroup(range(world.size))
    run = Run(group)
    run.optimizer.regroup(group)
    run.until(group, done)
    world.barrier()
    if world.rank == victim:
        after_calls(group, count, die)
    elif count == CALLS_IN_A_STEP and world.rank == others(world, victim)[0]:
        after_calls(group, count, fail)
    finished = False
    with contextlib.suppress(coterie.PeerLostError):
        run.until(group, done + 1)
        finished = True
    rest = world.subgroup(others(world, victim))
    run.optimizer.regroup(rest, done if undo else None)
    run.check(resumed := run.optimizer.steps)
    run.until(rest, done + 3)
    return finished, resumed


@pytest.mark.parametrize("count", range(CALLS_IN_A_STEP + 1))
def test_a_rank_may_die_anywhere_in_a_step(count):
    victim = count % 4
    for done, undo in [(2, False), (count % 2 * 2, True)]:
        outcomes = SHM.outcomes(lose_a_rank_in_a_step, 4, victim, count, done, undo)
        finished, resumed = zip(*survivors_of(outcomes, [victim]), strict=True)
        assert set(resumed) in ({done}, {done + 1})
        if undo or any(finished):
            assert resumed[0] == (done if undo else done + 1)
        assert finished == (False, *[count == CALLS_IN_A_STEP] * 2)


def test_one_survivor_of_two_has_everything(layout):
    survivors_of(layout.outcomes(lose_a_rank_in_a_step, 2, 0, 9, 2, False), [0])


@pytest.mark.parametrize("count", range(CALLS_IN_A_REGROUP + 1))
def test_a_rank_may_die_while_newcomers_are_admitted(count):
    def job(world):
        is_new = world.rank >= 3
        first = world.subgroup([world.rank] if is_new else range(3))
        run = Run(first, seed=world.rank * is_new)
        if not is_new:
            run.until(first, 2)
        grown = world.subgroup(range(5))
        world.barrier()
        if world.rank == 1:
            after_calls(grown, count, die)
        elif world.rank in (0, 3):  # These get no further than the victim.
            with contextlib.suppress(coterie.PeerLostError):
                after_calls(grown, count, fail)
        with contextlib.suppress(coterie.PeerLostError):
            run.optimizer.regroup(grown)
        rest = world.subgroup([4, 0, 3, 2])
        run.optimizer.regroup(rest)
        run.check(2)
        run.until(rest, 4)

    survivors_of(SHM.outcomes(job, 5), [1])


def test_the_first_regroup_copies_rank_0_and_needs_no_replicas_to_grow():
    def job(world):
        pair = world.split(world.rank < 2)
        run = Run(pair, seed=world.rank, replicas=1)
        if world.rank < 2:
            run.optimizer.regroup(pair)
            run.until(pair, 2)
        for _ in range(2):
            run.optimizer.regroup(world, 2)
        run.until(world, 3)

    SHM.run(job, 3)


@pytest.mark.parametrize("hosts", ["aabb", "aaab"])
def test_the_state_outlives_a_whole_host(hosts):
    def job(world):
        run = Run(world)
        run.until(world, 2)
        run.optimizer.regroup(rest := world.split(hosts[world.rank]))
        run.until(rest, 3)

    Layout(hosts=hosts).run(job, 4)


def test_copies_lie_on_distinct_ranks_and_on_as_many_hosts_as_they_can():
    for hosts, replicas in itertools.product(itertools.product("abc", repeat=5), (1, 2, 3, 9)):
        holdings, copies = _replicas.place(Topology.of(hosts), replicas), min(replicas, 5)
        for owner in range(5):
            holders = [rank for rank, some in enumerate(holdings) for one in some if one == owner]
            assert holdings[owner][0] == owner and len(holders) == len(set(holders)) == copies
            assert len({hosts[rank] for rank in holders}) == min(copies, len(set(hosts)))
    assert {len(some) for some in _replicas.place(Topology.of("aaabbbccc"), 2)} == {2}


def test_state_that_is_gone_is_not_made_up():
    def job(world):
        first = world.split(world.rank < 4)
        run = Run(first)
        if world.rank < 4:
            run.until(first, 3)
        with pytest.raises(ValueError, match="can't go on from step 0"):
            run.optimizer.regroup(world, 0)
        with pytest.raises(coterie.MismatchError, match="steps=2"):
            run.optimizer.regroup(world, 3 - world.rank % 2)
        rest = world.split(world.rank in (0, 3, 4) or None)
        if rest is not None:
            with pytest.raises(coterie.CoterieError, match="don't hold all"):
                run.optimizer.regroup(rest)
        if world.rank < 4:
            run.until(first, 4)

    SHM.run(job, 5)
