"""gather_rows: ranks ask the owners for distinct rows, and put the answers in their own order."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from coterie import _cuda
from coterie._arrays.inputs import Input, NDArray, Spec
from coterie._calls import prepared
from coterie._calls.prepared import Words
from coterie._calls.rounds import Call, Rounds
from coterie._native.sparse import Grouping
from coterie._plans.planner import Planner
from coterie._sparse import transfers
from coterie._sparse.entries import ROW, empty_values
from coterie._sparse.layouts import Layout, layout_name
from coterie._sparse.rows import check_range, row_numbers


class _Shard(NamedTuple):
    spec: Spec
    kind: Any
    take: Callable[[NDArray, NDArray], None]  # Copies some rows to an array.

    @classmethod
    def of(cls, shard: object) -> _Shard:
        if not _cuda.is_device(shard):
            view, spec, kind = Input.of(shard, "shard")
            return cls(spec, kind, functools.partial(_take, view))
        place = _cuda.location.GpuLocation.of(shard, "shard")
        array = place.read(shard, "shard")
        return cls(array.spec, place, functools.partial(_cuda.host_copies.take, place, array))


def gather_rows(planner: Planner, shard: object, ids: object, layout: object) -> Call:
    source, wanted, name = _Shard.of(shard), row_numbers(ids, "ids"), layout_name(layout)
    if not source.spec.shape:
        raise ValueError("shard needs a dimension for its rows, and a scalar has none")
    shape = ", ".join(["*", *map(str, source.spec.shape[1:])])
    words = Words("gather_rows", f"{source.spec.name}[{shape}], layout={name}")
    return Call(words, wanted.nbytes, _look_up(planner, source, wanted, name == "cyclic"))


def _look_up(planner: Planner, shard: _Shard, ids: NDArray, cyclic: bool) -> Rounds[Any]:
    arrived = yield prepared.to_all(planner, np.array(shard.spec.shape[:1], ROW))
    lengths = tuple(np.concatenate(arrived).view(ROW).tolist())
    layout = Layout(cyclic, sum(lengths), planner.size)
    if lengths != layout.lengths:
        return ValueError(
            f"the shards have {list(lengths)} rows, but a table of {layout.height} rows is cut "
            f"into {list(layout.lengths)}"
        )
    refusal = None
    try:
        check_range(ids, layout.height, "ids")
    except ValueError as error:  # The others still need this rank's rows.
        refusal, ids = error, np.empty(0, ROW)

    grouping = Grouping([layout.places(np.require(ids.reshape(-1), ROW, ["C", "A"]))])
    places, starts = grouping.rows(), layout.starts
    bounds = np.searchsorted(places, starts[1:])
    asked = yield from transfers.swap_rows(planner, np.split(places, bounds))

    distinct = empty_values(shard.spec, len(places))
    answers = [empty_values(shard.spec, len(rows)) for rows in asked]
    answers[planner.rank] = np.split(distinct, bounds)[planner.rank]
    for rows, answer in zip(asked, answers, strict=True):
        shard.take(rows - starts[planner.rank], answer)
    yield prepared.to_each(planner, answers, distinct)

    if refusal is not None:
        return refusal
    if not grouping.was_merged():
        distinct = distinct.take(grouping.groups(), 0)
    result = distinct.reshape(ids.shape + shard.spec.shape[1:])
    return _cuda.wrap(result, shard.spec.name, shard.kind)


def _take(table: NDArray, rows: NDArray, out: NDArray) -> None:
    # np.take is the quicker, but would first copy a whole table that it can't read as it is.
    if table.flags.c_contiguous and table.flags.aligned and table.dtype == out.dtype and out.size:
        table.take(rows, 0, out, "clip")  # The rows are in range, and "raise" fills a buffer first.
    else:
        out[...] = table[rows]
