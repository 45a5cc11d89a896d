"""Each collective against the same function of all ranks' inputs in one process."""

import itertools
import sys

import torch
from torch.testing import assert_close

import coterie.torch as ct

SERIAL = {
    "sum": lambda xs: torch.stack(xs).sum(0),
    "avg": lambda xs: torch.stack(xs).mean(0),
    "prod": lambda xs: torch.stack(xs).prod(0),
    "min": lambda xs: torch.stack(xs).amin(0),
    "max": lambda xs: torch.stack(xs).amax(0),
}


def groups(world):
    """All three ranks, two that share memory, and one alone."""
    return [world, world.split(world.rank % 2)]


def random(shapes, dtype=torch.float64):
    """A list of tensors for each rank, the same in all processes."""
    torch.manual_seed(0)
    return [[torch.randn(shape, dtype=dtype) for shape in own] for own in shapes]


def dot(xs, ys):
    return sum(((x.conj() * y).real.sum() for x, y in zip(xs, ys, strict=True)), torch.zeros(()))


def cubes(ys, weights):
    return dot([y * y * y for y in ys], weights)


def compare(group, parallel, serial, inputs, linear=True):
    """`parallel` maps this rank's inputs to its results, and `serial` does so for all ranks."""
    rank = group.rank
    everyone = [[x.clone().requires_grad_() for x in own] for own in inputs]
    xs = [x.clone().requires_grad_() for x in inputs[rank]]
    expected, ys = serial(everyone), parallel(*xs)
    assert_close(list(ys), list(expected[rank]))
    weights = [[torch.randn_like(y.contiguous()) for y in own] for own in expected]
    directions = [[torch.randn_like(x) for x in own] for own in inputs]

    if linear:
        adjoint = torch.autograd.grad(ys, xs, weights[rank], retain_graph=True)
        left, right = dot(ys, weights[rank]).item(), dot(xs, adjoint).item()
        assert_close(group.all_reduce(left), group.all_reduce(right))

    flat = list(itertools.chain(*everyone))
    start = sum(map(len, inputs[:rank]))
    whole, part = sum(map(cubes, expected, weights)), cubes(ys, weights[rank])
    for _order in range(3):
        wanted = torch.autograd.grad(whole, flat, create_graph=True, materialize_grads=True)
        got = torch.autograd.grad(part, xs, create_graph=True)
        assert_close(got, wanted[start : start + len(xs)])
        whole, part = dot(wanted, itertools.chain(*directions)), dot(got, directions[rank])


def compare_one(group, parallel, serial, inputs, linear=True):
    """The same, with one tensor in and one out on each rank."""

    def listed(everyone):
        return [[y] for y in serial([own[0] for own in everyone])]

    compare(group, lambda x: [parallel(x)], listed, inputs, linear)


def reductions(group, op, inputs):
    counts = [[5], [5, 0], [1, 0, 4]][group.size - 1]
    reduce = SERIAL[op]
    for parallel, serial in [
        (lambda x: ct.all_reduce(group, x, op), lambda xs: [reduce(xs)] * group.size),
        (
            lambda x: ct.reduce_scatter(group, x, op),
            lambda xs: reduce(xs).tensor_split(group.size),
        ),
        (
            lambda x: ct.reduce_scatter(group, x, op, counts=counts),
            lambda xs: reduce(xs).split(counts),
        ),
    ]:
        compare_one(group, parallel, serial, inputs, op in ("sum", "avg"))
    assert "torch._dynamo" not in sys.modules  # It takes seconds to import.


def check_reductions(world):
    for group, op in itertools.product(groups(world), SERIAL):
        reductions(group, op, random([[(5, 2)]] * group.size))


def check_reductions_with_ties_and_zeros(world):
    inputs = [[x.round() for x in own] for own in random([[(5, 12)]] * world.size)]
    zeros = sum(own[0] == 0 for own in inputs)
    assert set(zeros.flatten().tolist()) == {0, 1, 2, 3}
    for op in ["prod", "min", "max"]:
        reductions(world, op, inputs)


def check_complex_reductions(world):
    for op in ["sum", "avg", "prod"]:
        reductions(world, op, random([[(5,)]] * world.size, torch.complex128))


def check_a_product_that_underflows(world):
    x = torch.tensor([1e-30, 1e-30, 1.0][world.rank], requires_grad=True)
    ct.all_reduce(world, x, "prod").backward()
    assert_close(x.grad, torch.tensor([3e-30, 3e-30, 0][world.rank] * 1.0), atol=0, rtol=1e-6)


