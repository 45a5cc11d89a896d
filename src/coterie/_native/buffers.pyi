"""mpi4py's ways of writing a buffer, as views that a Group takes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_Blocks = tuple[Any, list[int], Sequence[np.ndarray[Any, Any]]]

class ItemLayout:
    """Where the numbers of one item of a datatype lie. All but `shape` count bytes.

    `extent` reaches to the next item, and `span` to the end of this one's last number. There is no
    `shape` if the numbers lie end to end.
    """

    def __init__(
        self,
        dtype: np.dtype[Any],
        extent: int,
        span: int,
        shape: Sequence[int],
        strides: Sequence[int],
        /,
    ) -> None: ...

def items_of(
    memory: np.ndarray[Any, Any], layout: ItemLayout, count: int, offset: int, as_bytes: bool, /
) -> np.ndarray[Any, Any] | None:
    """A view of `count` items, from `offset` bytes on, or None if they don't fit.

    It is a vector, unless the layout has gaps.
    """

def reader(
    datatype: type,
    rest: Callable[[Any, bool, bool], np.ndarray[Any, Any]],
    writes: bool,
    as_bytes: bool,
    /,
) -> Callable[[Any], np.ndarray[Any, Any]]:
    """A function that gives such a view of a buffer, or else `rest(buffer, writes, as_bytes)`.

    An instance of `datatype` has its ItemLayout, or None, in `_state.layout`.
    """

def block_reader(
    datatype: type, rest: Callable[[Any, int, bool], _Blocks], varies: bool, /
) -> Callable[[Any, int, bool], _Blocks]:
    """The same for a buffer with a block for each rank: `read(buffer, blocks, writes)`."""

class Exporter:
    """Gives a subclass the buffer protocol through its `__buffer__`, as Python 3.12 does itself."""
