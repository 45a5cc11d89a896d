"""A rank's steps up and down a tree of some `height`, which take that many stages.

Every message is received one stage after it is sent, however deep its sender lies.
"""

from __future__ import annotations

from coterie._plans.steps import Block, Plan, Source, own
from coterie._plans.trees import Place


def signal_up(plan: Plan, place: Place, height: int) -> None:
    """The top hears from all."""
    end = plan.stage + height
    for depth, level in reversed(list(enumerate(place.levels, place.depth))):
        plan.stage = end - depth
        plan.wait([carrier for _, carrier in level if carrier != plan.rank])
    plan.stage = end - place.depth
    plan.signal([] if place.parent is None else [place.parent])
    plan.stage = end


def signal_down(plan: Plan, place: Place, height: int) -> None:
    """All hear what the top has heard."""
    end = plan.stage + height
    plan.stage += place.hops
    plan.wait([] if place.parent is None else [place.parent])
    plan.signal(place.children)
    plan.stage = end


def reduce_up(plan: Plan, place: Place, height: int, block: Block) -> list[Source]:
    """Returns what the top has left to reduce, and on other ranks nothing."""
    end, sources = plan.stage + height, [own(block)]
    for depth, level in reversed(list(enumerate(place.levels, place.depth))):
        plan.stage = end - depth - 1
        mine = pass_on(plan, sources, block, [plan.rank])
        sources = [
            mine if carrier == plan.rank else Source(carrier, partial=bool(child.children))
            for child, carrier in level
        ]
    if place.parent is not None:
        plan.stage = end - place.depth
        pass_on(plan, sources, block, [place.parent])
    plan.stage = end
    return sources if place.parent is None else []


def pass_on(plan: Plan, sources: list[Source], block: Block, to: list[int]) -> Source:
    """Send the partial reduction of `sources`. Returns this rank's own source for it."""
    if sources == [own(block)]:
        plan.send(block, [rank for rank in to if rank != plan.rank])
        return own(block)
    plan.reduce_away(sources, block, to)
    return Source(plan.rank, partial=True)


def copy_down(plan: Plan, place: Place, block: Block) -> None:
    """Below the top, which sends in the current stage: receive the block, and pass it on."""
    if place.parent is not None:
        plan.stage += place.hops
        plan.receive(Source(place.parent), block, forward=place.children)
        plan.stage -= place.hops
