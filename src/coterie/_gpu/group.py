"""The part of a Group that minds its work on GPUs."""

from __future__ import annotations

import weakref
from types import TracebackType
from typing import TYPE_CHECKING, Any

from coterie._errors import CoterieError
from coterie._failures import Finding, Kind
from coterie._rma.group import OneSided

if TYPE_CHECKING:
    from coterie._gpu.station import Station


class OnGpus(OneSided):
    _station_if_any: Station | None = None

    @property
    def _station(self) -> Station:
        if self._station_if_any is None:
            from coterie._gpu.station import Station

            station = Station()
            if vars(self).setdefault("_station_if_any", station) is station:
                weakref.finalize(self, station.release, False).atexit = False
        assert self._station_if_any is not None
        return self._station_if_any

    def stats(self) -> dict[str, Any]:
        """What this rank has done in the group so far.

        `["calls"][name]` has `calls`, `bytes` given as input, and `wait_time` in seconds.
        `["peers"][rank]` has `transport`, `bytes_sent`, `bytes_received` and `wait_time`.
        After a call on a GPU, `["gpu"]` has the `route`, its `reason`, and `calls` by route.
        The transfers of `fetch` and of windows are not counted.
        """
        station = self._station_if_any
        return super().stats() | ({} if station is None else {"gpu": station.statistics()})

    def close(self) -> None:
        """Leave the group, without waiting for the others. What was sent is still delivered.

        Calls that are under way get a moment to finish, and then raise ClosedError. Work that
        calls have left on a GPU is waited for, and its error raised if no call has done so.
        """
        super().close()
        self._report()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        super().__exit__(kind, error, trace)
        if error is None:
            self._report()

    def _report(self) -> None:
        if self._station_if_any is not None:
            self._station_if_any.report()

    def _close(self, error: str, /) -> None:
        if (station := self._station_if_any) is None:
            return super()._close(error)
        try:
            if not error:
                station.land()
        finally:
            for link in list(station.links.values()):
                link.group._close(error)
            super()._close(error)
            station.release(cleanly=not error)

    def _explain(self, finding: Finding) -> CoterieError:
        # A message that times out leaves the group usable, and tells of no work on a GPU.
        is_harmless = finding.call is None and finding.kind == Kind.DEADLINE
        if self._station_if_any is not None and not is_harmless:
            self._station_if_any.heed_error()
        return super()._explain(finding)
