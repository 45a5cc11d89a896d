"""The collectives in which every block goes straight to the one rank that wants it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from coterie._plans.barrier import barrier
from coterie._plans.steps import DESCRIPTORS_IN, DESCRIPTORS_OUT, IN, OUT, Buffer, Plan, Source, own
from coterie._plans.topology import WIDEST


def exchange(
    plan: Plan, targets: Sequence[int], sources: Sequence[int], described: bool, few: bool = False
) -> None:
    """Input block i goes to `targets[i]`, and output block i comes from `sources[i]`.

    A block's first chunk gives its length. If `described`, its descriptor goes ahead of it.
    This checks no signatures but those of `sources`. Unless all ranks have `few` targets, a large
    group sends the lengths first, and then the blocks in batches.
    """
    buffers = [(DESCRIPTORS_IN, DESCRIPTORS_OUT), (IN, OUT)] if described else [(IN, OUT)]
    # By distance, so that ranks don't all send to the same one at once.
    sends = sorted(((rank - plan.rank) % plan.size, i) for i, rank in enumerate(targets))
    receives = sorted(((plan.rank - rank) % plan.size, i) for i, rank in enumerate(sources))

    def origin(given: Buffer, i: int) -> Source:
        is_own = sources[i] == plan.rank
        return own(given.block(targets.index(plan.rank))) if is_own else Source(sources[i])

    def learn(given: Buffer, taken: Buffer) -> None:
        for i in range(len(sources)):
            plan.learn(taken.block(i), origin(given, i))
        if sources:
            plan.place(taken.block())

    batched = plan.size > WIDEST and not few
    if batched:
        for (given, _), (distance, i) in itertools.product(buffers, sends):
            plan.signal([targets[i]] if distance else [], length_of=given.block(i))
        plan.stage += 1
        for given, taken in buffers:
            learn(given, taken)
            plan.wait([rank for rank in sources if rank != plan.rank])
    step = WIDEST if batched else plan.size
    for batch in (range(start, start + step) for start in range(0, plan.size, step)):
        if batched:
            plan.next_phase()
        for (given, _), (distance, i) in itertools.product(buffers, sends):
            if distance and distance in batch:
                plan.send(given.block(i), [targets[i]])
        plan.stage += 1
        for given, taken in buffers:
            if not batched:
                learn(given, taken)
            for distance, i in receives:
                if distance in batch:
                    plan.receive(origin(given, i), taken.block(i))


def all_to_all(plan: Plan, described: bool) -> None:
    exchange(plan, range(plan.size), range(plan.size), described)


def gather(plan: Plan, root: int) -> None:
    barrier(plan, lambda source, target: target == root)
    sources = range(plan.size) if plan.rank == root else []
    exchange(plan, [root], sources, described=False, few=True)


def scatter(plan: Plan, root: int) -> None:
    barrier(plan, lambda source, target: source == root)
    exchange(plan, range(plan.size) if plan.rank == root else [], [root], described=True)


def shift(plan: Plan, by: int, periodic: bool) -> None:
    def reach(rank: int, step: int) -> list[int]:
        return shifted(rank, step, plan.size, periodic)

    barrier(plan, lambda source, target: target in reach(source, by))
    exchange(plan, reach(plan.rank, by), reach(plan.rank, -by), described=True, few=True)


def shifted(rank: int, by: int, size: int, periodic: bool) -> list[int]:
    """The rank `by` further on, in a list that is empty at a wall."""
    return [(rank + by) % size] if periodic or 0 <= rank + by < size else []
