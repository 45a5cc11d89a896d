"""Gloo, through torch.distributed."""

import atexit
import os
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from ranks.library import Array, Library, Loop


class Gloo(Library):
    def __init__(self) -> None:
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        store = dist.FileStore("gloo-store", self.size)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size)
        atexit.register(dist.destroy_process_group)
        self.barrier = dist.barrier

    def all_reduce(self, x: Array) -> Loop:
        call, tensor = dist.all_reduce, torch.from_numpy(x)

        def loop(roots: Sequence[int]) -> None:
            for _ in roots:
                call(tensor)

        return loop

    def broadcast(self, x: Array) -> Loop:
        call, tensor = dist.broadcast, torch.from_numpy(x)

        def loop(roots: Sequence[int]) -> None:
            for root in roots:
                call(tensor, root)

        return loop

    def all_gather(self, x: Array, out: Array) -> Loop:
        return _into(dist.all_gather_single, x, out)

    def reduce_scatter(self, x: Array, out: Array) -> Loop:
        return _into(dist.reduce_scatter_single, x, out)

    def all_to_all(self, x: Array, out: Array) -> Loop:
        return _into(dist.all_to_all_single, x, out)


def _into(call: Callable[..., object], x: Array, out: Array) -> Loop:
    source, result = torch.from_numpy(x), torch.from_numpy(out)

    def loop(roots: Sequence[int]) -> None:
        for _ in roots:
            call(result, source)

    return loop
