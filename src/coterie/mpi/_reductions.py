"""A communicator's reductions of buffers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from coterie._arrays.inputs import NDArray
from coterie._errors import CoterieError
from coterie.mpi._buffers import integers, is_in_place, items, located, readable, writable
from coterie.mpi._context import Context, shortcut
from coterie.mpi._moves import Moves
from coterie.mpi._ops import SUM, Op
from coterie.mpi._requests import Request, started


class Reductions(Moves):
    @shortcut
    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        _reduce(self._state, "all_reduce", sendbuf, recvbuf, op, False)

    def Reduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0) -> None:
        _reduce(self._state, "reduce", sendbuf, recvbuf, op, False, root=int(root))

    def Scan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        _reduce(self._state, "scan", sendbuf, recvbuf, op, False)

    def Exscan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        _reduce(self._state, "scan", sendbuf, recvbuf, op, False, exclusive=True)

    def Reduce_scatter_block(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        _reduce_equal_blocks(self._state, sendbuf, recvbuf, op, False)

    def Reduce_scatter(
        self, sendbuf: Any, recvbuf: Any, recvcounts: Sequence[int] | None = None, op: Op = SUM
    ) -> None:
        _reduce_varying_blocks(self._state, sendbuf, recvbuf, recvcounts, op, False)

    def Iallreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Any:
        return _reduce(self._state, "all_reduce", sendbuf, recvbuf, op, True)

    def Ireduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0) -> Any:
        return _reduce(self._state, "reduce", sendbuf, recvbuf, op, True, root=int(root))

    def Iscan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Any:
        return _reduce(self._state, "scan", sendbuf, recvbuf, op, True)

    def Iexscan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Any:
        return _reduce(self._state, "scan", sendbuf, recvbuf, op, True, exclusive=True)

    def Ireduce_scatter_block(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Any:
        return _reduce_equal_blocks(self._state, sendbuf, recvbuf, op, True)

    def Ireduce_scatter(
        self, sendbuf: Any, recvbuf: Any, recvcounts: Sequence[int] | None = None, op: Op = SUM
    ) -> Any:
        return _reduce_varying_blocks(self._state, sendbuf, recvbuf, recvcounts, op, True)


def _reduce(
    context: Context, call: str, sendbuf: Any, recvbuf: Any, op: Op, background: bool, **more: Any
) -> Request | None:
    out: NDArray | None = None
    if call != "reduce" or context.is_root(more["root"]):
        out = writable(recvbuf)
        if is_in_place(sendbuf):
            sendbuf = recvbuf
    x, operator = readable(sendbuf), op._state
    if out is not None and (out.dtype != x.dtype or out.shape != x.shape):
        raise ValueError(f"the buffers differ: {x.dtype}[{x.size}] and {out.dtype}[{out.size}]")
    how = operator.kernel if x.dtype in operator.dtypes else operator.combiner(sendbuf)
    try:
        result = getattr(context.group, call)(x, how, out=out, async_op=background, **more)
    except CoterieError as error:
        raise context.failure(error) from error
    return started(context, result) if background else None


def _reduce_equal_blocks(
    context: Context, sendbuf: Any, recvbuf: Any, op: Op, background: bool
) -> Request | None:
    in_place = is_in_place(sendbuf)
    memory, datatype, count, offset = located(recvbuf if in_place else sendbuf, False, context.size)
    whole = [memory, count * context.size, offset // (datatype.extent or 1), datatype]
    counts = [count] * context.size
    return _reduce_scatter(context, whole, None if in_place else recvbuf, counts, op, background)


def _reduce_varying_blocks(
    context: Context, sendbuf: Any, recvbuf: Any, counts: Any, op: Op, background: bool
) -> Request | None:
    if is_in_place(sendbuf):
        sendbuf, recvbuf = recvbuf, None
    elif counts is None:
        try:
            counts = context.group.all_gather(located(recvbuf, True)[2])
        except CoterieError as error:
            raise context.failure(error) from error
    counts = integers(counts, context.size)
    return _reduce_scatter(context, sendbuf, recvbuf, counts, op, background)


def _reduce_scatter(
    context: Context, sendbuf: Any, recvbuf: Any, counts: list[int], op: Op, background: bool
) -> Request | None:
    """Without `recvbuf`, the result goes to the start of `sendbuf`."""
    memory, datatype, count, offset = located(sendbuf, recvbuf is None)
    if count != sum(counts):
        raise ValueError(f"the buffer has {count} items, but the counts add up to {sum(counts)}")
    x = items(memory, datatype, count, offset, False)
    rows = [each * (len(x) // (count or 1)) for each in counts]
    start, length = sum(rows[: context.rank]), rows[context.rank]
    out = x[:length] if recvbuf is None else writable(recvbuf)
    if out.dtype != x.dtype or len(out) != length:
        raise ValueError(f"the result is {x.dtype}[{length}], not {out.dtype}[{len(out)}]")

    def keep_block(total: NDArray, _: object) -> None:
        out[...] = total[start : start + length]

    group, operator, finish = context.group, op._state, None
    try:
        if x.dtype in operator.dtypes:
            result = group.reduce_scatter(
                x, operator.kernel, counts=rows, out=out, async_op=background
            )
        else:
            result = group.all_reduce(x, operator.combiner(sendbuf), async_op=background)
            finish = keep_block
    except CoterieError as error:
        raise context.failure(error) from error
    if background:
        return started(context, result, finish)
    return None if finish is None else finish(result, None)
