"""Waiting, for streams that must not block.

A stream is an iterator that yields a `Wait` where it would block, so that a union can turn to
another input. Stages pass it on without showing it to the caller's functions, and whoever reads
the end of the chain sleeps on it.
"""

from __future__ import annotations

import select
import sys
from collections.abc import Callable, Generator, Iterable
from typing import Any, Protocol

from coterie._system.waiting import TICK

_MIXED_SECONDS = 0.005  # No one call waits for both descriptors and Ray's references.


class Waitable(Protocol):
    def ready(self) -> bool:
        """Whether the stream can go on. Does no I/O."""

    def signals(self) -> Iterable[tuple[Any, Callable[[Any], None]]]:
        """Descriptors or Ray references to sleep on, and what to call with one that is ready."""


class Yielding:
    """A wait that only reading another input of the same union can end."""

    def __init__(self, blocked: Callable[[], bool]) -> None:
        self._blocked = blocked

    def ready(self) -> bool:
        return not self._blocked()

    def signals(self) -> list[Any]:
        return []


class Wait:
    """Stands in for an item until one of its `causes` is ready.

    A `firm` one is passed on and never skipped: the ranks must read their inputs in one order.
    """

    __slots__ = ("causes", "firm")

    def __init__(self, causes: Iterable[Waitable], firm: bool = False) -> None:
        self.causes, self.firm = list(causes), firm

    def over(self) -> bool:
        for cause in self.causes:  # noqa: SIM110  Quicker than `any`, once for each lock step.
            if cause.ready():
                return True
        return False

    def look(self) -> bool:
        """Take in what has arrived, without blocking. True if the wait is over."""
        if not self.over():
            sleep(self.causes, 0)
        return self.over()

    def block(self) -> None:
        if not self.over():
            sleep(self.causes)


def sleep(causes: Iterable[Waitable], seconds: float = TICK) -> None:
    """Return once something has arrived for one of `causes`, or after `seconds`.

    It must return by itself, since another thread may take the reply that this one sleeps for.
    """
    poller = select.poll()
    descriptors, references = {}, {}
    for cause in causes:
        for signal, handler in cause.signals():
            if type(signal) is int:
                descriptors[signal] = handler
                poller.register(signal, select.POLLIN)
            else:
                references[signal] = handler
    if references:
        # Unlike a poll, this lends the CPU of a waiting task to the tasks that it waits for.
        ray, pending = sys.modules["ray"], list(references)
        ready = ray.wait(pending, num_returns=len(pending), timeout=0)[0]
        if not ready and seconds:
            patience = min(seconds, _MIXED_SECONDS) if descriptors else seconds
            ready = ray.wait(pending, timeout=patience)[0]
        for reference in ready:
            references[reference](reference)
        seconds = 0
    for descriptor, _ in poller.poll(seconds * 1000):
        descriptors[descriptor](descriptor)


def blocking(stream: Iterable[Any]) -> Generator[Any, None, None]:
    """The stream's items alone."""
    for item in stream:
        if type(item) is Wait:
            item.block()
        else:
            yield item
