"""One-sided calls that go on in the background."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from coterie import _native
from coterie._native import onesided
from coterie._work import Work


class _Pending:
    """What a Work needs of a call: see _native.Pending."""

    __slots__ = ("_call", "_finish", "_group", "cancel", "cancelled", "done")

    def __init__(
        self, group: _native.Group, call: onesided.Call, finish: Callable[[], Any] | None
    ) -> None:
        self._group, self._call, self._finish = group, call, finish
        self.done, self.cancel, self.cancelled = call.done, call.cancel, call.cancelled

    def finishes(self) -> bool:
        return self._finish is not None

    def wait(self, timeout: float) -> bool:
        return self._call.wait(self._group, timeout)

    def warn(self, vigil: _native.Vigil, waited: float) -> bool:
        return self._call.warn(self._group, vigil, waited)

    def result(self) -> Any:
        self._call.complete(self._group)
        return None if self._finish is None else self._finish()


def outcome(
    group: _native.Group, call: onesided.Call | None, finish: Callable[[], Any] | None = None
) -> Any:
    """What `finish` gives, or if the call is still under way a Work for that."""
    if call is not None:
        return Work(cast(_native.Pending, _Pending(group, call, finish)))
    return None if finish is None else finish()
