"""Group: the public calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, cast

from coterie import _arrivals, _cuda, _gpu, _native, _sparse
from coterie._arrays import checks, shared
from coterie._calls import exchanges, gathers, messages, objects, reductions, spreads
from coterie._calls.recipe import Request
from coterie._calls.shortcuts import simplify
from coterie._gpu.group import OnGpus

if TYPE_CHECKING:
    from coterie._rounds import Start

P = ParamSpec("P")


def _collective(prepare: Callable[P, Request | Start]) -> Callable[P, Any]:
    """The native method that makes a call, given the function that prepares it.

    It handles `timeout` and `async_op` itself, and skips `prepare` for arguments that it knows.
    """
    return _named_after(prepare, _native.method(prepare, True, None))


def _reduction(prepare: Callable[P, Request | Start]) -> Callable[P, Any]:
    """The same, with a shortcut for numbers."""
    return _named_after(prepare, _native.method(prepare, True, simplify))


def _message(prepare: Callable[P, Request | Start]) -> Callable[P, Any]:
    """The same for a call that has no place in the order of the collectives."""
    return _named_after(prepare, _native.method(prepare, False, None))


def _named_after(prepare: Callable[P, object], method: Any) -> Callable[P, Any]:
    return cast(Callable[P, Any], functools.update_wrapper(method, prepare))


class Group(OnGpus):
    """Processes that make calls together. It comes from `coterie.init` or from another group.

    A call returns its result, of the same kind as its input, and leaves the input alone unless
    `out=` says where to write. `timeout=` is in seconds, and None is the group's. With
    `async_op=True` a call returns a `Work` at once. All ranks must make the same collective calls
    in the same order.
    """

    __module__ = "coterie"

    @_reduction
    def all_reduce(
        self,
        x: Any,
        op: str = "sum",
        *,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Request | Start:
        """The reduction of all ranks' `x`, on every rank."""
        if _sparse.is_sparse(x):
            return _sparse.reducing.all_reduce(self._planner, x, op, out)
        if _cuda.involves(x, out):
            return _gpu.reductions.all_reduce(self, x, op, out)
        return reductions.all_reduce(self._planner, x, op, out)

    @_collective
    def all_reduce_many(
        self,
        xs: Sequence[Any],
        op: str = "sum",
        *,
        out: Sequence[Any] | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Request | Start:
        """A list with the all_reduce of each array. Dtypes and shapes may be mixed."""
        if _cuda.among(xs, out):
            return _gpu.reductions.all_reduce_many(self, xs, op, out)
        return reductions.all_reduce_many(self._planner, xs, op, out)

    @_reduction
    def reduce(
        self,
        x: Any,
        op: str = "sum",
        *,
        root: int = 0,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Request | Start:
        """The reduction on `root`, and None elsewhere."""
        if _sparse.is_sparse(x):
            return _sparse.reducing.reduce(self._planner, x, op, root, out)
        if _cuda.involves(x, out):
            return _gpu.reductions.reduce(self, x, op, root, out)
        return reductions.reduce(self._planner, x, op, root, out)

    @_reduction
    def reduce_scatter(
        self,
        x: Any,
        op: str = "sum",
        *,
        counts: Sequence[int] | None = None,
        layout: str = "block",
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Request | Start:
        """This rank's block of the reduction, cut along axis 0 by `counts` or as np.array_split.

        SparseRows keep their numbers, and with `layout="cyclic"` rank r gets rows r, r + size, ...
        """
        if _sparse.is_sparse(x):
            return _sparse.reducing.reduce_scatter(self._planner, x, op, counts, layout, out)
        if layout != "block":
            raise ValueError(f"an array is cut into blocks, and layout={layout!r} is not that")
        if _cuda.involves(x, out):
            return _gpu.reductions.reduce_scatter(self, x, op, counts, out)
        return reductions.reduce_scatter(self._planner, x, op, counts, out)

    @_reduction
    def scan(
        self,
        x: Any,
        op: str = "sum",
        *,
        exclusive: bool = False,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Request | Start:
        """The reduction over ranks up to this one, folded from the left.

        If `exclusive`, this rank's `x` is left out, and rank 0 gets None.
        """
        if _cuda.involves(x, out):
            return _gpu.reductions.scan(self, x, op, exclusive, out)
        return reductions.scan(self._planner, x, op, exclusive, out)

    @_collective
    def all_gather(
        self,
        x: Any,
        *,
        axis: int = 0,
        out: Any = None,
        return_counts: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Request | Start:
        """All ranks' `x` joined along `axis`, where lengths may differ. Scalars give a vector.

        With `return_counts` it is (result, each rank's length), and `out` may be too long.
        SparseRows give a list.
        """
        if _sparse.is_sparse(x):
            return _sparse.carrying.all_gather(self._planner, x, axis, out, return_counts)
        if _cuda.involves(x, out):
            return _gpu.moves.all_gather(self, x, axis, out, return_counts)
        return gathers.all_gather(self._planner, x, axis, out, return_counts)

    @_collective
    def gather(
        self,
        x: Any,
        *,
        root: int = 0,
        axis: int = 0,
        out: Any = None,
        return_counts: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Request | Start:
        """As all_gather on `root`. Elsewhere None, or (None, None) with `return_counts`."""
        if _sparse.is_sparse(x):
            return _sparse.carrying.gather(self._planner, x, root, axis, out, return_counts)
        if _cuda.involves(x, out):
            return _gpu.moves.gather(self, x, root, axis, out, return_counts)
        return gathers.gather(self._planner, x, root, axis, out, return_counts)

    @_collective
    def gather_rows(
        self,
        shard: Any,
        ids: Any,
        *,
        layout: str = "block",
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Start:
        """`table[ids]`, for a table of which each rank has a `shard`. Each passes its own `ids`.

        Rank r has `np.array_split(table, size)[r]`, or `table[r::size]` with `layout="cyclic"`.
        """
        return _sparse.lookup.gather_rows(self._planner, shard, ids, layout)

    @_collective
    def scatter(
        self,
        x: Any,
        *,
        root: int = 0,
        counts: Sequence[int] | None = None,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Request | Start:
        """This rank's block of the root's `x`, cut as in reduce_scatter. Others may pass None."""
        if _cuda.involves(x, out):
            return _gpu.moves.scatter(self, x, root, counts, out)
        return spreads.scatter(self._planner, x, root, counts, out)

    @_collective
    def broadcast(
        self,
        x: Any,
        *,
        root: int = 0,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Request | Start:
        """The root's `x`. Other ranks pass None, or an array of the same dtype and shape."""
        if _sparse.is_sparse(x):
            return _sparse.carrying.broadcast(self._planner, x, root, out)
        if _cuda.involves(x, out):
            return _gpu.moves.broadcast(self, x, root, out)
        return spreads.broadcast(self._planner, x, root, out, _arrivals.unpack)

    @_collective
    def all_to_all(
        self,
        x: Any,
        *,
        counts: Sequence[int] | None = None,
        split_axis: int = 0,
        concat_axis: int = 0,
        out: Any = None,
        return_counts: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Request | Start:
        """Send block i of `x` to rank i, and join the blocks that arrive, whatever their lengths.

        A list with an array for each rank gives a list. `return_counts` is as in all_gather.
        """
        if _cuda.among(x, out):
            return _gpu.moves.all_to_all(
                self, x, counts, split_axis, concat_axis, out, return_counts
            )
        return exchanges.all_to_all(
            self._planner, x, counts, split_axis, concat_axis, out, return_counts
        )

    @_collective
    def shift(
        self,
        x: Any,
        by: int = 1,
        *,
        periodic: bool = False,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Request | Start:
        """The `x` of rank `rank - by`, whatever its shape, or None if there is no such rank."""
        if _cuda.involves(x, out):
            return _gpu.moves.shift(self, x, by, periodic, out)
        return spreads.shift(self._planner, x, by, periodic, out)

    @_collective
    def exchange(
        self,
        xs: Mapping[int, Any],
        sources: Iterable[int],
        *,
        out: Mapping[int, Any] | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Request | Start:
        """Send `xs[dst]` to each `dst`, and return {src: array} for each of `sources`.

        Every rank calls it, and `sources` must be exactly the ranks that send to this one.
        """
        if _cuda.among(xs, out):
            return _gpu.moves.exchange(self, xs, sources, out)
        return exchanges.exchange(self._planner, xs, sources, out)

    @_collective
    def barrier(self, *, timeout: float | None = None, async_op: bool = False) -> Request:
        """Return once every rank has called it."""
        return objects.barrier(self._planner)

    @_collective
    def broadcast_object(
        self,
        obj: Any = None,
        *,
        root: int = 0,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Request:
        """The root's `obj`, which may be any picklable value."""
        return objects.broadcast(self._planner, obj, root)

    @_collective
    def all_gather_object(
        self, obj: Any, *, timeout: float | None = None, async_op: bool = False
    ) -> Request:
        """A list of all ranks' `obj`."""
        return objects.all_gather(self._planner, obj)

    @_collective
    def gather_object(
        self, obj: Any, *, root: int = 0, timeout: float | None = None, async_op: bool = False
    ) -> Request:
        """A list of all ranks' `obj` on `root`, and None elsewhere."""
        return objects.gather(self._planner, obj, root)

    @_collective
    def scatter_object(
        self,
        objs: Sequence[Any] | None = None,
        *,
        root: int = 0,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Request:
        """This rank's entry of the root's `objs`."""
        return objects.scatter(self._planner, objs, root)

    @_message
    def send(
        self,
        x: Any,
        dst: int,
        *,
        tag: int = 0,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Request | Start:
        """Send `x`, and return when it may be changed again.

        That is at once for up to 64 KiB while buffer credit lasts, and else when it is received.
        """
        if _sparse.is_sparse(x):
            return _sparse.carrying.send(self._planner, x, dst, tag)
        if _cuda.is_device(x):
            return _gpu.messages.send(self, x, dst, tag)
        return messages.send(self._planner, x, dst, tag)

    @_message
    def recv(
        self,
        src: int | None = None,
        *,
        tag: int = 0,
        out: Any = None,
        return_source: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Request | Start:
        """The next array from `src`, or from anyone, with this tag; or (array, its sender).

        A message that doesn't fit `out` raises ValueError and stays to be received.
        """
        if _cuda.is_device(out):
            return _gpu.messages.recv(self, src, tag, out, return_source)
        return messages.recv(self._planner, src, tag, out, return_source, _arrivals.take)

    @_message
    def probe(
        self,
        src: int | None = None,
        *,
        tag: int | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Request:
        """Wait for a message, and return its (src, tag) without receiving it."""
        return messages.probe(self._planner, src, tag)

    @_message
    def send_object(
        self,
        obj: Any,
        dst: int,
        *,
        tag: int = 0,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Request:
        """As send, for any picklable value."""
        return messages.send_object(self._planner, obj, dst, tag)

    @_message
    def recv_object(
        self,
        src: int | None = None,
        *,
        tag: int = 0,
        return_source: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Request:
        """As recv, for a value from send_object."""
        return messages.recv_object(self._planner, src, tag, return_source)

    @_collective
    def split(
        self,
        color: Hashable,
        key: int | None = None,
        *,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Request:
        """A group of the ranks that pass an equal `color`, ordered by `key` and then by rank.

        A rank whose color is None joins none, and gets None.
        """
        if not isinstance(color, Hashable) or color != color:
            raise TypeError(f"color must be a hashable value that equals itself, not {color!r}")
        order = self.rank if key is None else checks.integer(key, "key")
        parts, _ = objects.all_gather(self._planner, (color, order), "split")
        label = self._next_label("split")  # Last, so that no way of being refused uses one up.

        def finish(choices: list[tuple[Hashable, int]]) -> Group | None:
            if color is None:
                return None
            own = choices[self.rank][0]
            ranked = sorted((at, rank) for rank, (other, at) in enumerate(choices) if other == own)
            return self._child(tuple(rank for _, rank in ranked), label)

        return parts, finish

    def empty(self, shape: int | Sequence[int], dtype: Any = float) -> Any:
        """An array that ranks on this host reach without a copy; a tensor, for a torch dtype.

        This is a local call. The array works with any group, and outlives them all.
        """
        return shared.zeros(shape, dtype)

    def zeros(self, shape: int | Sequence[int], dtype: Any = float) -> Any:
        """As `empty`, filled with zeros."""
        return shared.zeros(shape, dtype)
