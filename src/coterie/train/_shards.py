"""Which elements of the parameters each rank steps, and the buffers through which they travel.

The parameters of one dtype lie end to end, and are cut into one shard for each rank. With replicas,
a rank also steps some other ranks' shards, so no state need travel to keep the copies.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from coterie._arrays import checks
from coterie._group import Group
from coterie._sparse.rows import SparseRows
from coterie.train import _arrays, _replicas
from coterie.train._gradients import Gradient
from coterie.train._parameters import Parameters
from coterie.train._pieces import ElementRange


class HeldRange(NamedTuple):
    """A span that this rank steps. For a 16-bit parameter, its arrays are float32."""

    span: ElementRange
    values: Any
    gradient: Any
    own: bool  # Or else it is a replica.


class _Shard(NamedTuple):
    wire: Any
    values: Any
    gradient: Any


def spans_by_rank(
    parameters: Parameters, members: list[int], size: int
) -> list[list[ElementRange]]:
    room = list(checks.counts(None, size, sum(parameters.sizes[index] for index in members)))
    spans: list[list[ElementRange]] = [[] for _ in room]
    rank = 0
    for index in members:
        start = 0
        while start < parameters.sizes[index]:
            rank += room[rank] == 0
            span = ElementRange(index, start, min(parameters.sizes[index], start + room[rank]))
            spans[rank].append(span)
            room[rank] -= span.length
            start = span.stop
    return spans


class _Pack:
    """The parameters of one dtype."""

    def __init__(
        self, group: Group, parameters: Parameters, members: list[int], owners: list[int]
    ) -> None:
        name, of_torch = parameters.specs[members[0]].name, parameters.of_torch
        dtype = _arrays.dtype_named(name, of_torch)
        self.spans = spans_by_rank(parameters, members, group.size)
        counts = [sum(span.length for span in spans) for spans in self.spans]
        self.flat = group.zeros(sum(counts), dtype)
        self.slots = parameters.laid_out(members, self.flat)
        self.shards: list[_Shard] = []
        self.held: list[HeldRange] = []
        for rank in owners:
            wire = group.zeros(counts[rank], dtype)
            if name in _arrays.HALF_FLOATS:
                values, gradient = (_arrays.zeros(len(wire), "float32", of_torch) for _ in range(2))
            else:
                values, gradient = group.zeros(len(wire), dtype), wire
            self.shards.append(_Shard(wire, values, gradient))
            start = 0
            for span in self.spans[rank]:
                part = slice(start, start := start + span.length)
                self.held.append(HeldRange(span, values[part], gradient[part], rank == group.rank))

    def reduce(self, group: Group, gradients: list[Any]) -> None:
        """Leaves the average in the `wire` of this rank's own shard."""
        for index, slot in self.slots.items():
            gradient = gradients[index]
            if isinstance(gradient, SparseRows):
                slot[...] = 0
                gradient.add_to(slot)
            else:
                slot[...] = 0 if gradient is None else gradient
        group.reduce_scatter(self.flat, "avg", out=self.shards[0].wire)

    def widen(self) -> None:
        for shard in self.shards:
            if shard.gradient is not shard.wire:
                shard.gradient[...] = shard.wire

    def gather(self, group: Group) -> None:
        wire, values, gradient = self.shards[0]
        if gradient is not wire:
            wire[...] = values
            values = wire
        group.all_gather(values, out=self.flat)


class Shards:
    """This rank's part of all the parameters."""

    def __init__(self, group: Group, parameters: Parameters, replicas: int) -> None:
        self.group, self._parameters = group, parameters
        self._holdings = _replicas.place(group._planner.topology, replicas)
        self._is_ring = self._holdings == _replicas.ring(group.size, replicas)
        owners = self._owners = self._holdings[group.rank]
        self._copiers = [rank for rank, some in enumerate(self._holdings) if group.rank in some[1:]]
        members: dict[str, list[int]] = {}
        for index, spec in enumerate(parameters.specs):
            members.setdefault(spec.name, []).append(index)
        self._packs = [_Pack(group, parameters, some, owners) for some in members.values()]
        self.held = [held for pack in self._packs for held in pack.held]
        self.gradients = [Gradient(shard.gradient) for p in self._packs for shard in p.shards]
        self.own_gradients = [(h.span.param, Gradient(h.gradient)) for h in self.held if h.own]

    def spans_of(self, rank: int) -> list[ElementRange]:
        """What a rank holds, in the order of its `held`."""
        ranks = self._holdings[rank]
        return [span for pack in self._packs for other in ranks for span in pack.spans[other]]

    def reduce(self, gradients: list[Any]) -> None:
        """Give each held span its average gradient. None counts as zeros."""
        with np.errstate(all="ignore"):
            for pack in self._packs:
                pack.reduce(self.group, gradients)
                self._replicate(*(shard.wire for shard in pack.shards))
                pack.widen()

    def _replicate(self, own: Any, *copies: Any) -> None:
        if self._is_ring:
            for back, copy in enumerate(copies, 1):
                self.group.shift(own, back, periodic=True, out=copy)
        else:
            out = dict(zip(self._owners[1:], copies, strict=True))
            self.group.exchange(dict.fromkeys(self._copiers, own), list(out), out=out)

    def read_parameters(self) -> None:
        """Take up what the user has written to them, as by loading a model's weights."""
        parameters = self._parameters
        for (index, start, stop), values, _, _ in self.held:
            current = parameters.flat(index)[start:stop]
            name = parameters.specs[index].name
            if name not in _arrays.HALF_FLOATS:
                values[...] = current
                continue
            # A float32 value that still rounds to the parameter keeps its extra digits.
            rounded = _arrays.zeros(len(values), name, parameters.of_torch)
            with np.errstate(all="ignore"):
                rounded[...] = values
                changed = rounded != current
            if changed.any():
                exact = _arrays.zeros(len(values), "float32", parameters.of_torch)
                exact[...] = current
                values[changed] = exact[changed]

    def write_parameters(self) -> None:
        """Gather all ranks' values. If that fails, the parameters are as they were."""
        with np.errstate(all="ignore"):
            for pack in self._packs:
                pack.gather(self.group)
        for pack in self._packs:
            for index, slot in pack.slots.items():
                _arrays.plain(self._parameters.arrays[index])[...] = slot