def check_all_gather(world):
    for group, axis in itertools.product(groups(world), [0, 1, -1]):
        shapes = [[2, 3, 4] for _ in range(group.size)]
        for shape, length in zip(shapes, [3, 0, 1], strict=False):
            shape[axis] = length
        compare_one(
            group,
            lambda x, group=group, axis=axis: ct.all_gather(group, x, axis=axis),
            lambda xs, axis=axis: [torch.cat(xs, axis)] * len(xs),
            random([[shape] for shape in shapes]),
        )
    scalars = random([[()]] * 3)
    compare_one(world, lambda x: ct.all_gather(world, x), lambda xs: [torch.stack(xs)] * 3, scalars)


def check_broadcast(world):
    for group in groups(world):
        for root in range(group.size):
            compare_one(
                group,
                lambda x, group=group, root=root: ct.broadcast(group, x, root=root),
                lambda xs, root=root: [xs[root]] * len(xs),
                random([[(2, 3)]] * group.size),
            )


def all_to_all(group, shapes, counts, split, concat):
    def serial(xs):
        cuts = [
            x.tensor_split(len(xs), split) if rows is None else x.split(rows, split)
            for x, rows in zip(xs, counts, strict=True)
        ]
        return [torch.cat(blocks, concat) for blocks in zip(*cuts, strict=True)]

    def parallel(x):
        rows = counts[group.rank]
        return ct.all_to_all(group, x, counts=rows, split_axis=split, concat_axis=concat)

    compare_one(group, parallel, serial, random([[shape] for shape in shapes]))


def check_all_to_all(world):
    uneven = [[1, 0, 3], [0, 0, 0], [2, 0, 5]]
    all_to_all(world, [(4, 2), (0, 2), (7, 2)], uneven, 0, 0)
    all_to_all(world, [(2, 4), (2, 0), (2, 7)], uneven, -1, 1)
    all_to_all(world, [(4, 2), (1, 2), (7, 2)], [None] * 3, 0, 0)
    all_to_all(world, [(2, 3, 5), (0, 3, 5), (4, 3, 5)], [None] * 3, 2, 0)
    all_to_all(world, [(5, 3, 1), (5, 3, 2), (5, 3, 3)], [[4, 0, 1]] * 3, 0, -1)
    _, counts = ct.all_to_all(world, torch.ones(3 * world.rank), return_counts=True)
    assert counts == [0, 1, 2]


def check_all_to_all_of_lists(world):
    for group in groups(world):
        ranks = range(group.size)
        compare(
            group,
            lambda *xs, group=group: ct.all_to_all(group, xs),
            lambda everyone: list(zip(*everyone, strict=True)),
            random([[(src, dst + 1) for dst in ranks] for src in ranks]),
        )


def check_exchange(world):
    targets, sources = [[2, 1, 0], [2], [0]], [[2, 0], [0], [1, 0]]

    def parallel(*xs):
        sent = dict(zip(targets[world.rank], xs, strict=True))
        arrived = ct.exchange(world, sent, iter(sources[world.rank]))
        assert list(arrived) == sources[world.rank]
        return list(arrived.values())

    def serial(everyone):
        return [
            [everyone[src][targets[src].index(dst)] for src in sources[dst]] for dst in range(3)
        ]

    compare(world, parallel, serial, random([[(2,), (), (3, 1)], [(0, 2)], [(4,)]]))


def check_integers_travel_beside_floats(world):
    x = torch.ones(2, requires_grad=True)
    after, before = (world.rank + 1) % 3, (world.rank - 1) % 3
    got = ct.exchange(world, {after: x, before: torch.arange(3)}, [before, after])
    assert got[after].tolist() == [0, 1, 2]
    (got[before].sum() * world.rank).backward()
    assert x.grad.tolist() == [after] * 2

    x.grad = None
    got = ct.all_to_all(world, [x if dst == after else torch.arange(3) for dst in range(3)])
    (got[before].sum() * world.rank).backward()
    assert x.grad.tolist() == [after] * 2


def check_copy_to_and_reduce_from(world):
    """A two-layer network whose hidden units are divided, to the second derivative."""
    (whole,) = random([[(4, 3), (3, 7), (7, 3)]])
    x, up, down = (each.requires_grad_() for each in whole)
    own = torch.arange(7).tensor_split(3)[world.rank]
    parts = [each.detach().requires_grad_() for each in (x, up[:, own], down[own])]
    serial = ((x @ up).tanh() @ down + x).pow(3).sum()
    hidden = (ct.copy_to(world, parts[0]) @ parts[1]).tanh()
    parallel = (ct.reduce_from(world, hidden @ parts[2]) + parts[0]).pow(3).sum()
    for _order in range(2):
        assert_close(parallel, serial)
        wanted = torch.autograd.grad(serial, whole, create_graph=True)
        got = torch.autograd.grad(parallel, parts, create_graph=True)
        assert_close(got, (wanted[0], wanted[1][:, own], wanted[2][own]))
        serial = dot(wanted, wanted)
        parallel = dot(got[:1], got[:1]) + ct.reduce_from(world, dot(got[1:], got[1:]))
