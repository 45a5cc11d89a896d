"""Gradients that travel together."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from coterie._group import Group
from coterie._sparse.rows import SparseRows
from coterie._work import Work
from coterie.train import _arrays
from coterie.train._parameters import Parameters

_NARROWED = ("float32", "float64")


class Bucket:
    """Dense gradients of one dtype, end to end in a shared array."""

    def __init__(
        self, group: Group, parameters: Parameters, members: list[int], wire_dtype: str | None
    ) -> None:
        name, of_torch = parameters.specs[members[0]].name, parameters.of_torch
        length = sum(parameters.sizes[index] for index in members)
        if wire_dtype and name in _NARROWED:
            self._wire = group.zeros(length, _arrays.dtype_named(wire_dtype, of_torch))
            self._flat = _arrays.zeros(length, name, of_torch)
        else:
            self._wire = self._flat = group.zeros(length, _arrays.dtype_named(name, of_torch))
        self.slots = parameters.laid_out(members, self._flat)
        self.awaited = len(members)
        self._work: Work | None = None

    def launch(self, group: Group, op: str) -> None:
        if self._wire is not self._flat:
            with np.errstate(all="ignore"):
                self._wire[...] = self._flat
        self._work = group.all_reduce(self._wire, op, out=self._wire, async_op=True)

    def finish(self) -> None:
        work, self._work = self._work, None
        self.awaited = len(self.slots)
        if work is not None:
            work.wait()
            if self._wire is not self._flat:
                self._flat[...] = self._wire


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
