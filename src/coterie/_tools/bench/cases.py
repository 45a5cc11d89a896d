"""Each collective's buffers, its timed loop, and the result that the loop must leave.

Calls are out of place, so inputs stay as they are. A loop makes one call for each root it is given;
the roots take turns and end on the last rank. Every loop is written out, since a wrapper around
the call would be a fair share of a small collective's time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from coterie._tools.bench.options import BenchOptions
from coterie._tools.bench.values import Array, Values

if TYPE_CHECKING:
    from coterie import Group

PIECES = 16
"""How many arrays `all_reduce_many` gets."""


class Case:
    """One size on one rank. `count` is the length of a block."""

    def __init__(self, world: Group, options: BenchOptions, values: Values, count: int) -> None:
        self.world, self.op = world, options.op
        self.left, self.right = (world.rank - 1) % world.size, (world.rank + 1) % world.size
        self.run: Callable[[Sequence[int]], None] = getattr(self, options.collective)

        name = options.collective
        length = count if "gather" in name else count * name.blocks(world.size)
        self.expected = self._expect(name, values, count)
        empty = world.empty if options.shared else np.empty
        self.x: Array = empty(length, values.dtype)
        self.out: Array = empty(len(self.expected), values.dtype)
        self.x[:] = values.of(world.rank, length)
        self.pieces = np.array_split(self.x, PIECES), np.array_split(self.out, PIECES)

    def _expect(self, name: str, values: Values, count: int) -> Array:
        rank, size = self.world.rank, self.world.size
        match name:
            case "all_reduce" | "all_reduce_many" | "reduce":
                return values.reduced(size, count)
            case "reduce_scatter":
                return values.reduced(size, count, rank * count)
            case "scan":
                return values.reduced(rank + 1, count)
            case "all_gather" | "gather":
                return np.concatenate([values.of(r, count) for r in range(size)])
            case "all_to_all":
                return np.concatenate([values.of(r, count, rank * count) for r in range(size)])
            case "scatter":
                return values.of(size - 1, count, rank * count)
            case "broadcast":
                return values.of(size - 1, count)
            case _:
                return values.of(self.left, count)

    def spoil(self) -> None:
        """Make every element of `out` wrong, so that one left unwritten is counted."""
        self.out[:] = self.expected == 0

    def count_wrong(self) -> int:
        return int(np.count_nonzero(self.out != self.expected))

    def all_reduce(self, roots: Sequence[int]) -> None:
        call, x, op, out = self.world.all_reduce, self.x, self.op, self.out
        for _ in roots:
            call(x, op, out=out)

    def all_reduce_many(self, roots: Sequence[int]) -> None:
        call, op, (xs, outs) = self.world.all_reduce_many, self.op, self.pieces
        for _ in roots:
            call(xs, op, out=outs)

    def reduce(self, roots: Sequence[int]) -> None:
        call, x, op, out, rank = self.world.reduce, self.x, self.op, self.out, self.world.rank
        for root in roots:
            call(x, op, root=root, out=out if root == rank else None)

    def reduce_scatter(self, roots: Sequence[int]) -> None:
        call, x, op, out = self.world.reduce_scatter, self.x, self.op, self.out
        for _ in roots:
            call(x, op, out=out)

    def scan(self, roots: Sequence[int]) -> None:
        call, x, op, out = self.world.scan, self.x, self.op, self.out
        for _ in roots:
            call(x, op, out=out)

    def all_gather(self, roots: Sequence[int]) -> None:
        call, x, out = self.world.all_gather, self.x, self.out
        for _ in roots:
            call(x, out=out)

    def gather(self, roots: Sequence[int]) -> None:
        call, x, out, rank = self.world.gather, self.x, self.out, self.world.rank
        for root in roots:
            call(x, root=root, out=out if root == rank else None)

    def scatter(self, roots: Sequence[int]) -> None:
        call, x, out = self.world.scatter, self.x, self.out
        for root in roots:
            call(x, root=root, out=out)

    def broadcast(self, roots: Sequence[int]) -> None:
        call, x, out = self.world.broadcast, self.x, self.out
        for root in roots:
            call(x, root=root, out=out)

    def all_to_all(self, roots: Sequence[int]) -> None:
        call, x, out = self.world.all_to_all, self.x, self.out
        for _ in roots:
            call(x, out=out)

    def shift(self, roots: Sequence[int]) -> None:
        call, x, out = self.world.shift, self.x, self.out
        for _ in roots:
            call(x, periodic=True, out=out)

    def exchange(self, roots: Sequence[int]) -> None:
        call = self.world.exchange
        sends, sources, out = {self.right: self.x}, [self.left], {self.left: self.out}
        for _ in roots:
            call(sends, sources, out=out)

    def send_recv(self, roots: Sequence[int]) -> None:
        send, recv, x, out = self.world.send, self.world.recv, self.x, self.out
        for _ in roots:
            arrival = recv(self.left, out=out, async_op=True)
            send(x, self.right)
            arrival.wait()

    def barrier(self, roots: Sequence[int]) -> None:
        call = self.world.barrier
        for _ in roots:
            call()
