"""mpi4py's ways of writing a buffer, as views that a Group takes.

MPI matches buffers by their elements in memory order, whatever their shapes. So a view is a vector,
unless its datatype has gaps. What is only moved travels as bytes.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from coterie._arrays.inputs import NDArray
from coterie._native import buffers
from coterie.mpi import _constants as c
from coterie.mpi._datatypes import BY_CODE, Datatype, as_datatype, from_numpy_dtype
from coterie.mpi._errors import MpiError
from coterie.mpi._memory import IN_PLACE, address_of, memory_of

Blocks = tuple[Any, list[int], Sequence[NDArray]]
"""A buffer with a block for each rank: its bytes, and how many of them each block has.

If blocks don't lie end to end, the first is None, and the last has a view of each.
"""


NOTHING = np.empty(0, np.uint8)


class Resolved:
    """A view that a reader has given, for one to take again even if it has gaps."""

    def __init__(self, view: NDArray) -> None:
        self.view = view


def is_in_place(spec: Any) -> bool:
    """IN_PLACE may be written with a count and a datatype, which mean nothing."""
    if isinstance(spec, (list, tuple)) and spec:
        return spec[0] is IN_PLACE
    return spec is IN_PLACE or spec is None


def parse(spec: Any, writes: bool, varies: bool = False) -> tuple[NDArray, Any, Any, Datatype]:
    """The memory, the count and the displacement where given, and the datatype.

    If it `varies`, those two may be sequences, and only a tuple stands for both.
    """
    count: Any = None
    displacement = datatype = None
    if isinstance(spec, (list, tuple)):
        given = spec
        if len(given) == 2:
            spec, count = given
            if isinstance(count, (Datatype, str)):
                count, datatype = None, count
        elif len(given) == 3:
            spec, count, datatype = given
        elif len(given) == 4:
            spec, count, displacement, datatype = given
        else:
            raise ValueError("a buffer is written with 2 to 4 items")
        if len(given) < 4 and isinstance(count, tuple if varies else (list, tuple)):
            count, displacement = count
    memory = memory_of(spec, writes)
    datatype = _datatype_of(memory.dtype) if datatype is None else as_datatype(datatype)
    return memory, count, displacement, datatype


def _datatype_of(dtype: np.dtype[Any]) -> Datatype:
    if not dtype.isnative:
        raise BufferError(f"{dtype} is not in the machine's byte order")
    return from_numpy_dtype(dtype).Commit() if dtype.kind in "VSU" else BY_CODE[dtype.char]


def items(memory: NDArray, datatype: Datatype, count: int, offset: int, as_bytes: bool) -> NDArray:
    """`offset` counts bytes."""
    if (layout := datatype._state.layout) is None:
        raise MpiError(c.ERR_TYPE, "the datatype has not been committed")
    view = buffers.items_of(memory, layout, operator.index(count), offset, as_bytes)
    if (
        view is None
        and not datatype._state.is_dense
        and (whole := _whole_array(memory)) is not None
    ):
        # A column is often named by its first row, as in `[grid[0, 1:], 1, column]`.
        start = offset + address_of(memory) - address_of(whole)
        view = buffers.items_of(whole, layout, operator.index(count), start, as_bytes)
    if view is None:
        raise ValueError(
            f"{count} items of {datatype.extent} bytes, from byte {offset} on, don't fit a buffer "
            f"of {memory.nbytes} bytes"
        )
    return view


def _whole_array(view: NDArray) -> NDArray | None:
    base = view.base
    is_plain = type(base) is np.ndarray and base.flags.forc and not base.dtype.hasobject
    return base if is_plain and view.size else None


def _count_in(nbytes: int, datatype: Datatype, blocks: int = 1) -> int:
    """The items in each of some equal blocks."""
    each = datatype._state.extent * blocks
    if nbytes < 0 or (nbytes and (not each or nbytes % each)):
        among = f", for each of {blocks} ranks" if blocks > 1 else ""
        raise ValueError(
            f"cannot infer a count: {nbytes} bytes are no whole number of items of "
            f"{datatype.extent} bytes{among}"
        )
    return nbytes and nbytes // each


def located(spec: Any, writes: bool, blocks: int = 1) -> tuple[NDArray, Datatype, int, int]:
    """The memory, the datatype, the count of one block, and the first one's offset in bytes."""
    memory, count, displacement, datatype = parse(spec, writes)
    offset = operator.index(displacement) * datatype.extent if displacement else 0
    if count is None:
        count = _count_in(memory.nbytes - offset, datatype, blocks)
    return memory, datatype, operator.index(count), offset


