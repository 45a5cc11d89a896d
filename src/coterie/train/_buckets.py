"""Buckets of gradients, each reduced in one call."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from coterie._arrays import dtypes, tensors
from coterie._arrays.inputs import NDArray
from coterie._group import Group
from coterie._sparse.rows import SparseRows
from coterie._work import Work
from coterie.train import _arrays
from coterie.train._parameters import Parameters

_NARROWED = ("float32", "float64")
# One to fill, while the caller holds the results of the two steps before.
_MOST_BUFFERS = 3


class _Buffer:
    """Memory for a bucket's gradients, which knows whether anything outside still refers to it."""

    def __init__(self, parameters: Parameters, members: list[int], memory: NDArray) -> None:
        self._parameters, self._members, self.memory = parameters, members, memory
        self.flat = self._typed(memory)
        self.slots = parameters.laid_out(members, self.flat)
        self._loan: weakref.ref[NDArray] | None = None

    def is_free(self) -> bool:
        return self._loan is None or self._loan() is None

    def lend(self) -> dict[int, Any]:
        # NumPy follows a view's bases only as far as they are arrays. So behind a memoryview, this
        # array is the base of every view, tensor and exported buffer that is made from the slots.
        loan = np.frombuffer(self.memory.data, np.uint8)
        self._loan = weakref.ref(loan)
        return self._parameters.laid_out(self._members, self._typed(loan))

    def _typed(self, memory: NDArray) -> Any:
        spec = self._parameters.specs[self._members[0]]
        if self._parameters.of_torch:
            return tensors.wrap(memory.view(spec.dtype), spec.name)
        return memory.view(dtypes.named(spec.name))


class Bucket:
    """Dense gradients of one dtype, end to end in a shared array."""

    def __init__(
        self, group: Group, parameters: Parameters, members: list[int], wire_dtype: str | None
    ) -> None:
        self._group, self._parameters, self.members = group, parameters, members
        self._wire = None
        if wire_dtype and parameters.specs[members[0]].name in _NARROWED:
            length = sum(parameters.sizes[index] for index in members)
            self._wire = group.zeros(length, _arrays.dtype_named(wire_dtype, parameters.of_torch))
        self._buffers = [self._new_buffer()]
        self._current = self._buffers[0]
        self.awaited = len(members)
        self._work: Work | None = None

    @property
    def slots(self) -> dict[int, Any]:
        """Where this step's gradients go: memory that no earlier result lies in."""
        if not self._current.is_free():
            if not any(buffer.is_free() for buffer in self._buffers):
                self._buffers.append(self._new_buffer())
            self._current = next(buffer for buffer in self._buffers if buffer.is_free())
        return self._current.slots

    def launch(self, op: str, filled: NDArray) -> None:
        """Start the reduction. Members that are not `filled` count as zeros."""
        for index, slot in self.slots.items():
            if not filled[index]:
                slot[...] = 0
        wire = self._current.flat
        if self._wire is not None:
            with np.errstate(all="ignore"):
                self._wire[...] = wire
            wire = self._wire
        self._work = self._group.all_reduce(wire, op, out=wire, async_op=True)

    def finish(self) -> None:
        work, self._work = self._work, None
        self.awaited = len(self.members)
        if work is not None:
            work.wait()
            if self._wire is not None:
                self._current.flat[...] = self._wire

    def results(self) -> dict[int, Any]:
        """The reduced gradients, which are the caller's to keep."""
        if sum(not buffer.is_free() for buffer in self._buffers) < _MOST_BUFFERS - 1:
            return self._current.lend()
        # The caller collects them, and a process may have only so many shared mappings.
        return _Buffer(self._parameters, self.members, self._current.memory.copy()).slots

    def _new_buffer(self) -> _Buffer:
        size = sum(self._parameters.specs[index].nbytes for index in self.members)
        zeros = self._group.zeros if self._wire is None else np.zeros
        return _Buffer(self._parameters, self.members, zeros(size, np.uint8))


def pack(parameters: Parameters, indices: Iterable[int], cap: int) -> list[list[int]]:
    """Each bucket's members, in the order that a backward pass completes them: the last first."""
    packs: list[list[int]] = []
    filling: dict[str, tuple[list[int], int]] = {}
    for index in sorted(indices, reverse=True):
        spec = parameters.specs[index]
        members, size = filling.get(spec.name, ([], 0))
        if not members or size + spec.nbytes > cap:
            members, size = [], 0
            packs.append(members)
        members.append(index)
        filling[spec.name] = members, size + spec.nbytes
    return sorted(packs, key=min, reverse=True)


def joined_rows(parameters: Parameters, index: int, parts: list[SparseRows]) -> SparseRows:
    """The sum of a parameter's sparse gradients, of which there may be none."""
    if len(parts) == 1:
        return parts[0]
    spec = parameters.specs[index]
    none: Any = _arrays.zeros(0, spec.name, parameters.of_torch).reshape(0, *spec.shape[1:])
    rows = np.concatenate([np.zeros(0, np.int64), *(part.rows for part in parts)])
    values = _arrays.concatenate([none, *(part.values for part in parts)])
    return SparseRows(rows, values, spec.shape[0])
