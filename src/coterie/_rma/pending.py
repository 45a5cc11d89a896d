"""One-sided calls that have been started, as a Work needs them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from coterie import _native
from coterie._native import rma
from coterie._work import Work

_GRACE = 0.2


class PendingOperation:
    """A Pending of coterie/_work.py. `finish` makes the result, and `keep` lives until then."""

    __slots__ = ("_call", "_finish", "_group", "_keep", "_result")

    def __init__(
        self,
        group: _native.Group,
        call: rma.Operation,
        finish: Callable[[], Any] | None = None,
        keep: object = None,
    ) -> None:
        self._group, self._call, self._finish, self._keep = group, call, finish, keep
        self._result: Any = None

    def done(self) -> bool:
        return self._call.done()

    def cancelled(self) -> bool:
        return self._call.cancelled()

    def finishes(self) -> bool:
        return self._finish is not None

    def cancel(self) -> bool:
        return self._call.cancel()

    def withdraw(self) -> bool:
        """Undo the call, or fail a transfer that doesn't end soon. False if it took effect."""
        call = self._call
        if call.cancel() or call.undo():
            return True
        if call.wait(self._group, _GRACE):
            return False
        call.interrupt()
        return not call.succeeded()

    def claim(self) -> None:
        self._finish = self._keep = None
        self._call.release_arrays()

    def wait(self, timeout: float) -> bool:
        return self._call.wait(self._group, timeout)

    def warn(self, warning: _native.WaitWarning, waited: float) -> bool:
        return self._call.warn(self._group, warning, waited)

    def result(self) -> Any:
        """Wait for the result. After Ctrl-C this can be called again."""
        self._call.complete(self._group)
        if self._finish is not None:
            self._result = self._finish()
        PendingOperation.claim(self)
        return self._result

    def work(self) -> Work:
        return Work(self)
