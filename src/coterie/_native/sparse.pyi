"""Merging rows."""

from collections.abc import Sequence

from coterie._arrays.inputs import NDArray
from coterie._calls.ops import Reduction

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
