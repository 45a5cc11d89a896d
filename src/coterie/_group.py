"""Group: the public calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, cast

from coterie import _cuda, _gpu, _native, _sparse
from coterie._arrays import checks, shared
from coterie._calls import moves, reductions
from coterie._calls.prepared import Prepared, prepare
from coterie._gpu.group import OnGpus

if TYPE_CHECKING:
    from coterie._rounds import Start

P = ParamSpec("P")


def _collective(function: Callable[P, Prepared | Start]) -> Callable[P, Any]:
    """The native method that makes the call of this name.

    It reads ordinary arguments itself, and `timeout` and `async_op` always. It calls `function`
    only to prepare a call whose other arguments need Python.
    """
    return _named_after(function, _native.method(function, function.__name__, True))


def _message(function: Callable[P, Prepared | Start]) -> Callable[P, Any]:
    """The same for a call that has no place in the order of the collectives."""
    return _named_after(function, _native.method(function, function.__name__, False))


def _python_collective(function: Callable[P, Prepared | Start]) -> Callable[P, Any]:
    """The same for a collective that `function` always prepares."""
    return _named_after(function, _native.method(function, None, True))


def _named_after(function: Callable[P, object], method: Any) -> Callable[P, Any]:
    return cast(Callable[P, Any], functools.update_wrapper(method, function))


class Group(OnGpus):
    """Processes that make calls together. It comes from `coterie.init` or from another group.

    A call returns its result, of the same kind as its input, and leaves the input alone unless
    `out=` says where to write. `timeout=` is in seconds, and None is the group's. With
    `async_op=True` a call returns a `Work` at once. All ranks must make the same collective calls
    in the same order.
    """

    __module__ = "coterie"

    @_collective
    def all_reduce(
        self,
        x: Any,
        op: str = "sum",
        *,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Prepared | Start:
        """The reduction of all ranks' `x`, on every rank."""
        if _sparse.is_sparse(x):
            return _sparse.reducing.all_reduce(self._planner, x, op, out)
        if _cuda.involves(x, out):
            return _gpu.reductions.all_reduce(self, x, op, out)
        return reductions.reduction(self._planner, "all_reduce", x, op, out)

    @_collective
    def all_reduce_many(
        self,
        xs: Sequence[Any],
        op: str = "sum",
        *,
        out: Sequence[Any] | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Prepared | Start:
        """A list with the all_reduce of each array. Dtypes and shapes may be mixed."""
        if _cuda.among(xs, out):
            return _gpu.reductions.all_reduce_many(self, xs, op, out)
        return reductions.all_reduce_many(self._planner, xs, op, out)

    @_collective
    def reduce(
        self,
        x: Any,
        op: str = "sum",
        *,
        root: int = 0,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Prepared | Start:
        """The reduction on `root`, and None elsewhere."""
        if _sparse.is_sparse(x):
            return _sparse.reducing.reduce(self._planner, x, op, root, out)
        if _cuda.involves(x, out):
            return _gpu.reductions.reduce(self, x, op, root, out)
        return reductions.reduction(self._planner, "reduce", x, op, out, root=root)

    @_collective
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
    ) -> Prepared | Start:
        """This rank's block of the reduction, cut along axis 0 by `counts` or as np.array_split.

        SparseRows keep their numbers, and with `layout="cyclic"` rank r gets rows r, r + size, ...
        """
        if _sparse.is_sparse(x):
            return _sparse.reducing.reduce_scatter(self._planner, x, op, counts, layout, out)
        if layout != "block":
            raise ValueError(f"an array is cut into blocks, and layout={layout!r} is not that")
        if _cuda.involves(x, out):
            return _gpu.reductions.reduce_scatter(self, x, op, counts, out)
        return reductions.reduction(self._planner, "reduce_scatter", x, op, out, counts=counts)

    @_collective
    def scan(
        self,
        x: Any,
        op: str = "sum",
        *,
        exclusive: bool = False,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Prepared | Start:
        """The reduction over ranks up to this one, folded from the left.

        If `exclusive`, this rank's `x` is left out, and rank 0 gets None.
        """
        if _cuda.involves(x, out):
            return _gpu.reductions.scan(self, x, op, exclusive, out)
        return reductions.reduction(self._planner, "scan", x, op, out, exclusive=exclusive)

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
    ) -> Prepared | Start:
        """All ranks' `x` joined along `axis`, where lengths may differ. Scalars give a vector.

        With `return_counts` it is (result, each rank's length), and `out` may be too long.
        SparseRows give a list.
        """
        if _sparse.is_sparse(x):
            return _sparse.carrying.all_gather(self._planner, x, axis, out, return_counts)
        if _cuda.involves(x, out):
            return _gpu.moves.all_gather(self, x, axis, out, return_counts)
        return moves.gather(self._planner, x, axis, out, return_counts)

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
    ) -> Prepared | Start:
        """As all_gather on `root`. Elsewhere None, or (None, None) with `return_counts`."""
        if _sparse.is_sparse(x):
            return _sparse.carrying.gather(self._planner, x, root, axis, out, return_counts)
        if _cuda.involves(x, out):
            return _gpu.moves.gather(self, x, root, axis, out, return_counts)
        return moves.gather(self._planner, x, axis, out, return_counts, root=root)

    @_python_collective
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
    ) -> Prepared | Start:
        """This rank's block of the root's `x`, cut as in reduce_scatter. Others may pass None."""
        if _cuda.involves(x, out):
            return _gpu.moves.scatter(self, x, root, counts, out)
        return moves.spread(self._planner, "scatter", x, root=root, counts=counts, out=out)

    @_collective
    def broadcast(
        self,
        x: Any,
        *,
        root: int = 0,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Prepared | Start:
        """The root's `x`. Other ranks pass None, or an array of the same dtype and shape."""
        if _sparse.is_sparse(x):
            return _sparse.carrying.broadcast(self._planner, x, root, out)
        if _cuda.involves(x, out):
            return _gpu.moves.broadcast(self, x, root, out)
        return moves.spread(self._planner, "broadcast", x, root=root, out=out)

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
    ) -> Prepared | Start:
        """Send block i of `x` to rank i, and join the blocks that arrive, whatever their lengths.

        A list with an array for each rank gives a list. `return_counts` is as in all_gather.
        """
        if _cuda.among(x, out):
            return _gpu.moves.all_to_all(
                self, x, counts, split_axis, concat_axis, out, return_counts
            )
        return moves.all_to_all(
            self._planner,
            x,
            out,
            return_counts,
            counts=counts,
            split_axis=split_axis,
            concat_axis=concat_axis,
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
    ) -> Prepared | Start:
        """The `x` of rank `rank - by`, whatever its shape, or None if there is no such rank."""
        if _cuda.involves(x, out):
            return _gpu.moves.shift(self, x, by, periodic, out)
        return moves.shift(self._planner, x, by, periodic, out)

    @_collective
    def exchange(
        self,
        xs: Mapping[int, Any],
        sources: Iterable[int],
        *,
        out: Mapping[int, Any] | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Prepared | Start:
        """Send `xs[dst]` to each `dst`, and return {src: array} for each of `sources`.

        Every rank calls it, and `sources` must be exactly the ranks that send to this one.
        """
        if _cuda.among(xs, out):
            return _gpu.moves.exchange(self, xs, sources, out)
        return prepare(self._planner, "exchange", xs=xs, sources=sources, out=out)

    @_collective
    def barrier(self, *, timeout: float | None = None, async_op: bool = False) -> Prepared:
        """Return once every rank has called it."""
        return prepare(self._planner, "barrier")

    @_collective
    def broadcast_object(
        self,
        obj: Any = None,
        *,
        root: int = 0,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Prepared:
        """The root's `obj`, which may be any picklable value."""
        return prepare(self._planner, "broadcast_object", obj=obj, root=root)

    @_collective
    def all_gather_object(
        self, obj: Any, *, timeout: float | None = None, async_op: bool = False
    ) -> Prepared:
        """A list of all ranks' `obj`."""
        return prepare(self._planner, "all_gather_object", obj=obj)

    @_collective
    def gather_object(
        self, obj: Any, *, root: int = 0, timeout: float | None = None, async_op: bool = False
    ) -> Prepared:
        """A list of all ranks' `obj` on `root`, and None elsewhere."""
        return prepare(self._planner, "gather_object", obj=obj, root=root)

    @_collective
    def scatter_object(
        self,
        objs: Sequence[Any] | None = None,
        *,
        root: int = 0,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Prepared:
        """This rank's entry of the root's `objs`."""
        return prepare(self._planner, "scatter_object", objs=objs, root=root)

    @_collective
    def all_to_all_object(
        self, objs: Sequence[Any], *, timeout: float | None = None, async_op: bool = False
    ) -> Prepared:
        """Send `objs[i]` to rank i, and return a list of what each rank had for this one."""
        return prepare(self._planner, "all_to_all_object", objs=objs)

    @_message
    def send(
        self,
        x: Any,
        dst: int,
        *,
        tag: int = 0,
        synchronous: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Prepared | Start:
        """Send `x`, and return when it may be changed again.

        That is at once for up to 64 KiB while buffer credit lasts. A larger send, or one that is
        `synchronous`, ends only once a receive has matched it.
        """
        if _sparse.is_sparse(x):
            return _sparse.carrying.send(
                self._planner, x, dst=dst, tag=tag, synchronous=synchronous
            )
        if _cuda.is_device(x):
            return _gpu.messages.send(self, x, dst, tag, synchronous)
        return prepare(self._planner, "send", x=x, dst=dst, tag=tag, synchronous=synchronous)

    @_message
    def recv(
        self,
        src: int | None = None,
        *,
        tag: int | None = 0,
        out: Any = None,
        return_source: bool = False,
        return_tag: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Prepared | Start:
        """The next array from `src` with this tag, where None means any.

        With `return_source` or `return_tag` it is a tuple of the array and those, in that order.
        A message that doesn't fit `out` raises ValueError and stays to be received.
        """
        if _cuda.is_device(out):
            return _gpu.messages.recv(self, src, tag, out, return_source, return_tag)
        extras: dict[str, Any] = {"return_source": return_source, "return_tag": return_tag}
        return prepare(self._planner, "recv", src=src, tag=tag, out=out, **extras)

    @_message
    def probe(
        self,
        src: int | None = None,
        *,
        tag: int | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Prepared:
        """Wait for a message, and return its Envelope without receiving it."""
        return prepare(self._planner, "probe", src=src, tag=tag)

    @_message
    def send_object(
        self,
        obj: Any,
        dst: int,
        *,
        tag: int = 0,
        synchronous: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Prepared:
        """As send, for any picklable value."""
        return prepare(
            self._planner, "send_object", obj=obj, dst=dst, tag=tag, synchronous=synchronous
        )

    @_message
    def recv_object(
        self,
        src: int | None = None,
        *,
        tag: int | None = 0,
        return_source: bool = False,
        return_tag: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Prepared:
        """As recv, for a value from send_object."""
        extras: dict[str, Any] = {"return_source": return_source, "return_tag": return_tag}
        return prepare(self._planner, "recv_object", src=src, tag=tag, **extras)

    @_python_collective
    def split(
        self,
        color: Hashable,
        key: int | None = None,
        *,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Prepared:
        """A group of the ranks that pass an equal `color`, ordered by `key` and then by rank.

        A rank whose color is None joins none, and gets None.
        """
        if not isinstance(color, Hashable) or color != color:
            raise TypeError(f"color must be a hashable value that equals itself, not {color!r}")
        order = self.rank if key is None else checks.integer(key, "key")

        def finish(choices: list[tuple[Hashable, int]]) -> Group | None:
            if color is None:
                return None
            own = choices[self.rank][0]
            ranked = sorted((at, rank) for rank, (other, at) in enumerate(choices) if other == own)
            return self._child(tuple(rank for _, rank in ranked), label)

        prepared = prepare(self._planner, "split", obj=(color, order), finish=finish)
        label = self._next_label("split")  # Last, so that no way of being refused uses one up.
        return prepared

    def empty(self, shape: int | Sequence[int], dtype: Any = float) -> Any:
        """An array that ranks on this host reach without a copy; a tensor, for a torch dtype.

        This is a local call. The array works with any group, and outlives them all.
        """
        return shared.zeros(shape, dtype)

    def zeros(self, shape: int | Sequence[int], dtype: Any = float) -> Any:
        """As `empty`, filled with zeros."""
        return shared.zeros(shape, dtype)
