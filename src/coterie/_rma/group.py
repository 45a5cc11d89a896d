"""The part of a Group that needs no call from the other rank."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, cast

from coterie._errors import CoterieError
from coterie._failures import Cause, Finding
from coterie._recovery.group import Recovery

if TYPE_CHECKING:
    from coterie._arrays.inputs import NDArray
    from coterie._group import Group
    from coterie._native import rma
    from coterie._rma.serving import OpenWindows
    from coterie._rma.values import Publication
    from coterie._rma.window import Window


class OneSided(Recovery):
    def publish(
        self,
        name: str,
        value: Any,
        *,
        readers: Sequence[int] | Literal["any"] | None = None,
        copy: bool = True,
    ) -> Publication:
        """Offer an array or a SparseRows under `name`, and serve it in the background.

        The name is free again once each of `readers`, by default all other ranks, has fetched it.
        With "any" it is served until withdrawn. With `copy=False`, leave it unchanged meanwhile.
        """
        from coterie._rma import values

        return values.publish(self, name, value, readers, copy)

    def fetch(
        self,
        requests: Iterable[tuple[int, str]],
        *,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """The value for each `(owner, name)`, in a list. It waits for those not yet published."""
        from coterie._rma import fetching

        return fetching.fetch(self, requests, timeout, async_op)

    def window(self, array: Any, *, queue_depth: int = 512, timeout: float | None = None) -> Window:
        """Open each rank's `array` to the others' reads and writes. Every rank calls this.

        The arrays have one dtype, and any lengths. At most `queue_depth` requests are under way
        from one rank to another.
        """
        from coterie._rma.window import Window

        return Window(cast("Group", self), array, queue_depth, timeout)

    @functools.cached_property
    def _published(self) -> _Published:
        return _Published()

    @functools.cached_property
    def _unread(self) -> dict[tuple[int, str], list[list[NDArray]]]:
        """The values that fetches have used up but not returned, by owner and name."""
        return {}

    @functools.cached_property
    def _windows(self) -> OpenWindows:
        from coterie._rma.serving import OpenWindows

        return OpenWindows()

    def _explain(self, finding: Finding) -> CoterieError:
        # Whoever learns of an abort may reuse the arrays, and a frozen rank hasn't heard of it.
        if any(cause == Cause.ABORTED for _, cause, _ in finding.found):
            self._windows.close_all()
        return super()._explain(finding)

    def _close(self, error: str, /) -> None:
        try:
            super()._close(error)
        finally:
            if self._is_closed():
                vars(self).pop("_published", None)
                vars(self).pop("_unread", None)
                if (windows := vars(self).pop("_windows", None)) is not None:
                    windows.close_all()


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
