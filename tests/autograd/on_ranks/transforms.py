"""torch.func, forward mode, and the tracers that need no compiler."""

import pytest
import torch
from torch import func
from torch.testing import assert_close

import coterie
import coterie.torch as ct


def pairs(group):
    """Each call on this rank's input, and the same on the stack of all ranks' inputs."""
    rank, size, labels = group.rank, group.size, torch.tensor([0, 5, -100])
    after, before = (rank + 1) % size, (rank - 1) % size
    for op, name in {"sum": "sum", "avg": "mean", "prod": "prod", "max": "amax"}.items():

        def reduce(xs, name=name):
            return getattr(torch, name)(xs, 0)

        yield lambda x, op=op: ct.all_reduce(group, x, op), lambda xs, _, f=reduce: f(xs)
        yield lambda x, op=op: ct.reduce_scatter(group, x, op), lambda xs, r, f=reduce: f(xs)[[r]]
    yield lambda x: ct.all_gather(group, x, axis=1), lambda xs, _: torch.cat([*xs], 1)
    yield lambda x: ct.all_gather(group, x.sum()), lambda xs, _: xs.sum((1, 2))
    yield lambda x: ct.broadcast(group, x, root=1), lambda xs, _: xs[1]
    yield lambda x: ct.all_to_all(group, x), lambda xs, r: xs[:, r]
    yield lambda x: ct.all_to_all(group, x, concat_axis=1), lambda xs, r: xs[:, r].reshape(1, -1)
    yield lambda x: torch.stack(ct.all_to_all(group, list(x))), lambda xs, r: xs[:, r]
    yield lambda x: ct.exchange(group, {after: x}, [before])[before], lambda xs, r: xs[r - 1]

    def loss(x):
        return ct.copy_to(group, ct.vocab_parallel_cross_entropy(group, x, labels, **smoothing))

    smoothing = {"label_smoothing": 0.1}
    entropy = torch.nn.functional.cross_entropy
    yield loss, lambda xs, _: entropy(torch.cat([*xs], 1), labels, **smoothing)
    yield lambda x: ct.copy_to(group, ct.reduce_from(group, x)), lambda xs, _: xs.sum(0)


def cases(group):
    torch.manual_seed(0)
    xs, directions = torch.randn(2, group.size, 3, 2, dtype=torch.float64)
    for parallel, serial in pairs(group):
        yield parallel, serial, xs, directions


def check_grad_and_jvp(world):
    rank = world.rank
    for parallel, serial, xs, directions in cases(world):

        def own(x, parallel=parallel):
            return parallel(x).sin().sum()

        def total(xs, serial=serial):
            return sum(serial(xs, each).sin().sum() for each in range(world.size))

        assert_close(func.grad(own)(xs[rank]), func.grad(total)(xs)[rank])
        wanted = func.jvp(lambda xs, f=serial: f(xs, rank), (xs,), (directions,))
        assert_close(func.jvp(parallel, (xs[rank],), (directions[rank],)), wanted)
        with torch.autograd.forward_ad.dual_level():
            dual = parallel(torch.autograd.forward_ad.make_dual(xs[rank], directions[rank]))
            assert_close(tuple(torch.autograd.forward_ad.unpack_dual(dual)), wanted)

        def twice(f, x, direction):
            return func.jvp(lambda x: func.jvp(f, (x,), (direction,))[1], (x,), (direction,))[1]

        wanted = twice(lambda xs, f=serial: f(xs.sin(), rank), xs, directions)
        assert_close(twice(lambda x, f=parallel: f(x.sin()), xs[rank], directions[rank]), wanted)
        wanted = func.jvp(func.grad(total), (xs,), (directions,))[1][rank]
        assert_close(func.jvp(func.grad(own), (xs[rank],), (directions[rank],))[1], wanted)


def check_vmap(world):
    for parallel, _, xs, directions in cases(world):
        batch = torch.stack([xs[world.rank], directions[world.rank]], 1)
        for f in (parallel, func.grad(lambda x, f=parallel: f(x).sin().sum())):
            assert_close(func.vmap(f, 1)(batch), torch.stack([f(x) for x in batch.unbind(1)]))


def check_a_forward_derivative_on_one_rank_meets_no_other_call(world):
    x = torch.ones(2)
    with pytest.raises(coterie.MismatchError, match="forward derivative"), torch.no_grad():
        with torch.autograd.forward_ad.dual_level():
            ct.all_reduce(world, x if world.rank else torch.autograd.forward_ad.make_dual(x, x))
        ct.all_reduce(world, x)


def check_jit_trace(world):
    def step(x):
        world.all_reduce(x.detach().sum())  # Its result is not used.
        world.barrier()
        return ct.all_gather(world, x * world.all_reduce(x.detach().sum()))

    traced = torch.jit.trace(step, torch.ones(2, requires_grad=True), check_trace=False)
    for length in (2, 1 + world.rank, 4):
        x = torch.full((length,), 2.0, requires_grad=True)
        before = world.stats()["calls"]["barrier"]["calls"]
        result = traced(x)
        assert world.stats()["calls"]["barrier"]["calls"] == before + 1
        expected = step(x)
        assert_close(result, expected)
        assert_close(*(torch.autograd.grad(each.sum(), x) for each in (result, expected)))
    with pytest.raises(coterie.CoterieError, match="can't be part of a graph"):
        torch.jit.trace(lambda x: x + world.all_reduce(1.0), x, check_trace=False)
