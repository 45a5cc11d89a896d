"""How a group that has worked on GPUs begins and ends that."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Protocol

from coterie._gpu.station import Station
from coterie._runtime.protocol import GroupLike


class OnGpus(GroupLike, Protocol):
    @property
    def _station(self) -> Station: ...


def state_for(group: GroupLike) -> Station:
    """New GPU state, which is released if the group is dropped without being closed."""
    station = Station()
    weakref.finalize(group, station.release, False).atexit = False
    return station


def close(station: Station, error: str, leave: Callable[[str], None]) -> None:
    """Work on the GPU needs the group until it ends, so `leave` comes between that and release."""
    try:
        if not error:
            station.land()
    finally:
        for link in list(station.links.values()):
            link.group._close(error)
        leave(error)
        station.release(cleanly=not error)
