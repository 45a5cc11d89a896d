"""All-reduce. Every algorithm here reduces in the same order, and so gives the same bits."""

from __future__ import annotations

from coterie._plans import all_gather, reduce_scatter
from coterie._plans.steps import IN, OUT, Plan, Source


def everyone_reduces(plan: Plan) -> None:
    """Every rank sends its whole input to all, and reduces all inputs. For flat topologies."""
    plan.send(IN.block(), plan.peers)
    plan.stage += 1
    plan.reduce(plan.contributions(range(plan.size), IN.block()), OUT.block())


def recursive_doubling(plan: Plan) -> None:
    """Each host's first rank reduces its host, and those then double what they have in each round.

    In round k, neighbouring runs of 2^k hosts swap their results. The last run may be short, and
    then its hosts each serve several of the other, or it may have no neighbour and be carried up.
    """
    block, leaders = IN.block(), [host[0] for host in plan.topology.hosts]
    here = plan.topology.host_number(plan.rank)
    rounds = (len(leaders) - 1).bit_length()
    if plan.rank != plan.host[0]:
        plan.send(block, plan.host[:1])
        plan.stage += rounds + 2
        plan.receive(Source(plan.host[0]), OUT.block())
        return

    plan.stage += 1
    sources = plan.contributions(plan.host, block)
    for level in range(rounds):
        span = 2**level
        start = here - here % span
        ours, theirs = leaders[start : start + span], leaders[start ^ span : (start ^ span) + span]
        plan.reduce_away(sources, block, [*theirs[here - start :: len(ours)], plan.rank])
        plan.stage += 1
        pair = [plan.rank, theirs[(here - start) % len(theirs)]] if theirs else [plan.rank]
        sources = [Source(rank, partial=True) for rank in sorted(pair)]
    plan.reduce(sources, OUT.block(), forward=plan.neighbours)


def slices(plan: Plan) -> None:
    """A reduce-scatter and an all-gather in one pipeline: each rank reduces one slice for all."""
    sources = reduce_scatter.bring_to_owners(plan)
    plan.reduce(sources, OUT.block(plan.rank), forward=all_gather.audience(plan))
    all_gather.collect(plan)


def shared_slices(plan: Plan) -> None:
    """Each rank reduces one slice straight from all inputs into all outputs. For shared arrays."""
    plan.offer(plan.peers)
    plan.stage += 1
    plan.meet(range(plan.size), OUT.block(plan.rank))