def _read(spec: Any, writes: bool, as_bytes: bool) -> NDArray:
    return spec.view if type(spec) is Resolved else items(*located(spec, writes), as_bytes)


readable = buffers.reader(Datatype, _read, False, False)
writable = buffers.reader(Datatype, _read, True, False)
readable_bytes = buffers.reader(Datatype, _read, False, True)
writable_bytes = buffers.reader(Datatype, _read, True, True)


def _equal_blocks(spec: Any, size: int, writes: bool) -> Blocks:
    """A count, if there is one, is that of one block."""
    memory, datatype, count, offset = located(spec, writes, size)
    return _blocks(memory, datatype, [count] * size, None, offset)


def _varying_blocks(spec: Any, size: int, writes: bool) -> Blocks:
    """For the calls that end in v. Without counts, it is cut as evenly as it can be."""
    memory, counts, starts, datatype = parse(spec, writes, varies=True)
    if counts is None:
        each, longer = divmod(_count_in(memory.nbytes, datatype), size)
        counts = [each + (rank < longer) for rank in range(size)]
    else:
        counts = integers(counts, size) if np.iterable(counts) else [operator.index(counts)] * size
    if starts is not None:
        stride = None if np.iterable(starts) else operator.index(starts)
        starts = integers(starts, size) if stride is None else [stride * i for i in range(size)]
    return _blocks(memory, datatype, counts, starts, 0)


equal_blocks = buffers.block_reader(Datatype, _equal_blocks, False)
varying_blocks = buffers.block_reader(Datatype, _varying_blocks, True)


def _blocks(
    memory: NDArray, datatype: Datatype, counts: list[int], starts: list[int] | None, offset: int
) -> Blocks:
    item = datatype._state
    lengths = [count * item.nbytes for count in counts]
    packed = list(itertools.accumulate(counts[:-1], initial=starts[0] if starts else 0))
    if item.is_dense and counts and min(counts) >= 0 and starts in (None, packed):
        first = offset + packed[0] * item.extent
        return items(memory, datatype, sum(counts), first, True), lengths, ()
    views = [
        items(memory, datatype, count, offset + start * item.extent, True)
        for count, start in zip(counts, starts or packed, strict=False)
    ]
    return None, lengths, views


def typed_blocks(spec: Any, size: int, writes: bool) -> Blocks:
    """For the calls that end in w: a datatype for each block, and displacements in bytes."""
    if not isinstance(spec, list | tuple) or not 2 <= len(spec) <= 4:
        raise ValueError("a buffer is written with 2 to 4 items")
    given, *places, datatypes = spec
    counts, offsets = places[0] if len(places) == 1 else places or (None, None)
    if counts is None and offsets is None:
        counts, offsets = [1] * size, [0] * size
    memory = memory_of(given, writes)
    blocks = zip(datatypes, integers(counts, size), integers(offsets, size), strict=True)
    views = [items(memory, as_datatype(each), count, at, True) for each, count, at in blocks]
    return None, [view.size for view in views], views


def integers(values: Any, size: int) -> list[int]:
    numbers = [*map(operator.index, values.tolist() if type(values) is np.ndarray else values)]
    if len(numbers) != size:
        raise ValueError(f"expecting {size} items, one for each rank, and got {len(numbers)}")
    return numbers


def views_of(blocks: Blocks) -> Sequence[NDArray]:
    data, lengths, views = blocks
    if data is None:
        return views
    ends = itertools.accumulate(lengths)
    return [data[end - length : end] for length, end in zip(lengths, ends, strict=True)]


def pack(views: Sequence[NDArray]) -> NDArray:
    """The bytes of some views, end to end in new memory."""
    return np.concatenate(views, axis=None) if views else NOTHING


def unpack(data: NDArray, views: Sequence[NDArray]) -> None:
    start = 0
    for view in views:
        view[...] = data[start : start + view.size].reshape(view.shape)
        start += view.size
