"""Finds the latest step whose whole state a new group still holds, and reshards that state."""

from __future__ import annotations

from typing import Any, NamedTuple

from coterie._errors import CoterieError, MismatchError
from coterie._group import Group
from coterie.train import _consistency
from coterie.train._parameters import Parameters
from coterie.train._pieces import ElementRange, Piece, by_parameter, cover, extract
from coterie.train._rules import Options
from coterie.train._shards import Shards


class HeldState(NamedTuple):
    """What a rank holds after some number of steps."""

    steps: int
    options: list[Options]
    scaler: dict[str, Any] | None
    pieces: list[Piece]
    loaded: str | None  # Its checksum, if it was loaded and no step has followed.


class _Offer(NamedTuple):
    description: list[str]
    is_new: bool
    held: dict[int, HeldState]  # By steps. The pieces have only their spans.


_Sources = dict[int, list[tuple[int, ElementRange]]]  # For each parameter, who holds which spans.


def reshard(
    shards: Shards,
    parameters: Parameters,
    description: list[str],
    snapshots: list[HeldState],
    is_new: bool,
    steps: int | None,
) -> tuple[HeldState, list[Piece]]:
    """The state for this rank's `shards`, and the pieces that it held of that step before.

    A rank that `is_new` has never stepped or loaded, and has all the parameters at step 0.
    """
    group, mine = shards.group, {snapshot.steps: snapshot for snapshot in snapshots}
    outlines = {
        count: snapshot._replace(pieces=[Piece(p.span, None, {}) for p in snapshot.pieces])
        for count, snapshot in mine.items()
    }
    offers = group.all_gather_object(_Offer([*description, f"steps={steps}"], is_new, outlines))
    advice = "Every rank must make it from the same arguments, and pass regroup the same steps."
    _consistency.alike(group, [offer.description for offer in offers], "ShardedOptimizer", advice)
    steps, ranks = _choose(offers, parameters, steps)

    sources = _sources(offers, steps, ranks)
    before = mine[steps].pieces if group.rank in ranks else []
    held = by_parameter(before)
    outgoing: list[list[Piece]] = [[] for _ in range(group.size)]
    for rank in range(group.size):
        for wanted in shards.spans_of(rank):
            nearest = sorted(sources[wanted.param], key=lambda source: source[0] != rank)
            for source, span in cover(wanted, [span for _, span in nearest]) or ():
                if nearest[source][0] == group.rank:
                    outgoing[rank].append(extract(span, held[span.param]))
    arrived = by_parameter(_exchange(group, outgoing))
    pieces = [extract(span, arrived[span.param]) for span in shards.spans_of(group.rank)]
    return offers[ranks[0]].held[steps]._replace(pieces=pieces), before


def _choose(
    offers: list[_Offer], parameters: Parameters, steps: int | None
) -> tuple[int, list[int]]:
    """The step to go on from, and the ranks to take it from."""
    latest = max((count for offer in offers for count in offer.held), default=0)
    for count in (latest, latest - 1) if steps is None else (steps,):
        ranks = [rank for rank, offer in enumerate(offers) if count in offer.held]
        old = [rank for rank in ranks if not offers[rank].is_new]
        # New ranks may each have drawn other initial values, so they don't mix.
        new = [rank for rank in ranks if offers[rank].is_new][:1] if count >= latest - 1 else []
        # Nor does a loaded state mix with a live one, which may be of another run.
        marks = {rank: mark for rank in old if (mark := offers[rank].held[count].loaded)}
        live, loaded = [rank for rank in old if rank not in marks], list(marks)
        for chosen in (live, loaded or new):
            if chosen and _is_whole(_sources(offers, count, chosen), parameters):
                if chosen is loaded and len(set(marks.values())) > 1:
                    raise _loaded_differently(offers, count)
                return count, chosen
        if loaded:
            raise _loaded_differently(offers, count)
    if steps is not None and steps not in (latest, latest - 1):
        raise ValueError(
            f"the optimizer has taken {latest} steps, so it can't go on from step {steps}: "
            "it keeps at most the state before its latest step"
        )
    raise CoterieError(
        f"the ranks of this group don't hold all of the optimizer's state after step "
        f"{latest if steps is None else steps}. It takes replicas=2 to outlive the loss of a rank "
        "or to undo a step, and one more replica for each further rank that is lost at once. Make "
        "a new ShardedOptimizer and load a saved state."
    )


def _loaded_differently(offers: list[_Offer], steps: int) -> CoterieError:
    marks = [offer.held[steps].loaded if steps in offer.held else None for offer in offers]
    advice = "Every rank must load the same state; make a new ShardedOptimizer and do that."
    if len(set(marks)) == 1:
        return CoterieError(f"a rank that held a part of the loaded state is gone. {advice}")
    calls = {rank: loaded_in_words(mark) for rank, mark in enumerate(marks)}
    other = next(rank for rank in calls if marks[rank] != marks[0])
    lines = "".join(f"  rank {rank}: {calls[rank]}\n" for rank in (0, other))
    return MismatchError(f"the ShardedOptimizer differs between ranks\n{lines}{advice}", calls)


def loaded_in_words(mark: str | None) -> str:
    return f"it has just loaded a state with checksum {mark}" if mark else "it has loaded no state"


def _sources(offers: list[_Offer], steps: int, ranks: list[int]) -> _Sources:
    sources: _Sources = {}
    for rank in ranks:
        for piece in offers[rank].held[steps].pieces:
            sources.setdefault(piece.span.param, []).append((rank, piece.span))
    return sources


def _is_whole(sources: _Sources, parameters: Parameters) -> bool:
    return all(
        cover(ElementRange(index, 0, size), [span for _, span in sources.get(index, ())])
        is not None
        for index, size in enumerate(parameters.sizes)
    )


def _exchange(group: Group, outgoing: list[list[Piece]]) -> list[Piece]:
    kept, outgoing[group.rank] = outgoing[group.rank], []
    return kept + [piece for some in group.all_to_all_object(outgoing) for piece in some]
