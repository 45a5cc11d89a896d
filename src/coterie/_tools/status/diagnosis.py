"""Says why a job is stuck.

Ranks answer at slightly different moments, and calls come and go meanwhile. So only a call that has
waited for a while counts.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from coterie._errors import name_ranks
from coterie._runtime.journal import Action, State
from coterie._tools.status.snapshot import CallStatus, RankStatus


class Diagnosis(NamedTuple):
    kind: str
    ranks: list[int]  # Those to look at.
    text: str


def diagnose(ranks: Sequence[RankStatus], patience: float) -> list[Diagnosis]:
    """What is wrong, with causes ahead of their effects. `patience` is in seconds."""
    # A receive may well be posted long before its message is due.
    stuck = [
        call
        for rank in ranks
        for call in rank.calls
        if call.seconds >= patience and (call.blocks or call.number is not None)
    ]
    cycles = list(_cycles(ranks, stuck))
    explained = {_place(call) for cycle in cycles for call in cycle}
    blocked = {call.rank for call in stuck if call.blocks}
    waits = [
        finding
        for call in _foremost(stuck)
        if _place(call) not in explained and (finding := _explain(ranks, call))
    ]
    waits.sort(key=lambda finding: blocked.issuperset(finding.ranks))
    findings = [*_losses(ranks), *_mismatches(ranks), *map(_tell_cycle, cycles), *waits]
    return findings or [
        Diagnosis("healthy", [], f"the job is healthy: no rank has been held up for {patience:g} s")
    ]


def _losses(ranks: Sequence[RankStatus]) -> Iterator[Diagnosis]:
    alike: dict[tuple[str, str], list[RankStatus]] = {}
    for rank in ranks:
        if rank.state not in ("running", "left"):
            alike.setdefault((rank.state, rank.fate), []).append(rank)
    for (state, fate), (first, *others) in alike.items():
        rest = [rank.number for rank in others]
        text = f"rank {first.number} (pid {first.pid} on {first.host}) {fate}"
        text += f"; the same goes for {name_ranks(rest)}" if rest else ""
        yield Diagnosis(state, [first.number, *rest], text)


def _mismatches(ranks: Sequence[RankStatus]) -> Iterator[Diagnosis]:
    """Collectives that differ between ranks, unless all ranks have gone on to other calls."""
    made: dict[object, list[CallStatus]] = {}
    for rank in ranks:
        for call in rank.recent + rank.calls:
            if call.number is not None and call.state != State.DONE:
                made.setdefault(_place(call), []).append(call)
    for calls in made.values():
        current = any(c.state == State.OPEN or c is ranks[c.rank].recent[-1] for c in calls)
        if current and len({call.signature for call in calls}) > 1:
            callers: dict[str, list[int]] = {}
            for call in calls:
                callers.setdefault(call.text, []).append(call.rank)
            versions = "; ".join(f"{name_ranks(who)}: {text}" for text, who in callers.items())
            where = f"call {calls[0].number} of group {calls[0].group!r}"
            who = sorted({call.rank for call in calls})
            yield Diagnosis("mismatch", who, f"{where} differs between ranks: {versions}")


def _cycles(ranks: Sequence[RankStatus], stuck: Sequence[CallStatus]) -> Iterator[list[CallStatus]]:
    """Circles of calls, each of which needs the next one's rank to make another."""
    needs = {call: _needed(ranks, call) for call in stuck if call.blocks}
    while True:
        trapped = {call.rank for call in needs}
        # A receive from anyone is freed by any one sender. Other calls need all that they wait for.
        still = {
            call: needed
            for call, needed in needs.items()
            if needed & trapped and (not call.receives or needed <= trapped)
        }
        if len(still) == len(needs):
            break
        needs = still
    holding = {call.rank: call for call in needs}
    visited: set[int] = set()
    for rank in holding:
        path = []
        while rank not in visited:
            visited.add(rank)
            path.append(rank)
            rank = min(needs[holding[rank]] & trapped)
        if rank in path:
            yield [holding[each] for each in path[path.index(rank) :]]


def _needed(ranks: Sequence[RankStatus], call: CallStatus) -> set[int]:
    """The living ranks whose programs a call waits for. A one-sided call needs none."""
    is_message = call.receives or call.action == Action.SEND
    if call.number is None and (not is_message or _is_matched(ranks, call)):
        return set()
    others = set(call.waits_for) - {call.rank}
    return {rank for rank in others if ranks[rank].state not in ("left", "dead")}


def _tell_cycle(cycle: list[CallStatus]) -> Diagnosis:
    steps = [
        f"rank {call.rank} waits in {call.title} for rank {following.rank}"
        for call, following in zip(cycle, cycle[1:] + cycle[:1], strict=True)
    ]
    who = sorted(call.rank for call in cycle)
    return Diagnosis("cycle", who, f"{name_ranks(who)} wait for each other: {'; '.join(steps)}")


def _place(call: CallStatus) -> object:
    """A key that is equal for the ranks' calls in one collective."""
    return call if call.number is None else (call.key, call.number)


def _foremost(stuck: Sequence[CallStatus]) -> list[CallStatus]:
    """Each message, and each group's earliest collective, which holds up the later ones."""
    first: dict[object, CallStatus] = {}
    for call in sorted(stuck, key=lambda call: call.number or 0):
        first.setdefault(call if call.number is None else call.key, call)
    return list(first.values())


def _explain(ranks: Sequence[RankStatus], call: CallStatus) -> Diagnosis | None:
    awaited = [rank for rank in call.waits_for if ranks[rank].answers]
    waits = f"rank {call.rank} waits in {call.title}"
    if call.waits_for and not awaited:
        return Diagnosis("waiting", call.waits_for, f"{waits} for {name_ranks(call.waits_for)}")
    has = "has" if len(awaited) == 1 else "have"
    if call.number is not None:
        if not awaited:
            return Diagnosis("slow", [call.rank], f"all have entered {call.title}, and it is slow")
        return Diagnosis("absent", awaited, f"{name_ranks(awaited)} {has} not entered {call.title}")
    if _is_matched(ranks, call):
        slow = Diagnosis("slow", [call.rank], f"{waits}, whose message is on its way")
        return slow if call.receives else None
    if call.receives:
        text = f"{waits}, but {name_ranks(awaited or [call.rank])} {has} sent no such message"
        return Diagnosis("unsent", awaited, text + _near_miss(ranks, call))
    if call.action == Action.SEND:
        return Diagnosis(
            "unreceived", awaited, f"{waits}, but {name_ranks(awaited)} is not receiving it"
        )
    return Diagnosis("slow", awaited or [call.rank], waits)


def _is_matched(ranks: Sequence[RankStatus], call: CallStatus) -> bool:
    others = [other for rank in call.waits_for for other in ranks[rank].calls]
    return any(call.takes(other) or other.takes(call) for other in others)


def _near_miss(ranks: Sequence[RankStatus], receive: CallStatus) -> str:
    """The sender's latest message to this rank, if that went by another tag or group."""
    if receive.peer is None:
        return ""
    sender = ranks[receive.peer]
    for call in reversed(sender.recent + sender.calls):
        if call.action == Action.SEND and call.peer == receive.rank:
            return "" if receive.takes(call) else f"; its latest to that rank is {call.title}"
    return ""
