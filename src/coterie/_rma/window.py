"""Window."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any, ParamSpec, Self, cast

import numpy as np

from coterie import _cuda, _native
from coterie._arrays import checks, tensors
from coterie._arrays.inputs import NDArray
from coterie._errors import ClosedError, CoterieError
from coterie._native import rma
from coterie._rma import elements, opening
from coterie._rma.batch import Batch
from coterie._rma.elements import Verb
from coterie._rma.pending import PendingOperation

if TYPE_CHECKING:
    from coterie._rma.group import OneSided

_P = ParamSpec("_P")


def _native_method(function: Callable[_P, Any]) -> Callable[_P, Any]:
    """The binding makes an ordinary blocking call itself, and leaves any other to `function`."""
    method = rma.for_windows(_native.method(function, function.__name__, False))
    return cast(Callable[_P, Any], functools.update_wrapper(method, function))


class Window:
    """An array on each rank of a group, which the others use with no call from its owner.

    It comes from `Group.window`. Offsets count elements of the target's flattened array. A call
    returns when it has been applied at the target, or with `async_op=True` gives a Work for that.
    """

    __module__ = "coterie"

    def __init__(self, group: OneSided, array: Any, depth: int, timeout: float | None) -> None:
        self._group, self._rank, self._size = group, group.rank, group.size
        opened = opening.open_window(group, array, depth, timeout)
        self._native, self._elements, self._view, self._writable, self._transports = opened
        self._hold = tensors.hold_under(self._view)
        self._has_moved = False
        self._open_windows = group._rma.windows
        self._open_windows.add(self, self._native, self._hold)

    @_native_method
    def put(
        self,
        x: Any,
        rank: int,
        offset: int = 0,
        *,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Write the elements of `x` to the array of `rank`."""
        builder = rma.BatchBuilder()
        builder.add(Verb.WRITE, self._source(x, rank), elements.offset(offset), 0)
        return self._run("put", builder, rank, True, timeout, async_op)

    @_native_method
    def get(
        self,
        out: Any,
        rank: int,
        offset: int = 0,
        *,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Fill `out` from the array of `rank`, and return it."""
        builder = rma.BatchBuilder()
        array, finish = self._target(out, rank)
        builder.add(Verb.READ, array, elements.offset(offset), 0)
        return self._run("get", builder, rank, False, timeout, async_op, finish)

    @_native_method
    def accumulate(
        self,
        x: Any,
        rank: int,
        offset: int = 0,
        op: str = "sum",
        *,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Combine `x` into the array of `rank`. Each element is updated atomically."""
        builder, code = rma.BatchBuilder(), self._elements.op(op)
        builder.add(Verb.ACCUMULATE, self._source(x, rank), elements.offset(offset), code)
        return self._run("accumulate", builder, rank, True, timeout, async_op)

    @_native_method
    def fetch_add(
        self,
        value: Any,
        rank: int,
        offset: int = 0,
        *,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Add to one element atomically, and return what it was."""
        builder, cells = rma.BatchBuilder(), self._elements.atomic(value=value)
        builder.add(Verb.FETCH_ADD, cells, elements.offset(offset), self._elements.op("sum"))
        finish = functools.partial(self._elements.old_value, cells, value)
        return self._run("fetch_add", builder, rank, True, timeout, async_op, finish)

    @_native_method
    def compare_swap(
        self,
        expected: Any,
        new: Any,
        rank: int,
        offset: int = 0,
        *,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Replace one element atomically if it has the bits of `expected`. Returns what it was."""
        builder, cells = rma.BatchBuilder(), self._elements.atomic(new=new, expected=expected)
        builder.add(Verb.COMPARE_SWAP, cells, elements.offset(offset), 0)
        finish = functools.partial(self._elements.old_value, cells, new)
        return self._run("compare_swap", builder, rank, True, timeout, async_op, finish)

    def put_blocks(
        self,
        x: Any,
        rank: int,
        src_offsets: Any,
        dst_offsets: Any,
        lengths: Any,
        *,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Write `lengths[i]` elements from `src_offsets[i]` of `x` to `dst_offsets[i]`."""
        batch = self.batch(rank)
        source = (
            self._elements.host_copy(x, "x", writing=False, in_place=False)
            if _cuda.is_device(x)
            else self._source(x, rank)
        )
        batch._write_blocks(source, src_offsets, dst_offsets, lengths)
        return batch._run("put_blocks", timeout, async_op)

    def get_blocks(
        self,
        out: Any,
        rank: int,
        src_offsets: Any,
        dst_offsets: Any,
        lengths: Any,
        *,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Read `lengths[i]` elements from `src_offsets[i]` to `dst_offsets[i]` of `out`."""
        batch = self.batch(rank)
        if _cuda.is_device(out):
            batch.get_blocks(out, src_offsets, dst_offsets, lengths)
            return batch._run("get_blocks", timeout, async_op, lambda: out)
        array, finish = self._target(out, rank, in_part=True)
        batch._read_blocks(array, src_offsets, dst_offsets, lengths)
        return self._run("get_blocks", batch._builder, rank, False, timeout, async_op, finish)

    def batch(self, rank: int) -> Batch:
        """An empty batch of transfers to `rank`."""
        self._check_memory()
        return Batch(self, checks.rank(rank, "rank", self._size))

    def wait_notify(
        self, src: int, tag: int = 0, *, timeout: float | None = None, async_op: bool = False
    ) -> Any:
        """Take one notification from `src`. All that came before it is then done and visible."""
        _native.refuse_if_traced("Window.wait_notify")
        src, tag = checks.rank(src, "src", self._size), checks.tag(tag)
        text, in_background = f"wait_notify({src=}, {tag=})", checks.flag(async_op, "async_op")
        self._check_memory()
        call = rma.Operation(self._group)
        # What was put while it waited may have gone to memory that the tensor has left.
        finish = None if self._hold is None else self._check_memory
        pending = PendingOperation(self._group, call, finish, keep=self)
        try:
            self._native.wait_notify(call, self._group, src, tag, text, timeout, in_background)
            return pending.work() if in_background else pending.result()
        except BaseException:
            pending.withdraw()
            raise

    def stats(self) -> dict[str, int]:
        """This rank's requests so far: `posted`, `signalled`, and `peak_outstanding` to a rank."""
        self._check_memory()
        names = ("posted", "signalled", "peak_outstanding")
        return dict(zip(names, self._native.stats(), strict=True))

    def close(self) -> None:
        """Stop using the window, without waiting for the other ranks. No later write lands.

        This rank's transfers may finish while they make headway, and then raise ClosedError.
        """
        self._close(graceful=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._close(graceful=error is None)

    def __reduce__(self) -> Any:
        raise TypeError("a Window belongs to one process and can't be pickled or copied")

    def _close(self, graceful: bool) -> None:
        """Unless `graceful`, another error is on its way: don't wait, and raise nothing."""
        hold, self._hold = self._hold, None
        has_moved = hold is not None and hold.has_moved()
        self._has_moved |= has_moved
        is_sealed = self._open_windows.close(self._native, graceful)
        self._view = np.empty(0)
        if graceful and has_moved:
            raise self._moved_error()
        if graceful and not is_sealed:
            raise CoterieError(
                f"the window of rank {self._rank} is closed, but a rank that froze while it used "
                "the array may still write to it: the kernel refused to make its pages private. "
                "Go on with a copy of the array"
            )

    def _check_memory(self) -> None:
        if (hold := self._hold) is not None and hold.has_moved():
            self._close(graceful=False)
        if self._has_moved:
            raise self._moved_error()

    def _moved_error(self) -> ClosedError:
        return ClosedError(
            f"the tensor of rank {self._rank} has been given other memory since this window was "
            "opened, by `.data =`, set_, resize_ or share_memory_, and lacks what was put there "
            "since. The window is now closed; open a new one once the tensor has moved",
            "its tensor has moved",
        )

    def _is_own(self, array: NDArray, rank: object) -> bool:
        return rank == self._rank and np.may_share_memory(array, self._view)

    def _source(self, x: Any, rank: object) -> NDArray:
        array = self._elements.source(x)
        return array.copy() if self._is_own(array, rank) else array

    def _target(
        self, out: Any, rank: object, in_part: bool = False
    ) -> tuple[NDArray, Callable[[], Any]]:
        """The array that the core fills, and a function that then gives the call's result."""
        if self._elements.is_plain_target(out) and not self._is_own(out, rank):
            return out, lambda: out
        if _cuda.is_device(out):
            return self._elements.gpu_target(out)
        target = self._elements.target(out)
        array = target.dense()
        if self._is_own(array, rank):
            array = np.empty_like(array)
        if in_part and array is not target.view:
            array[...] = target.view
        return array, functools.partial(target.take, array)

    def _run(
        self,
        call: str,
        builder: rma.BatchBuilder,
        rank: Any,
        writes: bool,
        timeout: float | None,
        async_op: object,
        finish: Callable[[], Any] | None = None,
    ) -> Any:
        _native.refuse_if_traced(f"Window.{call}")
        if type(rank) is not int or not 0 <= rank < self._size:
            rank = checks.rank(rank, "rank", self._size)
        if writes and not self._writable[rank]:
            raise ValueError(f"the array of rank {rank} in this window is read-only")
        in_background = async_op is not False and checks.flag(async_op, "async_op")
        text = f"{call} on the window of rank {rank}"
        if self._hold is not None or self._has_moved:
            self._check_memory()
        kind = None if call == "a batch" else call.removesuffix("_blocks")
        submissions = builder.submissions
        try:
            running = self._native.submit(
                self._group, builder, rank, kind, text, timeout, in_background
            )
            if running is not None:
                return PendingOperation(self._group, running, finish, keep=self).work()
            return None if finish is None else finish()
        except BaseException:
            # It may have been applied, so making it again must not succeed. A finished read may be.
            if builder.submissions != submissions and (in_background or writes):
                self._native.give_up(rank, text)
            raise

    # For tests.

    def _tune(self, *, largest: int = 2**32 - 1, reckless: bool = False) -> None:
        """Cut transfers into smaller pieces, or break the rules of native/rma/flow_control.hpp."""
        self._native.tune(largest, reckless)

    def _routes(self) -> list[str]:
        """What carries reads and writes to each rank."""
        return self._transports
