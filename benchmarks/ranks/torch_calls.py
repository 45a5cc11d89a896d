"""The calls of torch.distributed as programs make them, on two ranks of any backend.

Each case makes one call, and then says what it must have left. In-place reductions take the
maximum, so that any number of them has one result.
"""

import random
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from ranks.torch_backend import start

Check = Callable[[], bool]
Case = Callable[["Calls"], tuple[Callable[[int], object], Check]]
CASES: dict[str, Case] = {}


def case(function: Case) -> Case:
    CASES[function.__name__] = function
    return function


class Calls:
    def __init__(self, backend: str) -> None:
        self.rank, _ = start(backend)
        self.seed = 0

    def choose(self, name: str, nbytes: int) -> None:
        self.case, self.count = CASES[name], nbytes // 4

    def time(self, calls: int) -> float:
        self.seed += 1
        generator = torch.Generator().manual_seed(self.seed)
        self.both = torch.randint(1 << 16, (2, self.count), generator=generator).float()
        self.x, self.calls = self.both[self.rank].clone(), calls
        call, self.check = self.case(self)
        dist.barrier()
        began = time.perf_counter()
        for number in range(calls):
            call(number)
        return (time.perf_counter() - began) / calls

    def count_wrong(self) -> int:
        return int(not self.check())


@case
def all_reduce(c: Calls):
    return lambda _: dist.all_reduce(c.x, dist.ReduceOp.MAX), lambda: c.x.equal(c.both.amax(0))


@case
def all_reduce_new_length(c: Calls):
    lengths = random.Random(c.seed).choices(range(1, c.count + 1), k=c.calls)
    return (
        lambda number: dist.all_reduce(c.x[: lengths[number]], dist.ReduceOp.MAX),
        lambda: c.x[: max(lengths)].equal(c.both.amax(0)[: max(lengths)]),
    )


@case
def all_reduce_async(c: Calls):
    return (
        lambda _: dist.all_reduce(c.x, dist.ReduceOp.MAX, async_op=True).wait(),
        lambda: c.x.equal(c.both.amax(0)),
    )


@case
def all_reduce_functional(c: Calls):
    def call(_: int) -> None:
        c.total = functional.wait_tensor(functional.all_reduce(c.x, "sum", dist.group.WORLD))

    return call, lambda: c.total.equal(c.both.sum(0))


@case
def reduce(c: Calls):
    return (
        lambda number: dist.reduce(c.x, number % 2, dist.ReduceOp.MAX),
        lambda: c.rank != (c.calls - 1) % 2 or c.x.equal(c.both.amax(0)),
    )


@case
def broadcast(c: Calls):
    return lambda number: dist.broadcast(c.x, number % 2), lambda: c.x.equal(c.both[0])


@case
def all_gather_list(c: Calls):
    outs = [torch.zeros_like(c.x) for _ in range(2)]
    return lambda _: dist.all_gather(outs, c.x), lambda: torch.stack(outs).equal(c.both)


@case
def all_gather_tensor(c: Calls):
    out = torch.zeros(2 * c.count)
    return lambda _: dist.all_gather_single(out, c.x), lambda: out.equal(c.both.flatten())


@case
def gather(c: Calls):
    outs = [torch.zeros_like(c.x) for _ in range(2)]
    return (
        lambda number: dist.gather(c.x, outs if number % 2 == c.rank else None, number % 2),
        lambda: c.rank >= c.calls or torch.stack(outs).equal(c.both),
    )


@case
def scatter(c: Calls):
    blocks, out = list(c.both), torch.zeros_like(c.x)
    return (
        lambda number: dist.scatter(out, blocks if number % 2 == c.rank else None, number % 2),
        lambda: out.equal(c.x),
    )


@case
def reduce_scatter_list(c: Calls):
    blocks, out = list(c.x.chunk(2)), torch.zeros(c.count // 2)
    return (
        lambda _: dist.reduce_scatter(out, blocks),
        lambda: out.equal(c.both.sum(0).chunk(2)[c.rank]),
    )


@case
def reduce_scatter_tensor(c: Calls):
    out = torch.zeros(c.count // 2)
    return (
        lambda _: dist.reduce_scatter_single(out, c.x),
        lambda: out.equal(c.both.sum(0).chunk(2)[c.rank]),
    )


@case
def all_to_all_single(c: Calls):
    out = torch.zeros_like(c.x)
    return (
        lambda _: dist.all_to_all_single(out, c.x),
        lambda: out.equal(c.both.chunk(2, 1)[c.rank].flatten()),
    )


@case
def send_recv(c: Calls):
    out, other = torch.zeros_like(c.x), 1 - c.rank

    def call(_: int) -> None:
        if c.rank == 0:
            dist.send(c.x, other), dist.recv(out, other)
        else:
            dist.recv(out, other), dist.send(c.x, other)

    return call, lambda: out.equal(c.both[other])


@case
def barrier(c: Calls):
    def holds_back() -> bool:
        """Rank 1 comes late to one more."""
        time.sleep(0.002 * c.rank)
        times = torch.tensor([time.monotonic(), 0.0], dtype=torch.float64)
        dist.barrier()
        times[1] = -time.monotonic()
        dist.all_reduce(times, dist.ReduceOp.MAX)
        return bool(times[0] <= -times[1])

    return lambda _: dist.barrier(), holds_back
