"""Hands the core each plan that it asks for. It asks once, whatever lengths and tags come."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from coterie import _native
from coterie._plans import (
    all_reduce,
    barrier,
    broadcast,
    cost,
    pairwise,
    reduce,
    reduce_scatter,
    scan,
    slicing,
)
from coterie._plans.steps import Plan, Step
from coterie._plans.topology import Topology


def _all_gather(plan: Plan) -> None:
    cost.choose_all_gather(plan.topology)(plan)


def _all_to_all(plan: Plan, described: bool) -> None:
    cost.pairs(plan.topology).all_to_all(plan, described)


def _gather(plan: Plan, root: int) -> None:
    cost.pairs(plan.topology).gather(plan, root)


def _scatter(plan: Plan, root: int) -> None:
    cost.pairs(plan.topology).scatter(plan, root)


def _rotate(plan: Plan, by: int) -> None:
    pairwise.shift(plan, by, periodic=True)


def _shift(plan: Plan, by_plus_size: int) -> None:
    pairwise.shift(plan, by_plus_size - plan.size, periodic=False)


def _exchange(plan: Plan, count: int, *ranks: int) -> None:
    pairwise.exchange(plan, ranks[:count], ranks[count:], described=True)


# In the order of Algorithm in native/communicator/planner.hpp.
_WITHOUT_ARGUMENTS: tuple[cost.Algorithm, ...] = (
    barrier.barrier,
    all_reduce.everyone_reduces,
    all_reduce.tree,
    all_reduce.slices,
    all_reduce.shared_slices,
    reduce_scatter.slices,
    _all_gather,
)
_ALGORITHMS: tuple[Callable[..., None], ...] = (
    *_WITHOUT_ARGUMENTS,
    _all_to_all,
    scan.chain,
    reduce.funnel,
    reduce.slices,
    _gather,
    _scatter,
    broadcast.tree,
    _rotate,
    _shift,
    _exchange,
)


class Planner(_native.Planner):
    """One rank's place in a topology. Groups that are alike share one."""

    def __init__(self, topology: Topology, rank: int, signing_key: bytes) -> None:
        self.topology = topology
        self.rank = rank
        self.size = topology.size
        self.capacity = cost.capacity(topology)
        choices = [(least, _ALGORITHMS.index(each)) for least, each in cost.all_reduces(topology)]
        write = functools.partial(_write, topology, rank)
        slices = len(slicing.slice_owners(topology))
        cuts = slices, slicing.is_flat(topology), cost.most_bundled(topology)
        super().__init__(rank, self.size, self.capacity, *cuts, choices, write, signing_key)

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def of(topology: Topology, rank: int, signing_key: bytes) -> Planner:
        return Planner(topology, rank, signing_key)


def _write(
    topology: Topology, rank: int, algorithm: int, arguments: Sequence[int]
) -> tuple[list[Step], int]:
    plan = Plan(topology, rank)
    _ALGORITHMS[algorithm](plan, *(arguments if algorithm >= len(_WITHOUT_ARGUMENTS) else ()))
    steps = plan.steps
    return steps, cost.lap(topology, steps)
