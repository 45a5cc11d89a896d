"""Coterie, through its public calls."""

from collections.abc import Callable, Sequence

import numpy as np

import coterie
from ranks.library import Array, Library, Loop


class Coterie(Library):
    def __init__(self) -> None:
        self.world = coterie.init()
        self.rank, self.size, self.barrier = self.world.rank, self.world.size, self.world.barrier

    def empty(self, count: int, shared: bool) -> Array:
        x: Array = (self.world.empty if shared else np.empty)(count, np.float32)
        return x

    def all_reduce(self, x: Array) -> Loop:
        call = self.world.all_reduce

        def loop(roots: Sequence[int]) -> None:
            for _ in roots:
                call(x, out=x)

        return loop

    def broadcast(self, x: Array) -> Loop:
        call = self.world.broadcast

        def loop(roots: Sequence[int]) -> None:
            for root in roots:
                call(x, root=root, out=x)

        return loop

    def all_gather(self, x: Array, out: Array) -> Loop:
        return _into(self.world.all_gather, x, out)

    def reduce_scatter(self, x: Array, out: Array) -> Loop:
        return _into(self.world.reduce_scatter, x, out)

    def all_to_all(self, x: Array, out: Array) -> Loop:
        return _into(self.world.all_to_all, x, out)


def _into(call: Callable[..., object], x: Array, out: Array) -> Loop:
    def loop(roots: Sequence[int]) -> None:
        for _ in roots:
            call(x, out=out)

    return loop
