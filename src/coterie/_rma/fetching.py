"""The reader's side of values by name. A fetch whose caller gets no result uses nothing up.

A blocking fetch sends its receipts last of all. One in the background sends them once the values
are there, since its owners may be waiting for that. If it is withdrawn later, this rank keeps the
values for its next fetch of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from coterie._arrays import checks
from coterie._arrays.inputs import NDArray
from coterie._errors import CoterieError
from coterie._native import rma
from coterie._rma import values
from coterie._rma.pending import PendingOperation

if TYPE_CHECKING:
    from coterie._rma.group import OneSided

Key = tuple[int, str]
"""A value's owner and name."""


def fetch(group: OneSided, requests: object, timeout: float | None, async_op: object) -> Any:
    size = group._planner.size
    keys = [_key(each, size) for each in checks.items(requests, "requests")]
    in_background = async_op is not False and checks.flag(async_op, "async_op")
    pending = _Fetch(group, keys)
    try:
        pending.start(timeout, in_background)
        if in_background:
            return pending.work()
        result = pending.result()
        pending.confirm()
    except BaseException:
        pending.withdraw()
        raise
    return result


class _Fetch(PendingOperation):
    __slots__ = ("_asked", "_is_unpacked", "_keys", "_taken", "_unread", "_withdrawn")

    def __init__(self, group: OneSided, keys: Sequence[Key]) -> None:
        super().__init__(group, rma.Operation(group))
        self._keys, self._unread = keys, group._rma.unread
        self._asked: list[Key] = []  # Requested from their owners.
        self._taken: dict[Key, list[NDArray]] = {}  # Left by earlier fetches that were withdrawn.
        self._is_unpacked = self._withdrawn = False

    def start(self, timeout: float | None, in_background: bool) -> None:
        # A second request for a value would wait for its next publication.
        for key in dict.fromkeys(self._keys):
            # No handler of a signal, and no other thread, runs between these statements.
            if key in self._unread:
                self._taken[key] = self._unread[key][0]
                del self._unread[key][0]
                if not self._unread[key]:
                    del self._unread[key]
            else:
                self._asked.append(key)
        wanted = [(rank, name, f"{name!r} from rank {rank}") for rank, name in self._asked]
        text = f"fetch of {wanted[0][2]}" if len(wanted) == 1 else f"fetch of {len(wanted)} values"
        rma.fetch(self._call, self._group, wanted, text, timeout, in_background)

    def confirm(self) -> None:
        rma.confirm(self._call)

    def cancelled(self) -> bool:
        return self._withdrawn

    def finishes(self) -> bool:
        return True

    def cancel(self) -> bool:
        return self._call.cancel() and self.withdraw()

    def withdraw(self) -> bool:
        if not self._withdrawn:
            self._withdrawn = True
            if not super().withdraw() and self._call.succeeded():
                self._taken = self._arrived()
            self._put_back()
        return True

    def claim(self) -> None:
        if not self._is_unpacked and not self._withdrawn and self._call.succeeded():
            self._taken = self._arrived()
            self._put_back()
        self._is_unpacked, self._taken = True, {}
        super().claim()

    def result(self) -> list[Any]:
        try:
            self._call.complete(self._group)
        except CoterieError:
            self._put_back()
            raise
        if len(self._asked) == len(self._keys):
            result = list(map(values.unpack, rma.values_of(self._call)))
        else:  # A value that is asked for twice must not share its memory.
            arrived = self._arrived()
            last = {key: index for index, key in enumerate(self._keys)}
            result = [
                values.unpack(arrived[key] if last[key] == i else list(map(np.copy, arrived[key])))
                for i, key in enumerate(self._keys)
            ]
        self._is_unpacked = True
        return result

    def _arrived(self) -> dict[Key, list[NDArray]]:
        return self._taken | dict(zip(self._asked, rma.values_of(self._call), strict=True))

    def _put_back(self) -> None:
        taken, self._taken = self._taken, {}
        for key, parts in taken.items():
            # One for any reader isn't used up, and may be out of date by the next fetch.
            if not values.is_for_anyone(parts):
                self._unread.setdefault(key, []).insert(0, parts)


def _key(request: object, size: int) -> Key:
    if not isinstance(request, (tuple, list)) or len(request) != 2:
        raise TypeError(f"requests must be a list of (rank, name) pairs, but has {request!r}")
    return checks.rank(request[0], "the rank of a request", size), values.checked_name(request[1])
