"""Writes recordings in the Trace Event Format, which Perfetto and Chrome open."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import IO, Any

import msgspec

from coterie._runtime import journal
from coterie._runtime.journal import Action, Mode, State
from coterie._tools.trace.recording import Recording

_VERSION = 1
_BATCH = 4096
_FIELDS = ("serial", "group", "number", "began", "ended", "thread", "mode", "state", "action")
_OUTCOMES = {State.FAILED: "failed", State.CANCELLED: "cancelled", State.OPEN: "unfinished"}

Event = dict[str, Any]


class Timeline:
    """`origin` is the time, in the nanoseconds of the monotonic clock, that shows as zero."""

    def __init__(self, file: IO[bytes], origin: int) -> None:
        self._file, self._origin = file, origin
        self._separator = b"\n"
        # Not the system's numbers, which it reuses: a viewer would merge the tracks.
        self._ids = itertools.count(1)
        file.write(b'{"displayTimeUnit":"ns","otherData":{"coterie_trace":%d},' % _VERSION)
        file.write(b'"traceEvents":[')

    def add(self, recording: Recording) -> None:
        events = self._events(recording)
        while batch := list(itertools.islice(events, _BATCH)):
            self._file.write(self._separator + b",\n".join(map(msgspec.json.encode, batch)))
            self._separator = b",\n"

    def finish(self) -> None:
        self._file.write(b"\n]}\n")

    def _events(self, recording: Recording) -> Iterator[Event]:
        rank = recording.rank
        threads = sorted({1, *recording.entries["thread"].tolist()})
        ids = {thread: next(self._ids) for thread in threads}
        tracks = {thread: {"pid": ids[1], "tid": ids[thread]} for thread in threads}
        yield _about("process_name", name=recording.name) | tracks[1]
        yield _about("process_sort_index", sort_index=ids[1]) | tracks[1]
        for thread, track in tracks.items():
            yield _about("thread_name", name=f"thread {thread}") | track
        for start in range(0, len(recording.entries), _BATCH):
            piece = recording.entries[start : start + _BATCH]
            for row in piece[[*_FIELDS, "length", "text"]].tolist():
                yield from self._call(recording, tracks, row)
        yield tracks[1] | {
            "name": "was killed with the job" if rank.status is None else rank.fate,
            "ph": "i",
            "s": "t",
            "ts": (recording.end - self._origin) / 1000,
            "args": {"pid": rank.pid},
        }

    def _call(self, recording: Recording, tracks: dict[int, Event], row: Any) -> Iterator[Event]:
        serial, key, number, began, ended, thread, mode, state, action, length, text = row
        words = journal.words(text, length)
        name = journal.name_of(words)
        group = recording.groups.get(key)
        args = {"call": words, "group": group.name if group else f"{key:x}"}
        if action == Action.COLLECTIVE:
            name = name if number else "init"
            args["number"] = number
        if state != State.DONE:
            args["outcome"] = _OUTCOMES[state]
        event = {
            "name": f"wait for {name}" if mode == Mode.WAITING else name,
            "cat": "coterie",
            "ts": (began - self._origin) / 1000,
            **tracks[thread],
        }
        if mode != Mode.ASYNC:
            yield event | {"ph": "X", "dur": (ended - began) / 1000, "args": args}
            return
        # A thread's slices must nest, and these overlap freely.
        event["id"] = hex(event["pid"] << 48 | serial)
        yield event | {"ph": "b", "args": args}
        yield event | {"ph": "e", "ts": (ended - self._origin) / 1000}


def _about(kind: str, **args: object) -> Event:
    return {"name": kind, "ph": "M", "args": args}
