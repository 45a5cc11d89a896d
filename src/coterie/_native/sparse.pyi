"""Merging rows."""

from collections.abc import Sequence

from coterie._arrays.inputs import NDArray
from coterie._calls.ops import Reduction

def are_within(rows: NDArray, height: int, /) -> bool:
    """Whether all of a contiguous int64 array are from 0 to `height` - 1."""

def are_plain(rows: object, values: object, height: object, /) -> bool:
    """Whether these need no converting, and make up valid SparseRows."""

def sum_packed(
    reduction: Reduction,
    blocks: list[NDArray],
    leaves: tuple[tuple[int, int], ...],
    zero: NDArray,
    /,
) -> tuple[NDArray, NDArray] | None:
    """The rows and sums of blocks from `Grouping.packed`, or None if one is no such block.

    `leaves` has the index and the path of each, in order. The rest is as in `write_sums`.
    """

class Grouping:
    """The entries of some int64 arrays, in groups of equal ones. Its length counts the groups."""

    def __init__(self, lists: Sequence[NDArray], /) -> None: ...
    def __len__(self) -> int: ...
    def was_merged(self) -> bool:
        """Whether the entries were distinct and in order already."""
    def rows(self) -> NDArray:
        """Each group's row, in increasing order."""
    def groups(self) -> NDArray:
        """Each entry's group."""
    def packed(self, reduction: Reduction, values: NDArray, /) -> NDArray:
        """For one list: its groups' sums, padding to 8 bytes, and their rows."""
    def write_sums(
        self,
        reduction: Reduction,
        values: Sequence[NDArray],
        paths: Sequence[int],
        zero: NDArray | None,
        first: int,
        out: NDArray,
        /,
    ) -> None:
        """Fill `out` with the sums of the groups from row `first` on.

        A list's values are added from the left, and lists by a binary tree, in which the bits of a
        list's path lead to its leaf. `zero` is added to a value that is alone.
        """
