"""Scan: each rank gets the reduction over the ranks up to it."""

from __future__ import annotations

from coterie._plans.barrier import barrier
from coterie._plans.steps import IN, OUT, Plan, Source, own


def chain(plan: Plan, exclusive: bool) -> None:
    """The running result passes from rank to rank, as reducing from the left demands."""
    barrier(plan, lambda source, target: (source, target) == (0, 1))
    rank, block = plan.rank, IN.block()
    plan.stage += rank
    before = [Source(rank - 1, partial=True)] if rank > 0 else []
    if rank + 1 < plan.size:
        kept = [source._replace(keep=True) for source in before]
        plan.reduce_away([*kept, own(block)], block, [rank + 1])
    if sources := before if exclusive else [*before, own(block)]:
        plan.reduce(sources, OUT.block())
