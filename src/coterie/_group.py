"""Group: the public calls. It holds a group's parts, and hands each call to one of them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Self

from coterie import _cuda, _gpu, _native, _sparse
from coterie import _rma as one_sided
from coterie._arrays import checks, shared
from coterie._calls import functions, moves, reductions
from coterie._calls.prepared import Prepared, prepare
from coterie._errors import ClosedError, CoterieError, DeadlineError
from coterie._recovery import group as recovery
from coterie._runtime import delivery, ending, failures, reports, statistics
from coterie._runtime.failures import Cause, Finding, Found
from coterie._runtime.layout import Layout, child_name, mesh_lines
from coterie._system.signals import is_interruption
from coterie._system.wire import digest, valid_text

if TYPE_CHECKING:
    from coterie._calls.rounds import Start
    from coterie._gpu.state import GpuState
    from coterie._recovery.runner import Agreements
    from coterie._rma.group import RmaState
    from coterie._rma.values import Publication
    from coterie._rma.window import Window

P = ParamSpec("P")

_LONGEST_REFUSAL = 300
_MOST_LAYOUTS_KEPT = 32

_numbers = itertools.count()


def _collective(function: Callable[P, Prepared | Start]) -> Callable[P, Any]:
    """The native method that makes the call of this name.

    It reads ordinary arguments itself, and `timeout` and `async_op` always. It calls `function`
    only to prepare a call whose other arguments need Python.
    """
    return _named_after(function, _native.method(function, function.__name__, True))


def _message(function: Callable[P, Prepared | Start]) -> Callable[P, Any]:
    """The same for a call that has no place in the order of the collectives."""
    return _named_after(function, _native.method(function, function.__name__, False))


def _receive(function: Callable[P, Prepared]) -> Callable[P, Any]:
    """The same for another form of `recv`."""
    return _named_after(function, _native.method(function, "recv", False))


def _python_collective(function: Callable[P, Prepared | Start]) -> Callable[P, Any]:
    """The same for a collective that `function` always prepares."""
    return _named_after(function, _native.method(function, None, True))


def _named_after(function: Callable[P, object], method: Any) -> Callable[P, Any]:
    return functools.update_wrapper(method, function)


class Group(_native.Group):
    """Processes that make calls together. It comes from `coterie.init` or from another group.

    A call returns its result, of the same kind as its input, and leaves the input alone unless
    `out=` says where to write. `timeout=` is in seconds, and None is the group's. With
    `async_op=True` a call returns a `Work` at once. All ranks must make the same collective calls
    in the same order.
    """

    __module__ = "coterie"

    # Parts that few groups need are made on first use. None of them holds the group, so dropping
    # the last reference closes it.
    _rma_if_any: RmaState | None = None
    _gpu_state_if_any: GpuState | None = None
    _reporter: reports.Reporter | None = None

    def __init__(self, source: _native.Origin | Group, layout: Layout, serial: int = 0) -> None:
        self._directory = layout.directory
        self._ranks = layout.ranks  # The members' numbers in the world.
        self._planner = layout.planner
        # By which an operator in a graph finds this group, and knows its shapes beforehand.
        self._key = f"{next(_numbers)}:{layout.place}"
        self._identity = identity = layout.seed ^ serial
        self._name = layout.name
        self._timeout = layout.timeout
        self._history = layout.history
        self._serials: dict[str, itertools.count[int]] = {}
        self._layouts: dict[object, Layout] = {}  # Of recent children.
        _native.Group.__init__(self, source, layout, identity)
        ending.enrol(self)

    @property
    def rank(self) -> int:
        """This process's number in the group."""
        return self._planner.rank

    @property
    def size(self) -> int:
        return self._planner.size

    @property
    def local_rank(self) -> int:
        """This process's number among the group's ranks on its host."""
        return self._planner.topology.host_of(self.rank).index(self.rank)

    @property
    def local_size(self) -> int:
        return len(self._planner.topology.host_of(self.rank))

    @property
    def lost(self) -> list[int]:
        """The ranks known to have died or failed, or to have left while a call needed them."""
        return self._lost()

    @property
    def generation(self) -> int:
        """How often `shrink` and `grow` have made a new group on the way to this one."""
        return self._history.generation

    @property
    def joined(self) -> bool:
        """Whether this rank is a newcomer of this generation, with none of the job's state."""
        return self._history.joined

    @property
    def ranks(self) -> list[int]:
        """Each member's number in the first world. A newcomer has one that was free."""
        numbers = self._history.numbers
        return [rank if numbers is None else numbers[rank] for rank in self._ranks]

    # Collectives and messages.

    @_collective
    def all_reduce(
        self,
        x: Any,
        op: str | functions.Function = "sum",
        *,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Prepared | Start:
        """The reduction of all ranks' `x`, on every rank.

        Here and in `reduce` and `scan`, `op` may be a function of two values. It is applied from
        the left in rank order, and `x` is then any picklable value.
        """
        if callable(op):
            return functions.reduction(self._planner, "all_reduce", x, op, out)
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
        op: str | functions.Function = "sum",
        *,
        root: int = 0,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Prepared | Start:
        """The reduction on `root`, and None elsewhere."""
        if callable(op):
            return functions.reduction(self._planner, "reduce", x, op, out, root=root)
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
        op: str | functions.Function = "sum",
        *,
        exclusive: bool = False,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Prepared | Start:
        """The reduction over ranks up to this one, folded from the left.

        If `exclusive`, this rank's `x` is left out, and rank 0 gets None.
        """
        if callable(op):
            return functions.reduction(self._planner, "scan", x, op, out, exclusive=exclusive)
        if _cuda.involves(x, out):
            return _gpu.reductions.scan(self, x, op, exclusive, out)
        return reductions.reduction(self._planner, "scan", x, op, out, exclusive=exclusive)

    @_collective
    def all_gather(
        self,
        x: Any,
        *,
        axis: int = 0,
        counts: Sequence[int] | None = None,
        out: Any = None,
        return_counts: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Prepared | Start:
        """All ranks' `x` joined along `axis`, where lengths may differ. Scalars give a vector.

        With `return_counts` it is (result, each rank's length), and `out` may be too long.
        `counts` says what the lengths must be, for a graph. SparseRows give a list.
        """
        if counts is not None:
            return moves.all_gather_of_lengths(self._planner, x, counts, axis, out, return_counts)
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

    @_receive
    def recv_into(
        self,
        buffer: Any,
        src: int | None = None,
        *,
        tag: int | None = 0,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Prepared:
        """Write the bytes of the next array to the start of `buffer`, whatever their dtypes.

        Returns (source, tag, nbytes). A message that is too long is dropped, and raises ValueError.
        """
        return prepare(self._planner, "recv", buffer=moves.as_room(buffer), src=src, tag=tag)

    @_message
    def probe(
        self,
        src: int | None = None,
        *,
        tag: int | None = None,
        poll: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Prepared:
        """Wait for a message, and return its Envelope without receiving it.

        With `poll` it doesn't wait, and returns None if there is no such message yet.
        """
        return prepare(self._planner, "probe", src=src, tag=tag, poll=poll)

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

    # One-sided calls.

    def publish(
        self,
        name: str,
        value: Any,
        *,
        readers: Sequence[int] | Literal["any"] | None = None,
        copy: bool = True,
    ) -> Publication:
        """Offer an array or a SparseRows under `name`, and serve it in the background.

        The name is free again once each of `readers`, by default all other ranks, has fetched it.
        With "any" it is served until withdrawn. With `copy=False`, leave it unchanged meanwhile.
        """
        _native.refuse_if_traced("Group.publish")
        return one_sided.values.publish(self, name, value, readers, copy)

    def fetch(
        self,
        requests: Iterable[tuple[int, str]],
        *,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """The value for each `(owner, name)`, in a list. It waits for those not yet published."""
        _native.refuse_if_traced("Group.fetch")
        return one_sided.fetching.fetch(self, requests, timeout, async_op)

    def window(self, array: Any, *, queue_depth: int = 512, timeout: float | None = None) -> Window:
        """Open each rank's `array` to the others' reads and writes. Every rank calls this.

        The arrays have one dtype, and any lengths. At most `queue_depth` requests are under way
        from one rank to another.
        """
        _native.refuse_if_traced("Group.window")
        return one_sided.window.Window(self, array, queue_depth, timeout)

    def empty(self, shape: int | Sequence[int], dtype: Any = float) -> Any:
        """An array that ranks on this host reach without a copy; a tensor, for a torch dtype.

        This is a local call. The array works with any group, and outlives them all.
        """
        return shared.zeros(shape, dtype)

    def zeros(self, shape: int | Sequence[int], dtype: Any = float) -> Any:
        """As `empty`, filled with zeros."""
        return shared.zeros(shape, dtype)

    # New groups.

    def subgroup(
        self, ranks: Sequence[int], *, name: str | None = None, timeout: float | None = None
    ) -> Self:
        """A group of `ranks`, numbered in that order. Only they call this, and it doesn't wait.

        All of them pass the same `name`, which errors show. `timeout` is for the new group's calls.
        """
        members = checks.ranks(ranks, "ranks", self.size)
        if self.rank not in members:
            raise ValueError(f"only members call subgroup, and rank {self.rank} is not in {ranks}")
        if timeout is not None:
            _native.check_timeout(timeout)
        label = f"subgroup{members}{name or ''}"
        return self._child(tuple(members), label, name, self._next_serial(label), timeout)

    def local_group(self) -> Self:
        """The subgroup of the ranks on this host, numbered by `local_rank`."""
        return self.subgroup(self._planner.topology.host_of(self.rank))

    def mesh(self, **axes: int) -> dict[str, Self]:
        """This rank's group along each axis of a grid, in which the last axis varies fastest.

        One axis may be -1, and takes what is left. Every rank calls this, and it doesn't wait.
        """
        lines = mesh_lines(axes, self.rank, self.size)
        label = f"mesh{[(axis, len(line)) for axis, line in lines.items()]}"
        serial = self._next_serial(label)
        return {
            axis: self._child(line, label + axis, f"{self._name}.{axis}", serial)
            for axis, line in lines.items()
        }

    @_collective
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
        if type(color).__hash__ is None or color != color:
            raise TypeError(f"color must be a hashable value that equals itself, not {color!r}")
        order = None if key is None else checks.integer(key, "key")
        return prepare(self._planner, "split", color=color, key=order)

    # Recovery.

    def agree(self, flag: bool, *, timeout: float | None = None) -> bool:
        """Whether every survivor passed True. All get the same verdict, whoever dies meanwhile.

        It works in a group whose collectives have failed. It needs a quorum, and leaves out ranks,
        as `shrink` does.
        """
        _native.refuse_if_traced("Group.agree")
        return recovery.agree(self, flag, timeout)

    def shrink(self, *, min_size: int | None = None, timeout: float | None = None) -> Self:
        """A new group of the survivors, in their old order. All of them call this.

        It needs more than half of the ranks that are not known to have exited, or else `min_size`.
        A rank that is frozen, or has not come within `timeout`, is left out and gets ClosedError.
        Survivors that wait in other calls, in subgroups too, get PeerLostError and can come.
        """
        _native.refuse_if_traced("Group.shrink")
        return recovery.shrink(self, min_size, timeout)

    def grow(
        self,
        *,
        min_size: int | None = None,
        address: str | None = None,
        timeout: float | None = None,
    ) -> Self:
        """A new group of these ranks and then the newcomers that wait; this one, if none do.

        It waits until there would be `min_size` ranks: by default the launcher's minimum, or else
        not at all. Rank 0 listens for newcomers where the job first met, or at `address`, a
        "host:port". They have `joined` set, and need the job's state from the others.
        """
        from coterie._recovery import growth

        _native.refuse_if_traced("Group.grow")
        terms = recovery.growth_terms(self, min_size, address, timeout)
        return self if terms is None else growth.grow(self, *terms)

    # Statistics and closing.

    def stats(self) -> dict[str, Any]:
        """What this rank has done in the group so far.

        `["calls"][name]` has `calls`, `bytes` given as input, and `wait_time` in seconds.
        `["peers"][rank]` has `transport`, `bytes_sent`, `bytes_received` and `wait_time`.
        After a call on a GPU, `["gpu"]` has the `route`, its `reason`, and `calls` by route.
        The transfers of `fetch` and of windows are not counted.
        """
        state = self._gpu_state_if_any
        return statistics.read(self) | ({} if state is None else {"gpu": state.statistics()})

    def abort(self, reason: object = "no reason was given") -> None:
        """Make every pending and later call of the group raise ClosedError, on all ranks."""
        self._abort(ending.printable(str(reason)))

    def close(self) -> None:
        """Leave the group, without waiting for the others. What was sent is still delivered.

        Calls that are under way get a moment to finish, and then raise ClosedError.
        """
        self._close("")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            self._close(ending.last_words(error))

    def __repr__(self) -> str:
        state = ", closed" if self._is_closed() else ""
        return f"<coterie.Group {self._name!r}: rank {self.rank} of {self.size}{state}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Group belongs to one process and can't be pickled or copied")

    # For the other layers.

    @property
    def _rma(self) -> RmaState:
        if self._rma_if_any is None:
            from coterie._rma.group import RmaState

            vars(self).setdefault("_rma_if_any", RmaState())  # Another thread may be first.
        assert self._rma_if_any is not None
        return self._rma_if_any

    @property
    def _gpu_state(self) -> GpuState:
        if self._gpu_state_if_any is None:
            from coterie._gpu.group import state_for

            vars(self).setdefault("_gpu_state_if_any", state_for(self))
        assert self._gpu_state_if_any is not None
        return self._gpu_state_if_any

    @functools.cached_property
    def _agreements(self) -> Agreements:
        from coterie._recovery.runner import Agreements

        return Agreements()

    def _next_serial(self, label: str) -> int:
        """Numbers the things that are made in one way, alike on all ranks that make them."""
        return next(self._serials.get(label) or self._serials.setdefault(label, itertools.count()))

    def _child(
        self,
        members: tuple[int, ...],
        label: str,
        name: str | None = None,
        serial: int = 0,
        timeout: float | None = None,
    ) -> Self:
        """A new group. `label` and `serial` tell it from this one's others of the same members."""
        layout = self._layouts.get((members, label, timeout))
        if layout is None:
            if len(self._layouts) >= _MOST_LAYOUTS_KEPT:
                self._layouts.clear()
            layout = self._layouts[members, label, timeout] = Layout(
                self._directory,
                [self._ranks[member] for member in members],
                digest(f"{self._identity}/{label}/{members}"),
                name or child_name(self._name, members),
                self._timeout if timeout is None else float(timeout),
                dataclasses.replace(self._history, rank_info=None),
            )
        return type(self)(self, layout, serial)

    def _close(self, error: str, /) -> None:
        """`error` is what the other ranks are told, if this one leaves because of one."""
        if not error:
            _native.refuse_if_traced(None)  # It only waits for the calls that JAX has queued.
        if self._gpu_state_if_any is None:
            return self._close_on_host(error)
        from coterie._gpu.group import close

        close(self, error, self._close_on_host)

    def _close_on_host(self, error: str) -> None:
        try:
            left = self._leave(error)
        finally:
            if (rma := self._rma_if_any) is not None and self._is_closed():
                vars(self).pop("_rma_if_any", None)
                rma.windows.close_all()
        if left[0]:
            delivery.raise_or_report(left, self._ranks)

    def _break_if_interrupted(self, call: str, error: BaseException) -> bool:
        """For a collective that is partly Python code. Making it again would be out of step."""
        if interrupted := is_interruption(error):
            self._break_off(f"{call}(...)")
        return interrupted

    def _refuse_for(self, call: str, error: BaseException) -> None:
        """Use up a refused call's place in the order, or this rank's next would be taken for it."""
        if not self._break_if_interrupted(call, error) and not self._is_closed():
            reason = valid_text(str(error)[:_LONGEST_REFUSAL])
            self._refuse(f"{call}(...), refused with {type(error).__name__}: {reason}")

    def _explain(self, finding: Finding) -> CoterieError:
        """The error for a failed call. The parts learn of the failure here."""
        if self._reporter is not None:
            return self._reporter.explain(finding)
        # Whoever learns of an abort may reuse the arrays, and a frozen rank hasn't heard of it.
        is_aborted = any(cause == Cause.ABORTED for _, cause, _ in finding.found)
        if (rma := self._rma_if_any) is not None and is_aborted:
            rma.windows.close_all()
        return recovery.explain(self, finding)

    # The core calls the rest.

    def _error(self, *fields: Any) -> CoterieError:
        finding = Finding(*fields)
        error = self._explain(finding)
        if isinstance(error, DeadlineError) and finding.during.startswith(("recv", "probe")):
            error.args = (f"{error}{reports.list_waiting(self)}",)
        return error

    def _closed_error(self, forked: bool) -> ClosedError:
        return failures.closed(self._name, forked)

    def _busy_error(self) -> CoterieError:
        return reports.busy(self)

    def _warn(self, during: str, waited: float, found: Found) -> None:
        if self._reporter is not None:
            return self._reporter.warn(during, waited, found)
        reports.warn(self, during, waited, found)
