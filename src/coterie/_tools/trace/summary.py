"""Where a traced job's time went: by call, and by the rank that was waited for.

A collective can't end before its last member has entered it. So that rank is charged with the time
for which the others were blocked until then, whoever passed its data on. A blocked send or receive
is charged to its peer. All ranks are on one host, and read one clock.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.recfunctions import repack_fields

from coterie._runtime.journal import Action, Entries, GroupInfo, Mode
from coterie._tools.trace.recording import CAPACITY, Recording

_KEPT = ["number", "began", "ended", "member", "mode", "action"]
_MESSAGES = (Action.SEND, Action.RECEIVE, Action.PROBE)
_NEVER = np.iinfo(np.int64).max
_UNKNOWN = -1

Column = np.ndarray[Any, Any]


class _Process(NamedTuple):
    rank: int
    is_whole: bool
    calls: dict[int, Entries]  # By group.


class Summary:
    def __init__(self) -> None:
        self._times: dict[str, Counter[int]] = {}  # By call, and then by rank.
        self._counts: Counter[str] = Counter()
        self._groups: dict[int, GroupInfo] = {}
        self._by_rank: dict[tuple[int, int], _Process] = {}  # By world, and rank in that.
        self._is_whole = True

    def add(self, recording: Recording) -> None:
        number, entries = recording.rank.number, recording.entries
        for name, (count, time) in recording.totals.items():
            if count:
                self._counts[name] += count
                self._times.setdefault(name, Counter())[number] += time
        order = np.argsort(entries["group"], kind="stable")
        keys, starts = np.unique(entries["group"][order], return_index=True)
        by_group = np.split(repack_fields(entries[_KEPT])[order], starts[1:])
        calls = dict(zip(keys.tolist(), by_group, strict=False))
        process = _Process(number, recording.is_whole, calls)
        self._is_whole &= recording.is_whole
        self._groups |= recording.groups
        for group in recording.groups.values():
            self._by_rank[group.world, group.ranks[group.member]] = process

    def lines(self) -> list[str]:
        if not self._times:
            return ["no rank made a call"]
        lines = [f"{'call':<18}{'calls':>10}{'time':>12}{'each':>12}  most time on"]
        for name, times in sorted(self._times.items(), key=lambda item: -item[1].total()):
            count, ((rank, most),) = self._counts[name], times.most_common(1)
            figures = f"{count:>10}{_time(times.total()):>12}{_time(times.total() / count):>12}"
            lines.append(f"{name:<18}{figures}  rank {rank}, {_time(most)}")
        charges: Counter[int] = Counter()
        for key, group in self._groups.items():
            charges += _charges(
                [self._by_rank.get((group.world, rank)) for rank in group.ranks], key
            )
        for rank, time in charges.most_common(1):
            share = f"{time / charges.total():.0%} of all waiting for a rank"
            lines.append(f"the others waited most for rank {rank}: {_time(time)}, {share}")
        if not self._is_whole:
            lines.append(f"the timeline and the waiting cover each rank's last {CAPACITY:,} calls")
        return lines


def _charges(members: list[_Process | None], key: int) -> Counter[int]:
    """The nanoseconds for which the members of one group waited for each rank."""
    charges: Counter[int] = Counter()
    blocked = [
        (each, each.calls[key][each.calls[key]["mode"] != Mode.ASYNC])
        for each in members
        if each is not None and key in each.calls
    ]
    if not blocked:
        return charges
    numbers = np.unique(np.concatenate([_collectives(calls)["number"] for _, calls in blocked]))
    last, when = _last_to_enter(members, key, numbers)
    for process, calls in blocked:
        made, mail = _collectives(calls), calls[np.isin(calls["action"], _MESSAGES)]
        index = np.searchsorted(numbers, made["number"])
        until = np.minimum(made["ended"], when[index])
        whom = np.concatenate([last[index], mail["member"]])
        times = np.concatenate([until - made["began"], mail["ended"] - mail["began"]])
        counted = (whom >= 0) & (times > 0)
        for other, time in zip(members, np.bincount(whom[counted], times[counted]), strict=False):
            if other is not None and other is not process:
                charges[other.rank] += int(time)
    return charges


def _collectives(calls: Entries) -> Entries:
    chosen: Entries = calls[(calls["action"] == Action.COLLECTIVE) & (calls["number"] > 0)]
    return chosen


def _last_to_enter(
    members: list[_Process | None], key: int, numbers: Column
) -> tuple[Column, Column]:
    """For each of a group's collectives, which member that was, if it is known, and when."""
    last, when = np.full(len(numbers), _UNKNOWN), np.zeros(len(numbers), np.int64)
    known = np.ones(len(numbers), bool)
    for member, process in enumerate(members):
        times = _entry_times(process, key, numbers)
        known &= times != _UNKNOWN
        last[times > when] = member
        when = np.maximum(when, times)
    return np.where(known, last, _UNKNOWN), when


def _entry_times(process: _Process | None, key: int, numbers: Column) -> Column:
    calls = process.calls.get(key) if process else None
    if calls is None or not len(made := _collectives(calls[calls["mode"] != Mode.WAITING])):
        return np.full(len(numbers), _NEVER if process and process.is_whole else _UNKNOWN)
    # Calls are numbered in the order in which they begin.
    index = np.searchsorted(made["number"], numbers).clip(max=len(made) - 1)
    times = np.where(made["number"][index] == numbers, made["began"][index], _UNKNOWN)
    return np.where(numbers > made["number"][-1], _NEVER, times)


def _time(nanoseconds: float) -> str:
    for unit, size in (("s", 1e9), ("ms", 1e6)):
        if nanoseconds >= size:
            return f"{nanoseconds / size:.2f} {unit}"
    return f"{nanoseconds / 1e3:.2f} us"
