"""Batch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from coterie._calls import checks
from coterie._calls.arrays import NDArray
from coterie._native import onesided
from coterie._onesided import elements
from coterie._onesided.elements import Verb
from coterie._work import Work

if TYPE_CHECKING:
    from coterie._onesided.window import Window


class Batch:
    """Transfers to one rank's part of a window, which `Window.batch` begins.

    Its calls are those of a Window, without the rank. Arrays are used in place, each time that it
    is submitted. Between fences, transfers may be done in any order.
    """

    __module__ = "coterie"
    __slots__ = ("_draft", "_elements", "_rank", "_window", "_writes")

    def __init__(self, window: Window, rank: int) -> None:
        self._window, self._rank, self._elements = window, rank, window._elements
        self._draft = onesided.Draft()
        self._writes = False

    def put(self, x: Any, offset: int = 0) -> None:
        self._write(Verb.WRITE, x, offset, 0)

    def accumulate(self, x: Any, offset: int = 0, op: str = "sum") -> None:
        self._write(Verb.ACCUMULATE, x, offset, self._elements.op(op))

    def get(self, out: Any, offset: int = 0) -> None:
        target = self._elements.target(out, in_place=True)
        self._draft.add(Verb.READ, target.view, elements.offset(offset), 0)

    def put_blocks(self, x: Any, src_offsets: Any, dst_offsets: Any, lengths: Any) -> None:
        source = self._elements.source(x, in_place=True)
        self._write_blocks(source, src_offsets, dst_offsets, lengths)

    def get_blocks(self, out: Any, src_offsets: Any, dst_offsets: Any, lengths: Any) -> None:
        target = self._elements.target(out, in_place=True)
        self._read_blocks(target.view, src_offsets, dst_offsets, lengths)

    def fence(self) -> None:
        """Nothing after this starts until all before it is done."""
        self._draft.fence()

    def notify(self, tag: int = 0) -> None:
        """End one `wait_notify` of the target, once all before this is done."""
        self._draft.notify(checks.tag(tag))

    def submit(self, *, timeout: float | None = None) -> Work:
        """Check all of it, and start it. The Work is done when all is applied at the target."""
        run = self._window._run
        return cast(Work, run("a batch", self._draft, self._rank, self._writes, timeout, True))

    def _write(self, verb: Verb, x: Any, offset: object, op: int) -> None:
        self._draft.add(verb, self._elements.source(x, in_place=True), elements.offset(offset), op)
        self._writes = True

    def _write_blocks(self, array: NDArray, src: Any, dst: Any, lengths: Any) -> None:
        here, there, sizes = elements.columns(src_offsets=src, dst_offsets=dst, lengths=lengths)
        self._draft.add_blocks(Verb.WRITE, array, here, there, sizes)
        self._writes = True

    def _read_blocks(self, array: NDArray, src: Any, dst: Any, lengths: Any) -> None:
        there, here, sizes = elements.columns(src_offsets=src, dst_offsets=dst, lengths=lengths)
        self._draft.add_blocks(Verb.READ, array, here, there, sizes)
