"""Win. A transfer is complete when its call returns, so a flush has nothing to do."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from coterie._arrays.inputs import NDArray
from coterie._errors import CoterieError
from coterie._native.buffers import Exporter
from coterie.mpi import _constants as c
from coterie.mpi._buffers import located, readable, readable_bytes, writable, writable_bytes
from coterie.mpi._comm import Comm
from coterie.mpi._constants import PROC_NULL
from coterie.mpi._datatypes import Datatype, as_datatype
from coterie.mpi._errhandlers import Communicating
from coterie.mpi._errors import FAILURES, FOR_DATATYPES, refuse_methods, unsupported
from coterie.mpi._exposure import Exposure, shared_parts
from coterie.mpi._groups import Group
from coterie.mpi._handles import Null, predefine
from coterie.mpi._info import INFO_NULL, Info
from coterie.mpi._job import COMM_SELF
from coterie.mpi._memory import buffer, bytes_of
from coterie.mpi._ops import NO_OP, SUM, Op
from coterie.mpi._requests import Request, started

_POSTED, _COMPLETED = range(2)  # Tags.


@contextlib.contextmanager
def _translating(state: Any) -> Iterator[None]:
    try:
        yield
    except CoterieError as error:
        raise state.failure(error) from error


class Win(Communicating, Exporter):
    _null = Null("MPI_WIN_NULL", c.ERR_WIN)
    _state: Exposure

    @classmethod
    def _open(cls, comm: Comm, memory: NDArray, unit: int, flavor: int) -> Self:
        if operator.index(unit) < 1:
            raise comm._state.error(c.ERR_DISP, f"disp_unit is {unit}, and must be positive")
        with _translating(comm._state):
            return cls._of(Exposure(comm._state, memory, int(unit), flavor))

    @classmethod
    def Create(
        cls, memory: Any, disp_unit: int = 1, info: Info = INFO_NULL, comm: Comm = COMM_SELF
    ) -> Self:
        return cls._open(comm, bytes_of(memory, True), disp_unit, c.WIN_FLAVOR_CREATE)

    @classmethod
    def Allocate(
        cls, size: int, disp_unit: int = 1, info: Info = INFO_NULL, comm: Comm = COMM_SELF
    ) -> Self:
        memory = comm._state.group.zeros(size, np.uint8)
        return cls._open(comm, memory, disp_unit, c.WIN_FLAVOR_ALLOCATE)

    @classmethod
    def Allocate_shared(
        cls, size: int, disp_unit: int = 1, info: Info = INFO_NULL, comm: Comm = COMM_SELF
    ) -> Self:
        if operator.index(size) < 0:
            raise comm._state.error(c.ERR_SIZE, f"the size is {size}")
        with _translating(comm._state):
            parts = shared_parts(comm._state, int(size))
        win = cls._open(comm, parts[comm._state.rank], disp_unit, c.WIN_FLAVOR_SHARED)
        win._state.parts = parts
        return win

    def Shared_query(self, rank: int) -> tuple[buffer, int]:
        """For PROC_NULL, it is the first part that is not empty."""
        state = self._state
        if not state.parts:
            raise state.error(c.ERR_RMA_FLAVOR, "this window is not from Allocate_shared")
        if rank == PROC_NULL:
            rank = next((rank for rank, part in enumerate(state.parts) if part.size), 0)
        state.offset(rank, 0)
        return buffer(state.parts[rank]), state.units[rank]

    def Free(self) -> None:
        self._delete_attributes()
        with _translating(self._state):
            self._state.close()
        super().Free()

    def tomemory(self) -> buffer:
        return buffer(self._state.memory)

    def __buffer__(self, flags: int) -> memoryview:
        return self._state.memory.data

    def Get_group(self) -> Group:
        return Group._with(self._state.context.ranks)

    def _predefined_attributes(self) -> dict[int, Any]:
        state = self._state
        return {
            c.WIN_BASE: self.tomemory().address if state.memory.size else 0,
            c.WIN_SIZE: state.memory.size,
            c.WIN_DISP_UNIT: state.units[state.context.rank],
            c.WIN_CREATE_FLAVOR: state.flavor,
            c.WIN_MODEL: c.WIN_UNIFIED,
        }

    group = property(Get_group)
    group_size = property(lambda self: self._state.context.size)
    group_rank = property(lambda self: self._state.context.rank)
    attrs = property(lambda self: tuple(self._predefined_attributes().values())[:3])
    flavor = property(lambda self: self._state.flavor)
    model = property(lambda self: self.Get_attr(c.WIN_MODEL))

    # Transfers.

    def _locate(self, origin: Any, rank: int, target: Any) -> tuple[int, int, Datatype]:
        """The target's offset in bytes, count and datatype. The origin's stand in for those two."""
        given = target if isinstance(target, list | tuple) else [target or 0]
        if len(given) > 3:
            raise ValueError("a target is written with 3 items at most")
        _, datatype, count, _ = located(origin, False)
        whole: list[Any] = [0, count, datatype]
        whole[: len(given)] = given
        displacement, count, datatype = whole
        return self._state.offset(rank, displacement), operator.index(count), as_datatype(datatype)

    def _transfer(self, writes: bool, origin: Any, rank: int, target: Any) -> None:
        state = self._state
        view = readable_bytes(origin) if writes else writable_bytes(origin)
        is_plain = view.ndim == 1 and (target is None or type(target) is int)
        place = None if is_plain else self._locate(origin, rank, target)
        try:
            if place is not None:
                self._transfer_items(writes, view, int(rank), *place)
            elif writes:
                state.bytes.put(view, int(rank), state.offset(rank, target or 0))
            else:
                state.bytes.get(view, int(rank), state.offset(rank, target or 0))
        except FAILURES as error:
            raise state.failure(error) from error

    def _transfer_items(
        self, writes: bool, view: NDArray, rank: int, offset: int, count: int, datatype: Datatype
    ) -> None:
        """For a target that is more than a displacement, or an origin with gaps."""
        item, window = datatype._state, self._state.bytes
        length = min(view.size, count * item.nbytes)
        if length < (view.size if writes else count * item.nbytes):
            raise self._state.error(c.ERR_TRUNCATE, "the data is longer than the room for it")
        data = view.ravel()
        if item.is_dense:
            (window.put if writes else window.get)(data[:length], rank, offset)
        elif length:
            steps = map(np.multiply, map(np.arange, item.shape), item.strides)
            far = functools.reduce(np.add.outer, steps, offset + item.extent * np.arange(count))
            near = np.arange(0, length, item.base.itemsize)
            far = far.ravel()[: len(near)]
            if writes:
                window.put_blocks(data, rank, near, far, item.base.itemsize)
            else:
                window.get_blocks(data, rank, far, near, item.base.itemsize)
        if not writes and view.ndim > 1:
            view[...] = data.reshape(view.shape)

    def Put(self, origin: Any, target_rank: int, target: Any = None) -> None:
        if target_rank != PROC_NULL:
            self._transfer(True, origin, target_rank, target)

    def Get(self, origin: Any, target_rank: int, target: Any = None) -> None:
        if target_rank != PROC_NULL:
            self._transfer(False, origin, target_rank, target)

    def _update(self, origin: Any, result: Any, rank: int, target: Any, op: Op) -> None:
        if rank == PROC_NULL:
            return
        state, out = self._state, None if result is None else writable(result)
        origin = result if out is not None and op == NO_OP else origin
        offset, count, datatype = self._locate(origin, rank, target)
        x, item = readable(origin).ravel(), datatype._state
        if not item.is_dense:
            raise unsupported("accumulating into a datatype with gaps", FOR_DATATYPES)
        if op == NO_OP:
            x = x[: count * item.numbers]
        if item.base != x.dtype or count * item.numbers < len(x):
            raise state.error(c.ERR_TYPE, "the target's datatype or count doesn't suit the origin")
        if out is not None and (out.dtype != x.dtype or out.size < len(x)):
            raise state.error(c.ERR_TYPE, "the result's datatype or count doesn't suit the origin")
        try:
            old = state.update(x, origin, int(rank), offset, op, out is not None) if len(x) else x
        except FAILURES as error:
            raise state.failure(error) from error
        if out is not None:
            out.flat[: len(x)] = old

    def Accumulate(self, origin: Any, target_rank: int, target: Any = None, op: Op = SUM) -> None:
        self._update(origin, None, target_rank, target, op)

    def Get_accumulate(
        self, origin: Any, result: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> None:
        self._update(origin, result, target_rank, target, op)

    def Fetch_and_op(
        self, origin: Any, result: Any, target_rank: int, target_disp: int = 0, op: Op = SUM
    ) -> None:
        if target_rank == PROC_NULL:
            return
        state, out = self._state, writable(result)
        x = out if origin is None and op == NO_OP else readable(origin)
        if len(x) != 1 or len(out) != 1 or x.dtype != out.dtype:
            raise ValueError("the origin and the result must be one element each, of one datatype")
        offset = state.offset(target_rank, target_disp)
        try:
            out[...] = state.update(x, result, int(target_rank), offset, op, True)
        except FAILURES as error:
            raise state.failure(error) from error

    def Compare_and_swap(
        self, origin: Any, compare: Any, result: Any, target_rank: int, target_disp: int = 0
    ) -> None:
        if target_rank == PROC_NULL:
            return
        state, new, expected, out = (
            self._state,
            readable(origin),
            readable(compare),
            writable(result),
        )
        if any(each.shape != (1,) or each.dtype != out.dtype for each in (new, expected, out)):
            raise ValueError("the three buffers must be one element each, of one datatype")
        offset = state.offset(target_rank, target_disp)
        try:
            out[...] = state.compare_and_swap(expected, new, int(target_rank), offset)
        except FAILURES as error:
            raise state.failure(error) from error

    def Rput(self, origin: Any, target_rank: int, target: Any = None) -> Request:
        Win.Put(self, origin, target_rank, target)
        return started(self._state.context)

    def Rget(self, origin: Any, target_rank: int, target: Any = None) -> Request:
        Win.Get(self, origin, target_rank, target)
        return started(self._state.context)

    def Raccumulate(
        self, origin: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> Request:
        return Win.Rget_accumulate(self, origin, None, target_rank, target, op)

    def Rget_accumulate(
        self, origin: Any, result: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> Request:
        self._update(origin, result, target_rank, target, op)
        return started(self._state.context)

    # Epochs.

    def Fence(self, assertion: int = 0) -> None:
        try:
            self._state.context.group.barrier()
        except CoterieError as error:
            raise self._state.failure(error) from error

    def Lock(self, rank: int, lock_type: int = c.LOCK_EXCLUSIVE, assertion: int = 0) -> None:
        if rank == PROC_NULL:
            return
        state, exclusive = self._state, lock_type == c.LOCK_EXCLUSIVE
        state.offset(rank, 0)
        if not exclusive and lock_type != c.LOCK_SHARED:
            raise state.error(c.ERR_LOCKTYPE, f"the lock type is {lock_type}")
        if rank in state.held:
            raise state.error(c.ERR_RMA_SYNC, f"this rank has locked rank {rank} already")
        if not assertion & c.MODE_NOCHECK:
            with _translating(state):
                state.locks.lock(int(rank), exclusive)
        state.held[rank] = None if assertion & c.MODE_NOCHECK else exclusive

    def Unlock(self, rank: int) -> None:
        if rank == PROC_NULL:
            return
        state = self._state
        if rank not in state.held:
            raise state.error(c.ERR_RMA_SYNC, f"this rank has not locked rank {rank}")
        if (exclusive := state.held.pop(rank)) is not None:
            with _translating(state):
                state.locks.unlock(int(rank), exclusive)

    def Lock_all(self, assertion: int = 0) -> None:
        for rank in range(self.group_size):
            Win.Lock(self, rank, c.LOCK_SHARED, assertion)

    def Unlock_all(self) -> None:
        for rank in range(self.group_size):
            Win.Unlock(self, rank)

    def Flush(self, rank: int) -> None:
        pass

    def Flush_all(self) -> None:
        pass

    Flush_local, Flush_local_all = Flush, Flush_all

    def Sync(self) -> None:
        with _translating(self._state):
            self._state.locks.fence_memory()

    def _comm(self) -> Comm:
        return Comm._of(self._state.context)

    def Post(self, group: Group, assertion: int = 0) -> None:
        comm = self._comm()
        ranks = comm._ranks_of(group)
        self._state.completions = [comm.Irecv(None, rank, _COMPLETED) for rank in ranks]
        for rank in ranks if not assertion & c.MODE_NOCHECK else ():
            comm.Send(None, rank, _POSTED)

    def Start(self, group: Group, assertion: int = 0) -> None:
        comm = self._comm()
        self._state.targets = comm._ranks_of(group)
        for rank in self._state.targets if not assertion & c.MODE_NOCHECK else ():
            comm.Recv(None, rank, _POSTED)

    def Complete(self) -> None:
        while self._state.targets:
            self._comm().Send(None, self._state.targets.pop(), _COMPLETED)

    def Wait(self) -> bool:
        return Request.Waitall(self._state.completions)

    def Test(self) -> bool:
        return Request.Testall(self._state.completions)


refuse_methods(Win, "Create_dynamic Attach Detach", "use Win.Create or Win.Allocate")
WIN_NULL = predefine("WIN_NULL", Win())
