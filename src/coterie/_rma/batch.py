"""Batch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np

from coterie import _cuda
from coterie._arrays import checks, tensors
from coterie._arrays.inputs import NDArray
from coterie._native import rma
from coterie._rma import elements
from coterie._rma.elements import Verb
from coterie._work import Work

if TYPE_CHECKING:
    from coterie._cuda.windows import HostCopy


class _Window(Protocol):
    """What a batch needs of its `Window`."""

    @property
    def _elements(self) -> elements.Elements: ...
    @property
    def _run(self) -> Callable[..., Any]: ...


class Batch:
    """Transfers to one rank's part of a window, which `Window.batch` begins.

    Its calls are those of a Window, without the rank. Arrays are used in place, each time that it
    is submitted. Between fences, transfers may be done in any order.
    """

    __module__ = "coterie"
    __slots__ = ("_builder", "_elements", "_host_copies", "_rank", "_tensors", "_window", "_writes")

    def __init__(self, window: _Window, rank: int) -> None:
        self._window, self._rank, self._elements = window, rank, window._elements
        self._builder = rma.BatchBuilder()
        self._writes = False
        self._host_copies: list[HostCopy] = []  # Of the arrays that are on a GPU.
        self._tensors: list[NDArray] = []  # NumPy views of the tensors that it fills.

    def put(self, x: Any, offset: int = 0) -> None:
        self._write(Verb.WRITE, x, offset, 0)

    def accumulate(self, x: Any, offset: int = 0, op: str = "sum") -> None:
        self._write(Verb.ACCUMULATE, x, offset, self._elements.op(op))

    def get(self, out: Any, offset: int = 0) -> None:
        self._add(Verb.READ, self._target(out), offset, 0)

    def put_blocks(self, x: Any, src_offsets: Any, dst_offsets: Any, lengths: Any) -> None:
        self._write_blocks(self._source(x), src_offsets, dst_offsets, lengths)

    def get_blocks(self, out: Any, src_offsets: Any, dst_offsets: Any, lengths: Any) -> None:
        self._read_blocks(self._target(out), src_offsets, dst_offsets, lengths)

    def fence(self) -> None:
        """Nothing after this starts until all before it is done."""
        self._builder.fence()

    def notify(self, tag: int = 0) -> None:
        """End one `wait_notify` of the target, once all before this is done."""
        self._builder.notify(checks.tag(tag))

    def submit(self, *, timeout: float | None = None) -> Work:
        """Check all of it, and start it. The Work is done when all is applied at the target."""
        return cast(Work, self._run("a batch", timeout, True))

    def _run(
        self,
        call: str,
        timeout: float | None,
        async_op: object,
        finish: Callable[[], Any] | None = None,
    ) -> Any:
        if self._tensors:
            finish = functools.partial(_follow, tuple(self._tensors))
        if self._host_copies:
            finish = _cuda.windows.begin(tuple(self._host_copies), finish)
        run = self._window._run
        return run(call, self._builder, self._rank, self._writes, timeout, async_op, finish)

    def _source(self, x: Any) -> NDArray | HostCopy:
        if _cuda.is_device(x):
            return self._elements.host_copy(x, "x", writing=False, in_place=True)
        return self._elements.source(x, in_place=True)

    def _target(self, out: Any) -> NDArray | HostCopy:
        if _cuda.is_device(out):
            return self._elements.host_copy(out, "out", writing=True, in_place=True)
        view = self._elements.target(out, in_place=True).view
        if tensors.is_view_of(view, out):
            self._tensors.append(view)
        return view

    def _add(self, verb: Verb, array: NDArray | HostCopy, offset: object, op: int) -> None:
        if isinstance(array, np.ndarray):
            self._builder.add(verb, array, elements.offset(offset), op)
        else:
            self._builder.add(verb, array.whole(), elements.offset(offset), op)
            self._host_copies.append(array)

    def _add_blocks(
        self, verb: Verb, array: NDArray | HostCopy, here: NDArray, there: NDArray, sizes: NDArray
    ) -> None:
        if isinstance(array, np.ndarray):
            self._builder.add_blocks(verb, array, here, there, sizes)
        else:
            self._builder.add_blocks(verb, *array.select(here, sizes), there, sizes)
            self._host_copies.append(array)

    def _write(self, verb: Verb, x: Any, offset: object, op: int) -> None:
        self._add(verb, self._source(x), offset, op)
        self._writes = True

    def _write_blocks(self, array: NDArray | HostCopy, src: Any, dst: Any, lengths: Any) -> None:
        here, there, sizes = elements.columns(src_offsets=src, dst_offsets=dst, lengths=lengths)
        self._add_blocks(Verb.WRITE, array, here, there, sizes)
        self._writes = True

    def _read_blocks(self, array: NDArray | HostCopy, src: Any, dst: Any, lengths: Any) -> None:
        there, here, sizes = elements.columns(src_offsets=src, dst_offsets=dst, lengths=lengths)
        self._add_blocks(Verb.READ, array, here, there, sizes)


def _follow(views: tuple[NDArray, ...]) -> None:
    """Tensors whose memory moved while the batch ran get what it read."""
    for view in views:
        tensors.owner(view)
