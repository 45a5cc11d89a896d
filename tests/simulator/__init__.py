"""Runs all ranks' plans symbolically, which is how sizes beyond the test machine are checked.

`check` raises PlanError unless every contribution arrives once and in the promised order, the
ranks can't deadlock in the buffers that the cost model gives them, no message is left over, no
slot or input is reused early, and no rank finishes before it has heard from all the others.

Whatever a rank can do it can still do after others have moved, so if one interleaving of the ranks
ends, all do, and with the same results. That is why running a single one is enough.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Collection, Iterator, Sequence

from coterie._plans import cost
from coterie._plans.steps import Step
from coterie._plans.topology import Topology
from simulator.channels import Channels
from simulator.rank import CHUNKED, PlanError, Rank, Script
from simulator.roles import Lengths
from simulator.specifications import SPECIFICATIONS, Specification

__all__ = ["SPECIFICATIONS", "Lengths", "PlanError", "Specification", "check", "collector_paused"]


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Searching millions of steps for cycles would take longer than running them."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@collector_paused()
def check(
    specification: Specification,
    topology: Topology,
    patterns: Sequence[Lengths] = (),
    *,
    saturate: bool = False,
    shared: Collection[int] = (),
    capacity: cost.Capacity | None = None,
) -> None:
    """Simulate each variant of an algorithm, such as each root, with each pattern of lengths.

    `saturate` adds the pattern that needs the most buffer: blocks so long that all stages work at
    once, on chunks of the largest size. The ranks in `shared` pass shared arrays: they lend their
    inputs, or begin with the specification's `shared_algorithm` if it has one.
    """
    capacity = capacity or cost.capacity(topology)
    for arguments in specification.variants(topology):
        plans = specification.plans(topology, arguments)
        longest = [Lengths.full(topology, _steady_chunks(plans, capacity))] if saturate else []
        for lengths in [*patterns, *longest]:
            roles = specification.roles(topology, lengths, *arguments)
            channels = Channels(topology, capacity)
            ranks = make_ranks(channels, plans, roles, shared)
            for outbox, steps in (
                zip(channels.outboxes, plans, strict=True) if topology.crowded else ()
            ):
                outbox.ring = min(outbox.ring, cost.lap(topology, steps))
            for rank, script in specification.shared_scripts(topology, roles, shared):
                ranks[rank].begin_with(script)
            try:
                run(ranks, channels)
                for each in ranks:
                    each.review(specification.checks_signatures)
            except PlanError as fault:
                call = f"{specification.in_words(arguments)} on {_in_words(topology)}, {lengths}"
                sharing = f", with shared arrays on ranks {sorted(shared)}" if shared else ""
                raise PlanError(f"{call}{sharing}: {fault}") from None
            finally:
                ranks.clear()  # Each refers to the list, and so would wait for the collector.


def _steady_chunks(plans: Sequence[Sequence[Step]], capacity: cost.Capacity) -> int:
    """After this many, further chunks only repeat a round in which every stage was busy."""
    stages = ([step.stage for step in steps if step.verb in CHUNKED] for steps in plans)
    span = max((max(each) - min(each) for each in stages if each), default=0)
    return max((span + 1) * capacity.stride + 1, capacity.chunking.pieces)


def make_ranks(channels: Channels, plans, roles, shared: Collection[int] = ()) -> list[Rank]:
    ranks: list[Rank] = []
    for rank, script in enumerate(map(Script, plans, roles)):
        ranks.append(Rank(rank, ranks, channels, script, lends=rank in shared))
    return ranks


def run(ranks: list[Rank], channels: Channels) -> None:
    running = {rank.number: rank.run() for rank in ranks}
    while running:
        moves = channels.moves
        running = {number: steps for number, steps in running.items() if next(steps, False)}
        if running and channels.moves == moves:
            raise PlanError(_deadlock(ranks, running))


def _deadlock(ranks: list[Rank], stalled: Collection[int]) -> str:
    """Follows who waits for whom, up to a cycle or a rank that has finished."""
    lines: dict[int, str] = {}
    number = min(stalled)
    while number not in lines and number in stalled:
        wait = ranks[number].wait
        lines[number] = f"{ranks[number].whereabouts()} waits for {wait.what} rank {wait.rank}"
        number = wait.rank
    lines.setdefault(number, f"rank {number} has finished")
    return "\n  ".join(["deadlock", *lines.values()])


def _in_words(topology: Topology) -> str:
    if len(topology.hosts) == 1:
        where = "one host"
    elif topology.size <= 16:
        where = "hosts " + " ".join(str(list(host)) for host in topology.hosts)
    else:
        where = f"{len(topology.hosts)} hosts"
    return f"{topology.size} ranks on {where}" + ("" if topology.shared else " over TCP")
