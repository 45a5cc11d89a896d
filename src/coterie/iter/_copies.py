"""`duplicate`: one reading, queued for several copies, which any threads may read."""

from __future__ import annotations

import threading
import weakref
from typing import Any

from coterie._errors import ClosedError
from coterie.iter._nodes import Node, Reading, Resource
from coterie.iter._snapshots import snapshot
from coterie.iter._spill import SpillQueue, footprint
from coterie.iter._stages import Stream
from coterie.iter._waiting import Wait, Yielding

_END = object()


class Tee:
    """One reading, queued for each copy that still exists."""

    def __init__(self, node: Node, reading: Reading | None = None) -> None:
        self.node, self.reading = node, reading
        self.copies: weakref.WeakSet[Copy] = weakref.WeakSet()
        self.error: BaseException | None = None
        self.lock = threading.RLock()

    def advance(self) -> Wait | bool:
        """Queue the next item. False means that there is none."""
        if self.error is not None:
            raise self.error
        self.reading = self.reading or Reading(self.node)
        try:
            item = next(self.reading.stream)
            if type(item) is Wait:
                return item
            size = footprint(item)
            for number, copy in enumerate(list(self.copies)):
                # What one reader does to its item must not show in another's.
                own = snapshot(item, local=not self.node.fresh) if number else item
                copy.queue.push(own, size)
        except StopIteration:
            self.reading.release()
            return False
        except BaseException as error:
            self.error = error
            self.reading.release()
            raise
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        if self.reading is not None:
            raise TypeError("another copy from the same duplicate() has been read")
        return Tee, (self.node,)


class Copy(Node):
    fresh = True

    def __init__(self, tee: Tee) -> None:
        self._tee, self.inputs, self.shared = tee, [tee.node], tee.node.shared
        self.queue = SpillQueue()
        self._scope: object = None
        self._waiting = False
        tee.copies.add(self)

    def open(self, held: list[Resource], scope: object) -> Stream:
        self._check_open()
        self._scope = scope
        return self._read()

    def ready(self) -> bool:
        return bool(self.queue)

    def signals(self) -> list[Any]:
        return []

    def stop(self) -> None:
        tee = self._tee
        tee.copies.discard(self)
        self.queue = SpillQueue()
        if not tee.copies or tee.error is not None:
            if tee.reading is not None:
                tee.reading.release()
            tee.node.stop()

    def _check_open(self) -> None:
        if self not in self._tee.copies:
            raise ClosedError("this copy from duplicate() is closed")

    def _ahead(self) -> bool:
        """Whether a copy in the same union has more left to read, or was first to want more.

        The second keeps the union's order from depending on when items arrive.
        """
        with self._tee.lock:
            mine = len(self.queue)
            return any(
                len(copy.queue) > mine or (copy._waiting and not mine)
                for copy in list(self._tee.copies)
                if copy._scope is self._scope and copy is not self
            )

    def _read(self) -> Stream:
        while (item := self._next()) is not _END:
            yield item

    def _next(self) -> Any:
        with self._tee.lock:
            self._check_open()
            self._waiting = False
            if self._ahead():
                return Wait([Yielding(self._ahead)])
            if not self.queue:
                if isinstance(outcome := self._tee.advance(), Wait):
                    self._waiting = True
                    return Wait([*outcome.causes, self], outcome.firm)
                if not outcome:
                    return _END
            return self.queue.pop()

    def __reduce__(self) -> tuple[Any, ...]:
        return Copy, (self._tee,)
