"""All-reduce. Every algorithm here reduces in the same order, and so gives the same bits."""

from __future__ import annotations

from collections.abc import Sequence

from coterie._plans import slicing, trees, walks
from coterie._plans.steps import IN, OUT, Plan, Source
from coterie._plans.trees import Tree


def everyone_reduces(plan: Plan) -> None:
    """Every rank sends its whole input to all, and reduces all inputs. For flat topologies."""
    plan.send(IN.block(), plan.peers)
    plan.stage += 1
    plan.reduce(plan.contributions(range(plan.size), IN.block()), OUT.block())


def tree(plan: Plan) -> None:
    """Whole inputs are reduced up the narrow trees, the tops exchange, and the result goes down."""
    tops = trees.tops(plan.topology, ordered=True)
    here = next(i for i, top in enumerate(tops) if plan.rank in top.ranks)
    place = tops[here].place(plan.rank)
    sources = walks.reduce_up(plan, place, max(top.height for top in tops), IN.block())
    if len(plan.topology.hosts) > 1:
        sources = _recursive_doubling(plan, tops, here, sources)
    elif len(tops) > 1:
        sources = _swap(plan, tops, sources)
    if sources:
        plan.reduce(sources, OUT.block(), forward=place.children)
    walks.copy_down(plan, place, OUT.block())


def _swap(plan: Plan, tops: Sequence[Tree], sources: list[Source]) -> list[Source]:
    """Every top gets what each has. The other ranks have no `sources`, and only count the stage."""
    if sources:
        mine = walks.pass_on(plan, sources, IN.block(), [top.carriers[0] for top in tops])
        sources = [
            mine if plan.rank in top.ranks else Source(top.carriers[0], partial=bool(top.children))
            for top in tops
        ]
    plan.stage += 1
    return sources


def _recursive_doubling(
    plan: Plan, tops: Sequence[Tree], here: int, sources: list[Source]
) -> list[Source]:
    """In round k, neighbouring runs of 2^k hosts swap their results.

    The last run may be short, and then its hosts each serve several of the other, or it may have no
    neighbour and be carried up.
    """
    leaders = [top.carriers[0] for top in tops]
    for level in range((len(leaders) - 1).bit_length()):
        span = 2**level
        start = here - here % span
        ours, theirs = leaders[start : start + span], leaders[start ^ span : (start ^ span) + span]
        if sources:
            plan.reduce_away(sources, IN.block(), [*theirs[here - start :: len(ours)], plan.rank])
            pair = [plan.rank, theirs[(here - start) % len(theirs)]] if theirs else [plan.rank]
            sources = [Source(rank, partial=True) for rank in sorted(pair)]
        plan.stage += 1
    return sources


def slices(plan: Plan) -> None:
    """A reduce-scatter and an all-gather in one pipeline, with a tree of its own for each slice."""
    topology, rank = plan.topology, plan.rank
    up, down = trees.wide(topology, ordered=True), trees.wide(topology, ordered=False)
    owners = slicing.slice_owners(topology)
    if slicing.is_flat(topology):
        # A rank with shared arrays must hear from each that has none, and so sends no offer.
        plan.signal([peer for peer in plan.peers if peer not in owners])
        plan.stage = 1
        plan.wait([] if rank in owners else plan.peers)
    for i, owner in enumerate(owners):
        plan.stage = 0
        place = slicing.place(topology, up, rank, owner)
        sources = walks.reduce_up(plan, place, up.height, IN.block(i))
        place = slicing.place(topology, down, rank, owner)
        if sources:
            plan.reduce(sources, OUT.block(i), forward=place.children)
        walks.copy_down(plan, place, OUT.block(i))


def shared_slices(plan: Plan) -> None:
    """Each rank reduces one slice straight from all inputs into all outputs. For shared arrays."""
    plan.offer(plan.peers)
    plan.stage += 1
    plan.meet(range(plan.size), OUT.block(plan.rank))
