"""Which rank owns which rows of a sharded table."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from coterie._arrays import checks
from coterie._arrays.inputs import NDArray


def layout_name(layout: object) -> str:
    if not isinstance(layout, str) or layout not in ("block", "cyclic"):
        raise ValueError(f"layout must be 'block' or 'cyclic', not {layout!r}")
    return str(layout)


class Layout(NamedTuple):
    """Rank r has `np.array_split(table, ranks)[r]`, or `table[r::ranks]` if `cyclic`.

    A row's *place* is its number in the shards put end to end, so places sort by owner.
    """

    cyclic: bool
    height: int
    ranks: int

    @property
    def lengths(self) -> tuple[int, ...]:
        return checks.counts(None, self.ranks, self.height)

    @property
    def starts(self) -> NDArray:
        """The place of each shard's first row."""
        return np.cumsum((0, *self.lengths[:-1]), dtype=np.int64)

    def places(self, rows: NDArray) -> NDArray:
        if not self.cyclic:
            return rows
        index = rows // self.ranks
        places: NDArray = self.starts[rows - index * self.ranks] + index
        return places

    def rows(self, places: NDArray, owner: int) -> NDArray:
        if not self.cyclic:
            return places
        rows: NDArray = (places - self.starts[owner]) * self.ranks + owner
        return rows
