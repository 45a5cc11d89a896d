"""One process's journal, in memory that outlasts it however it ends."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass

import numpy as np

from coterie._launch.job import RankProcess
from coterie._native import CALLS
from coterie._runtime import journal
from coterie._runtime.journal import ENTRY, Entries, GroupInfo, State
from coterie._system import files

CAPACITY = 1 << 17
"""Of each ring: a trace has this many of a rank's blocking calls, and as many of its others."""

_TALLIES = 32
_PREFACE = np.dtype(  # As in native/journal/journal.hpp.
    [
        ("capacity", "<u8"),
        ("groups_size", "<u8"),
        ("totals", "<i8", (_TALLIES, 2)),
        ("groups", "u1", (1 << 20) - 16 - 16 * _TALLIES),
    ]
)
_PIECE = 1024  # Entries, of which a ring has a whole number.


def make_segment() -> int:
    size = _PREFACE.itemsize + 2 * CAPACITY * ENTRY.itemsize
    return files.make_segment(journal.TRACE_NAME, size)


@dataclass(eq=False)
class Recording:
    rank: RankProcess
    life: int  # How many processes had that rank before this one.
    groups: dict[int, GroupInfo]
    totals: dict[str, list[int]]  # The number of calls and their nanoseconds, by name.
    entries: Entries  # In the order in which they began. Open ones end with the process.
    end: int
    is_whole: bool  # No call has had to make room for a later one.

    @classmethod
    def read(cls, segment: int, rank: RankProcess, life: int) -> Recording:
        preface = np.frombuffer(os.pread(segment, _PREFACE.itemsize, 0), _PREFACE)[0]
        groups = journal.read_groups(preface["groups"][: preface["groups_size"]].tobytes())
        entries = np.concatenate([piece for ring in (0, 1) for piece in _pieces(segment, ring)])
        entries = entries[np.argsort(entries["serial"])]
        end = int(min(rank.exit_time, time.monotonic()) * 1e9)
        end = max(end, int(entries["began"].max(initial=0)), int(entries["ended"].max(initial=0)))
        unfinished = entries["state"] == State.OPEN
        entries["ended"][unfinished] = end

        counts = preface["totals"].copy()
        for entry in entries[unfinished & (entries["mode"] != journal.Mode.WAITING)]:
            counts[entry["kind"]] += 1, end - entry["began"]
        totals = dict(zip(CALLS, counts.tolist(), strict=False))
        totals["other"] = counts[len(CALLS) :].sum(axis=0).tolist()
        is_whole = len(entries) == entries["serial"].max(initial=0)
        return cls(rank, life, {g.key: g for g in groups}, totals, entries, end, is_whole)

    @property
    def name(self) -> str:
        return f"rank {self.rank.number}" + (f" (restart {self.life})" if self.life else "")


def _pieces(segment: int, ring: int) -> list[Entries]:
    """A ring fills from its start. An entry that its process died writing is left out."""
    pieces = []
    for first in range(ring * CAPACITY, (ring + 1) * CAPACITY, _PIECE):
        offset = _PREFACE.itemsize + first * ENTRY.itemsize
        piece = np.frombuffer(os.pread(segment, _PIECE * ENTRY.itemsize, offset), ENTRY)
        pieces.append(piece[piece["serial"] > 0])
        if not len(pieces[-1]):
            break
    return pieces
