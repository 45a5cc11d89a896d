"""What a group keeps for one-sided calls, from the first of them until it closes."""

from __future__ import annotations

from typing import Protocol

from coterie._arrays.inputs import NDArray
from coterie._native import rma
from coterie._rma.serving import OpenWindows
from coterie._runtime.protocol import GroupLike


class RmaState:
    def __init__(self) -> None:
        self.windows = OpenWindows()
        self.published = _Published()
        # The values that fetches have used up but not returned, by owner and name.
        self.unread: dict[tuple[int, str], list[list[NDArray]]] = {}


class OneSided(GroupLike, Protocol):
    @property
    def _rma(self) -> RmaState: ...


class _Published:
    """Holds on to the publications that may be live, and so to their arrays."""

    def __init__(self) -> None:
        self._all: set[rma.Publication] = set()
        self._sweep_at = 1

    def keep(self, publication: rma.Publication) -> None:
        if len(self._all) >= self._sweep_at:
            for each in list(self._all):
                self.forget(each)
            self._sweep_at = 2 * len(self._all)
        self._all.add(publication)

    def forget(self, publication: rma.Publication) -> None:
        if not publication.is_live():
            self._all.discard(publication)
