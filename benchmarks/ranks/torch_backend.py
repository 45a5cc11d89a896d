"""torch.distributed with the backend "coterie", and a DDP step with any backend."""

import contextlib
import ctypes
import hashlib
import os
import time

import torch
import torch.distributed as dist
from torch import nn

from ranks.with_gloo import Gloo

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _keep_freed_memory() -> None:
    """Otherwise chance decides whether each step's gradients get fresh pages, at 15 ms a step."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    mallopt(_M_MMAP_THRESHOLD, 32 << 20)


def start(backend: str) -> tuple[int, int]:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    os.environ["LOCAL_WORLD_SIZE"] = str(size)  # As under torchrun.
    dist.init_process_group(
        backend, store=dist.FileStore("store", size), rank=rank, world_size=size
    )
    return rank, size


class Backend(Gloo):
    """The very calls that are timed for Gloo."""

    def __init__(self) -> None:
        self.rank, self.size = start("coterie")
        self.barrier = dist.barrier


class Trainer:
    """8 layers of Linear(1024, 1024) and ReLU, with batches of 32."""

    def __init__(self, backend: str, bucket_view: str) -> None:
        _keep_freed_memory()
        rank, _ = start(backend)
        self.models = {sync: self._model(bucket_view == "True") for sync in (True, False)}
        torch.manual_seed(rank)
        self.batch = torch.randn(32, 1024)
        for sync in self.models:
            self.time(sync, steps=3)  # DDP lays its buckets out anew after the first.

    @staticmethod
    def _model(bucket_view: bool) -> nn.Module:
        torch.manual_seed(0)
        layers = [each for _ in range(8) for each in (nn.Linear(1024, 1024), nn.ReLU())]
        return nn.parallel.DistributedDataParallel(
            nn.Sequential(*layers), gradient_as_bucket_view=bucket_view
        )

    def time(self, sync: bool, steps: int) -> float:
        """Return the seconds per step, after one that warms the caches."""
        model = self.models[sync]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with contextlib.nullcontext() if sync else model.no_sync():
            for step in range(steps + 1):
                if step == 1:
                    dist.barrier()
                    began = time.perf_counter()
                optimizer.zero_grad()
                model(self.batch).square().mean().backward()
                optimizer.step()
        return (time.perf_counter() - began) / steps

    def digest(self) -> str:
        """Of the model that is kept in sync."""
        total = hashlib.sha256()
        for parameter in self.models[True].parameters():
            total.update(parameter.detach().numpy())
        return total.hexdigest()
