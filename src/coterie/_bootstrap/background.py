"""Runs a call that has no timeout and ignores Ctrl-C on a thread, so that it can be abandoned."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

from coterie._system.waiting import wait_until

T = TypeVar("T")


class BackgroundCall(Generic[T]):
    def __init__(self, name: str, call: Callable[[], T]) -> None:
        self.outcome: Future[T] = Future()
        self._thread = threading.Thread(target=self._call, args=(call,), name=name, daemon=True)

    def run(self, deadline: float, meanwhile: Callable[[], object] = bool) -> bool:
        """Start the call and wait. False if `deadline` came first; `outcome` may still be set."""

        def sleep(seconds: float) -> None:
            meanwhile()
            wait([self.outcome], seconds)

        self._thread.start()
        if done := wait_until(self.outcome.done, sleep, deadline):
            self._thread.join()
        return done

    def _call(self, call: Callable[[], T]) -> None:
        try:
            self.outcome.set_result(call())
        except Exception as error:
            self.outcome.set_exception(error)
