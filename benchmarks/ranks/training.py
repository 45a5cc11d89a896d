"""Training steps with coterie.train, and the same with torch's own tools over Gloo."""

import os
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import coterie
from coterie.train import GradientSync, LossScaler, ShardedOptimizer, clip_by_global_norm

LAYERS, WIDTH, BATCH = 8, 1024, 32

Step = Callable[[], object]


def _model() -> torch.nn.Module:
    torch.manual_seed(0)
    pairs = [(torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU()) for _ in range(LAYERS)]
    return torch.nn.Sequential(*(layer for pair in pairs for layer in pair))


class Training:
    def __init__(self) -> None:
        self.world = world = coterie.init()
        cores = sorted(os.sched_getaffinity(0))
        store = dist.FileStore("gloo-store", world.size)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=store, rank=world.rank, world_size=world.size)
        os.sched_setaffinity(0, [cores[world.rank % len(cores)]])
        self.inputs = torch.randn(BATCH, WIDTH, generator=torch.manual_seed(world.rank))
        self.models: dict[str, torch.nn.Module] = {}
        self.steps: dict[str, Step] = {}

    def time(self, case: str, calls: int) -> float:
        if case not in self.steps:
            self.models[case] = _model()
            self.steps[case] = getattr(self, case)(self.models[case])
        self.world.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            self.steps[case]()
        return (time.perf_counter() - start) / calls

    def agree(self, ours: str, theirs: str) -> bool:
        """Whether two cases that ran equally often have the same parameters and gradients."""
        pairs = zip(self.models[ours].parameters(), self.models[theirs].parameters(), strict=True)
        return all(
            torch.allclose(a, b, 1e-4, 1e-7)
            and (a.grad is None or torch.allclose(a.grad, b.grad, 1e-2, 1e-12))
            for a, b in pairs
        )

    def _backward(self, model: torch.nn.Module) -> None:
        model.zero_grad()
        model(self.inputs).square().mean().backward()

    def _with_optimizer(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Step:
        return lambda: (self._backward(model), optimizer.step(), optimizer.zero_grad())

    def alone(self, model: torch.nn.Module) -> Step:
        return lambda: self._backward(model)

    def sync(self, model: torch.nn.Module) -> Step:
        sync = GradientSync.attach(self.world, model)
        return lambda: (self._backward(model), sync.wait())

    def ddp(self, model: torch.nn.Module) -> Step:
        return self.alone(DistributedDataParallel(model, gradient_as_bucket_view=True))

    def sharded(self, model: torch.nn.Module, replicas: int = 1) -> Step:
        arguments = self.world, model.parameters(), torch.optim.Adam
        optimizer = ShardedOptimizer(*arguments, replicas=replicas, fused=True)
        return self._with_optimizer(model, optimizer)

    def replicated(self, model: torch.nn.Module) -> Step:
        return self.sharded(model, replicas=2)

    def zero(self, model: torch.nn.Module) -> Step:
        ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, fused=True)
        return self._with_optimizer(ddp, optimizer)

    def unscale(self, model: torch.nn.Module) -> Step:
        self._backward(model)
        scaler = LossScaler(self.world, 1.01)
        return lambda: scaler.unscale(model.parameters())

    def torch_unscale(self, model: torch.nn.Module) -> Step:
        self._backward(model)
        scaler, optimizer = torch.amp.GradScaler("cpu", 1.01), torch.optim.SGD(model.parameters())
        scaler.scale(torch.ones(()))  # Until then it has no scale.
        return lambda: (scaler.unscale_(optimizer), scaler.update())

    def clip(self, model: torch.nn.Module, clip: Callable[..., object] | None = None) -> Step:
        """The limit falls, so that every call has to scale."""
        self._backward(model)
        for param in model.parameters():
            param.grad *= 1e6
        limits = (0.99**call for call in range(1 << 30))
        return lambda: (clip or clip_by_global_norm)(model.parameters(), next(limits))

    def torch_clip(self, model: torch.nn.Module) -> Step:
        return self.clip(model, torch.nn.utils.clip_grad_norm_)
