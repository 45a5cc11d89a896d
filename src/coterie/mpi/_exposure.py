"""What a Win refers to: memory that is open to the other ranks, as bytes and as numbers."""

from __future__ import annotations

import mmap
import os
from typing import Any

import numpy as np

from coterie._arrays.inputs import NDArray
from coterie.mpi import _constants as c
from coterie.mpi._context import Context
from coterie.mpi._errors import MpiError, translated
from coterie.mpi._job import Is_finalized, served
from coterie.mpi._locks import Locks
from coterie.mpi._memory import address_of
from coterie.mpi._ops import NO_OP, REPLACE, SUM, Op
from coterie.mpi._requests import Request

# A Window has one dtype, and MPI's have none. These get Windows of their own, for the atomics.
_ATOMIC = tuple(map(np.dtype, ("i4", "u4", "i8", "u8", "f4", "f8")))


class Exposure:
    """Making one is a collective."""

    name = ""

    def __init__(self, parent: Context, memory: NDArray, unit: int, flavor: int) -> None:
        # Fences have a group of their own, which a rank that finishes leaves while it still serves.
        self.context, self.handler = parent.dup(), parent.handler
        self.memory, self.flavor = memory, flavor
        self.attributes: dict[int, Any] = {}
        self.parts: list[NDArray] = []  # Of a shared window, by rank.
        self.held: dict[int, bool | None] = {}  # Whether each lock is exclusive. None is unchecked.
        self.targets: list[int] = []  # Since Start.
        self.completions: list[Request] = []  # Of the origins, since Post.
        self._group = group = parent.group.subgroup(range(parent.size), name="a window")
        is_aligned = not memory.size or address_of(memory) % 8 == 0
        self.units, aligned = zip(*group.all_gather_object((unit, is_aligned)), strict=True)
        self.bytes, self.locks = group.window(memory), Locks(group)
        self._numbers = {
            dtype: group.window(memory[: memory.size - memory.size % dtype.itemsize].view(dtype))
            for dtype in (_ATOMIC if all(aligned) else ())
        }
        served[self] = group.ranks

    def close(self) -> None:
        # At exit this rank has stayed for the others already, and a `__del__` may come after that.
        if not Is_finalized():
            self.context.group.barrier()
        for window in (self.bytes, *self._numbers.values()):
            window.close()
        self.locks.close()
        self._group.close()
        self.context.release()
        del served[self]

    def error(self, code: int, message: str) -> MpiError:
        error = MpiError(code, message)
        self.handler(self, error)
        return error

    def failure(self, cause: Exception) -> MpiError:
        code = c.ERR_RMA_RANGE if isinstance(cause, ValueError) else int(translated(cause))
        return self.error(code, str(cause))

    def offset(self, rank: int, displacement: int) -> int:
        """In bytes."""
        if not 0 <= rank < len(self.units):
            raise self.error(c.ERR_RANK, f"a window of {len(self.units)} has no rank {rank}")
        return int(displacement * self.units[rank])

    def update(self, x: NDArray, spec: Any, rank: int, offset: int, op: Op, fetches: bool) -> Any:
        """Combine `x`, the vector in `spec`, into the target. Returns what was there if asked.

        Each element is updated atomically: by the Window where it can, and else under a mutex.
        """
        window, operator = self._numbers.get(x.dtype), op._state
        index, misaligned = divmod(offset, x.itemsize)
        if window is not None and not misaligned:
            if not fetches and x.dtype in operator.dtypes:
                return window.accumulate(x, rank, index, operator.kernel)
            if len(x) == 1 and operator is SUM._state:
                return window.fetch_add(x, rank, index)
            if len(x) == 1 or op not in (REPLACE, NO_OP):
                combine, old = operator.combiner(spec), window.get(np.empty_like(x), rank, index)
                for i in range(len(x)):
                    _update_element(window, rank, index + i, old[i : i + 1], x[i : i + 1], combine)
                return old
        combine, old = operator.combiner(spec), np.empty_like(x)
        with self.locks.updating(rank):
            self.bytes.get(old.view(np.uint8), rank, offset)
            if op != NO_OP:
                self.bytes.put(combine(old, x).view(np.uint8), rank, offset)
        return old

    def compare_and_swap(self, expected: NDArray, new: NDArray, rank: int, offset: int) -> Any:
        window = self._numbers.get(new.dtype)
        if window is not None and offset % new.itemsize == 0:
            return window.compare_swap(expected, new, rank, offset // new.itemsize)
        old = np.empty_like(new)
        with self.locks.updating(rank):
            if self.bytes.get(old.view(np.uint8), rank, offset).tobytes() == expected.tobytes():
                self.bytes.put(new.view(np.uint8), rank, offset)
        return old


def _update_element(
    window: Any, rank: int, index: int, old: NDArray, x: NDArray, combine: Any
) -> None:
    """`old` is a guess at first, and in the end what the element was."""
    while (
        seen := window.compare_swap(old, combine(old, x), rank, index)
    ).tobytes() != old.tobytes():
        old[...] = seen


def shared_parts(context: Context, size: int) -> list[NDArray]:
    """Each rank's part of new memory that all of them map. The parts lie end to end."""
    group = context.group
    if group.local_size < group.size:
        raise context.error(
            c.ERR_RMA_SHARED, "the ranks are on several hosts; use Split_type(COMM_TYPE_SHARED)"
        )
    sizes = group.all_gather_object(size)
    length = max(sum(sizes), 1)
    # It has no name, so nothing is left behind however the job ends.
    with open(os.memfd_create("coterie-shared-window"), "rb") as own:
        os.ftruncate(own.fileno(), length)
        place = f"/proc/{os.getpid()}/fd/{own.fileno()}", os.fstat(own.fileno()).st_ino
        path, inode = group.broadcast_object(place)
        mapped, problem = None, ""
        try:
            if os.stat(path).st_ino != inode:
                raise OSError("the ranks don't see each other's processes")
            with open(path, "r+b") as file:
                mapped = mmap.mmap(file.fileno(), length)
        except OSError as error:
            problem = f"rank {group.rank} can't map the shared memory: {error}"
        problems = [each for each in group.all_gather_object(problem) if each]
    if mapped is None or problems:
        raise context.error(c.ERR_RMA_SHARED, problems[0])
    return np.split(np.frombuffer(mapped, np.uint8, sum(sizes)), np.cumsum(sizes[:-1], dtype=int))
