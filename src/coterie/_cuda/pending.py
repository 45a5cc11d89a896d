"""Keeps a failed call's memory alive until the GPU work that uses it has ended."""

from __future__ import annotations

import os
from collections.abc import Sequence

from coterie._cuda.interface import Event
from coterie._errors import CoterieError
from coterie._system.threads import OnDemandThread

_POLL_SECONDS = 0.01
_held: dict[object, tuple[Sequence[Event], object]] = {}


def hold_until(events: Sequence[Event], memory: object) -> None:
    _held[object()] = events, memory
    _thread.wake()


def _release() -> float | None:
    for key, (events, _) in _held.copy().items():
        if _are_done(events):
            del _held[key]
    return _POLL_SECONDS if _held else None


def _are_done(events: Sequence[Event]) -> bool:
    try:
        return all(event.done() for event in events)
    except CoterieError:
        return True  # An event that fails is of a context in which nothing runs any more.


_thread = OnDemandThread("coterie-gpu", _release)
os.register_at_fork(after_in_child=_held.clear)
