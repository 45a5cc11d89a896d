"""A communicator's collectives that only move buffers.

Each has one function for its blocking and non-blocking forms, and its plain, v and w ones.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from coterie._arrays.inputs import NDArray
from coterie.mpi import _constants as c
from coterie.mpi._buffers import (
    Blocks,
    equal_blocks,
    is_in_place,
    pack,
    readable_bytes,
    typed_blocks,
    unpack,
    varying_blocks,
    views_of,
    writable_bytes,
)
from coterie.mpi._context import Context, shortcut
from coterie.mpi._errors import FAILURES
from coterie.mpi._messages import Messages
from coterie.mpi._requests import Request, started

Reader = Callable[[Any, int, bool], Blocks]


class Moves(Messages):
    @shortcut
    def Barrier(self) -> None:
        try:
            self._state.group.barrier()
        except FAILURES as error:
            raise self._state.failure(error) from error

    barrier = Barrier

    @shortcut
    def Bcast(self, buf: Any, root: int = 0) -> None:
        _broadcast(self._state, buf, root, False)

    def Gather(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        _gather(self._state, equal_blocks, sendbuf, recvbuf, root, False)

    def Gatherv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        _gather(self._state, varying_blocks, sendbuf, recvbuf, root, False)

    @shortcut
    def Allgather(self, sendbuf: Any, recvbuf: Any) -> None:
        _gather(self._state, equal_blocks, sendbuf, recvbuf, None, False)

    @shortcut
    def Allgatherv(self, sendbuf: Any, recvbuf: Any) -> None:
        _gather(self._state, varying_blocks, sendbuf, recvbuf, None, False)

    def Scatter(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        _scatter(self._state, equal_blocks, sendbuf, recvbuf, root, False)

    def Scatterv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        _scatter(self._state, varying_blocks, sendbuf, recvbuf, root, False)

    @shortcut
    def Alltoall(self, sendbuf: Any, recvbuf: Any) -> None:
        _all_to_all(self._state, equal_blocks, sendbuf, recvbuf, False)

    @shortcut
    def Alltoallv(self, sendbuf: Any, recvbuf: Any) -> None:
        _all_to_all(self._state, varying_blocks, sendbuf, recvbuf, False)

    def Alltoallw(self, sendbuf: Any, recvbuf: Any) -> None:
        _all_to_all(self._state, typed_blocks, sendbuf, recvbuf, False)

    def Ibarrier(self) -> Request:
        try:
            return started(self._state, self._state.group.barrier(async_op=True))
        except FAILURES as error:
            raise self._state.failure(error) from error

    def Ibcast(self, buf: Any, root: int = 0) -> Any:
        return _broadcast(self._state, buf, root, True)

    def Igather(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Any:
        return _gather(self._state, equal_blocks, sendbuf, recvbuf, root, True)

    def Igatherv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Any:
        return _gather(self._state, varying_blocks, sendbuf, recvbuf, root, True)

    def Iallgather(self, sendbuf: Any, recvbuf: Any) -> Any:
        return _gather(self._state, equal_blocks, sendbuf, recvbuf, None, True)

    def Iallgatherv(self, sendbuf: Any, recvbuf: Any) -> Any:
        return _gather(self._state, varying_blocks, sendbuf, recvbuf, None, True)

    def Iscatter(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Any:
        return _scatter(self._state, equal_blocks, sendbuf, recvbuf, root, True)

    def Iscatterv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Any:
        return _scatter(self._state, varying_blocks, sendbuf, recvbuf, root, True)

    def Ialltoall(self, sendbuf: Any, recvbuf: Any) -> Any:
        return _all_to_all(self._state, equal_blocks, sendbuf, recvbuf, True)

    def Ialltoallv(self, sendbuf: Any, recvbuf: Any) -> Any:
        return _all_to_all(self._state, varying_blocks, sendbuf, recvbuf, True)

    def Ialltoallw(self, sendbuf: Any, recvbuf: Any) -> Any:
        return _all_to_all(self._state, typed_blocks, sendbuf, recvbuf, True)


def _broadcast(context: Context, buf: Any, root: int, background: bool) -> Request | None:
    gives = context.is_root(root)
    view = readable_bytes(buf) if gives else writable_bytes(buf)
    data = view if view.ndim == 1 else pack([view])
    out = data if data.flags.writeable else None
    try:
        result = context.group.broadcast(data, root=int(root), out=out, async_op=background)
    except FAILURES as error:
        raise context.failure(error) from error
    return _unpacked(context, result, () if gives or data is view else [view], background)


def _scatter(
    context: Context, reader: Reader, sendbuf: Any, recvbuf: Any, root: int, background: bool
) -> Request | None:
    data = lengths = out = None
    gaps: Sequence[NDArray] = ()
    gives = context.is_root(root)
    if gives:
        data, lengths, views = reader(sendbuf, context.size, False)
        data = pack(views) if data is None else data
    if not gives or not is_in_place(recvbuf):
        out = writable_bytes(recvbuf)
        if out.ndim > 1:
            out, gaps = pack([out]), [out]
    # Only the root knows the counts, so programs give Scatterv room for the longest block.
    room = out if reader is varying_blocks and not gaps else None
    group, root = context.group, int(root)
    try:
        if reader is varying_blocks and not background:  # One small round more saves a copy.
            (length,) = group.scatter(lengths, root=root)
            if room is not None and length <= room.size:
                out, room = room[:length], None
        out = out if room is None else None
        result = group.scatter(data, root=root, counts=lengths, out=out, async_op=background)
    except FAILURES as error:
        raise context.failure(error) from error
    if room is not None:
        fill = functools.partial(_fill, context, root, room)
        return started(context, result, fill) if background else fill(result, None)
    return _unpacked(context, result, gaps, background)


def _fill(context: Context, root: int, room: NDArray, data: NDArray, status: object) -> None:
    if data.size > room.size:
        raise misfit(context, root, data.size, room.size)
    room[: data.size] = data


def _unpacked(
    context: Context, result: Any, views: Sequence[NDArray], background: bool
) -> Request | None:
    """Ends a call whose result is bytes, which go to `views` unless they are in their place."""
    if background:
        return started(context, result, lambda data, _: unpack(data, views))
    if views:
        unpack(result, views)
    return None


def _gather(
    context: Context, reader: Reader, sendbuf: Any, recvbuf: Any, root: int | None, background: bool
) -> Request | None:
    """Without a root, every rank gathers."""
    blocks = None
    if root is None or context.is_root(root):
        blocks = reader(recvbuf, context.size, True)
    if blocks is not None and is_in_place(sendbuf):
        data = views_of(blocks)[context.rank]
    else:
        data = readable_bytes(sendbuf)
    if data.ndim > 1:
        data = pack([data])
    group, out = context.group, blocks and blocks[0]
    try:
        if root is None:
            result = group.all_gather(data, out=out, return_counts=True, async_op=background)
        else:
            result = group.gather(
                data, root=int(root), out=out, return_counts=True, async_op=background
            )
    except FAILURES as error:
        raise context.failure(error) from error
    if background:
        return started(context, result, functools.partial(place, context, blocks))
    place(context, blocks, result, None)
    return None


def _all_to_all(
    context: Context, reader: Reader, sendbuf: Any, recvbuf: Any, background: bool
) -> Request | None:
    blocks = reader(recvbuf, context.size, True)
    in_place = is_in_place(sendbuf)
    data, lengths, views = blocks if in_place else reader(sendbuf, context.size, False)
    try:
        result = context.group.all_to_all(
            pack(views) if data is None else data,
            counts=lengths,
            out=blocks[0],
            return_counts=True,
            async_op=background,
        )
    except FAILURES as error:
        raise context.failure(error) from error
    if background:
        return started(context, result, functools.partial(place, context, blocks))
    place(context, blocks, result, None)
    return None


def place(context: Context, blocks: Blocks | None, result: Any, status: object) -> None:
    """Checks the blocks that have arrived, and gets them to their places if they are not there."""
    if blocks is None:
        return
    data, arrived = result
    if arrived != blocks[1]:
        rank = next(rank for rank, length in enumerate(arrived) if length != blocks[1][rank])
        raise misfit(context, rank, arrived[rank], blocks[1][rank])
    if blocks[2]:
        unpack(data, blocks[2])


def misfit(context: Context, rank: int, sent: int, expected: int) -> Exception:
    return context.error(
        c.ERR_TRUNCATE if sent > expected else c.ERR_NOT_SAME,
        f"rank {rank} sent {sent} bytes, but rank {context.rank} expected {expected}. In a "
        "collective, the counts at both ends must agree.",
    )
