"""The collectives in which every block goes straight to the one rank that wants it."""

from __future__ import annotations

from collections.abc import Sequence

from coterie._plans.barrier import barrier
from coterie._plans.steps import DESCRIPTORS_IN, DESCRIPTORS_OUT, IN, OUT, Plan, Source, own


def exchange(plan: Plan, targets: Sequence[int], sources: Sequence[int], described: bool) -> None:
    """Input block i goes to `targets[i]`, and output block i comes from `sources[i]`.

    A block's first chunk gives its length. If `described`, its descriptor goes ahead of it.
    This checks no signatures but those of `sources`.
    """
    buffers = [(DESCRIPTORS_IN, DESCRIPTORS_OUT), (IN, OUT)] if described else [(IN, OUT)]
    # Ranks start with different targets, so that they don't all send to the same one at once.
    order = sorted(range(len(targets)), key=lambda i: (targets[i] - plan.rank) % plan.size)
    for given, _ in buffers:
        for i in order:
            if targets[i] != plan.rank:
                plan.send(given.block(i), [targets[i]])
    plan.stage += 1
    for given, taken in buffers if sources else []:
        origins = [
            own(given.block(targets.index(rank))) if rank == plan.rank else Source(rank)
            for rank in sources
        ]
        for i, origin in enumerate(origins):
            plan.learn(taken.block(i), origin)
        plan.place(taken)
        for i in sorted(range(len(sources)), key=lambda i: (plan.rank - sources[i]) % plan.size):
            plan.receive(origins[i], taken.block(i))


def all_to_all(plan: Plan, described: bool) -> None:
    exchange(plan, range(plan.size), range(plan.size), described)


def gather(plan: Plan, root: int) -> None:
    barrier(plan, lambda source, target: target == root)
    exchange(plan, [root], range(plan.size) if plan.rank == root else [], described=False)


def scatter(plan: Plan, root: int) -> None:
    barrier(plan, lambda source, target: source == root)
    exchange(plan, range(plan.size) if plan.rank == root else [], [root], described=True)


def shift(plan: Plan, by: int, periodic: bool) -> None:
    def reach(rank: int, step: int) -> list[int]:
        return shifted(rank, step, plan.size, periodic)

    barrier(plan, lambda source, target: target in reach(source, by))
    exchange(plan, reach(plan.rank, by), reach(plan.rank, -by), described=True)


def shifted(rank: int, by: int, size: int, periodic: bool) -> list[int]:
    """The rank `by` further on, in a list that is empty at a wall."""
    return [(rank + by) % size] if periodic or 0 <= rank + by < size else []
