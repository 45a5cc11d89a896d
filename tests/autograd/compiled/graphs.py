"""torch.compile, make_fx and opcheck, on two ranks."""

import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import coterie
import coterie.torch as ct


def differentiable(group, x, labels):
    """Every function of coterie.torch, on an x with an even number of rows and 4 columns."""
    other = 1 - group.rank
    ct.all_reduce(group, x * 3)  # Its result is not used.
    y = ct.all_reduce(group, x.sin()) + ct.all_reduce(group, x, "max") * ct.all_reduce(
        group, x, "prod"
    )
    y = ct.all_gather(group, ct.reduce_scatter(group, y, coterie.ReduceOp.AVG).cos())
    y = y + ct.broadcast(group, x, root=1) + ct.all_to_all(group, x)
    y = y + ct.all_to_all(group, x, split_axis=1).reshape(-1, 4)
    y = y + ct.exchange(group, {other: y * x}, [other])[other] + ct.all_to_all(group, [x, y])[other]
    y = ct.copy_to(group, ct.reduce_from(group, y)) * x
    narrower = y[:, : 3 + group.rank]
    return ct.vocab_parallel_cross_entropy(group, narrower, labels, label_smoothing=0.1)


def plain(group, x):
    """Every call of a Group that a graph can hold."""
    rank, other = group.rank, 1 - group.rank
    group.barrier()
    group.send(x * 2, other, tag=3)
    results = [
        group.recv(other, tag=3, out=torch.empty_like(x)),
        group.all_reduce(x, "max"),
        group.all_reduce(y := x + 1, out=y),
        y,
        *group.all_reduce_many([x, x[0].long()]),
        group.reduce(x, root=1),
        group.reduce_scatter(x),
        group.scan(x, exclusive=True),
        group.all_gather(x, axis=-1),
        group.all_gather(x[: 1 + rank], counts=[1, 2]),
        group.gather(x),
        group.scatter(x),
        group.broadcast(x if rank else None, root=1, out=torch.empty_like(x)),
        group.all_to_all(x),
        *group.all_to_all([x, -x]),
        group.shift(x),
        group.exchange({other: x}, [other])[other],
    ]
    return [each for each in results if each is not None]


def inputs(group, rows, seed=0):
    torch.manual_seed(seed)
    xs, labels = torch.randn(2, rows, 4), torch.randint(7, (rows,))
    return xs[group.rank].clone().requires_grad_(), labels


def outcome(group, function, x, *rest):
    """Its result, its gradient, and the number of calls that it makes."""

    def count():
        return sum(each["calls"] for each in group.stats()["calls"].values())

    before, result = count(), function(x, *rest)
    gradient = torch.autograd.grad(result, x) if x.requires_grad else None
    return result, gradient, count() - before


def compiled(function, backend="aot_eager", **options):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, **options), counter


def check_one_graph_with_inductor_and_dynamic_shapes(world):
    def both(x, labels):
        return differentiable(world, x, labels) + sum(y.sum() for y in plain(world, x.detach()))

    function, counter = compiled(both, "inductor", fullgraph=True, dynamic=True)
    for seed, rows in enumerate([6, 6, 10]):
        given = inputs(world, rows, seed)
        assert_close(
            outcome(world, function, *given), outcome(world, both, *given), rtol=1e-4, atol=1e-4
        )
    assert counter.frame_count == 1


def check_a_compiled_rank_beside_an_eager_one(world):
    eager = functools.partial(differentiable, world)
    function = compiled(eager, fullgraph=True)[0] if world.rank else eager
    given = inputs(world, 2)
    assert_close(outcome(world, function, *given), outcome(world, eager, *given))


def check_make_fx(world):
    eager = functools.partial(differentiable, world)
    for mode in ("real", "fake", "symbolic"):
        graph = make_fx(lambda x, labels: eager(x, labels), tracing_mode=mode)(*inputs(world, 6))
        graph.graph.eliminate_dead_code()
        graph.recompile()
        given = inputs(world, 6, 1)
        assert_close(outcome(world, graph, *given), outcome(world, eager, *given))
        graph = make_fx(lambda x: plain(world, x), tracing_mode=mode)(given[0].detach())
        x = inputs(world, 6, 2)[0].detach()
        assert_close(graph(x), plain(world, x))


def check_torch_func_in_a_graph(world):
    def transformed(x):
        def f(x):
            return ct.all_gather(world, ct.all_reduce(world, x.sin())).cos().sum()

        return torch.func.vmap(torch.func.grad(f))(x), torch.func.jvp(f, (x,), (x,))

    x = inputs(world, 2)[0].detach()
    assert_close(compiled(transformed, fullgraph=True)[0](x), transformed(x))


def check_opcheck(world):
    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "coterie":
                seen.setdefault(operator, args)
            return operator(*args, **kwargs or {})

    seen = {}
    x, labels = inputs(world, 2)
    graph = make_fx(lambda x: torch.autograd.grad(differentiable(world, x, labels), x))(x)
    with Calls():
        graph(x), make_fx(lambda x: plain(world, x))(x.detach())
    names = {operator._opname for operator in seen}
    assert names == {name for name in dir(torch.ops.coterie) if not name.startswith("_")} - {"name"}
    for operator, args in seen.items():
        # Each run of a send leaves a message for a run of the receive.
        has_derivatives = "stamp" in [each.name for each in operator._schema.arguments[1:2]]
        first = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda x, wanted=has_derivatives: x.detach().requires_grad_(wanted),
            args[0],
        )
        torch.library.opcheck(operator, (first, *args[1:]))


def check_a_module_that_gathers_its_own_tensor(world):
    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.x = torch.zeros(2)

        def forward(self):
            return world.all_gather(self.x)

    module = Module()
    function, counter = compiled(module, fullgraph=True)
    for step in range(3):
        module.x.fill_(step + world.rank)
        assert function().tolist() == [step, step, step + 1, step + 1]
    assert counter.frame_count == 1


def check_uneven_lengths_break_the_graph_or_raise(world):
    def gathers(x):
        joined = ct.all_gather(world, x * 2).sin() + world.all_gather(x.detach())
        return ct.all_reduce(world, joined).sum() + world.all_reduce(1.0)

    x = torch.ones(1 + world.rank, requires_grad=True)
    assert_close(outcome(world, compiled(gathers)[0], x), outcome(world, gathers, x))
    for call in (ct.all_gather, lambda group, x: group.all_gather(x), ct.all_to_all):
        function, _ = compiled(lambda x, call=call: call(world, x.repeat(2)) + 1, fullgraph=True)
        with pytest.raises(coterie.MismatchError, match="unless counts= gives them"):
            function(x.detach())
    function, _ = compiled(lambda x: ct.all_gather(world, x, counts=[1, 2]).sum(), fullgraph=True)
    assert outcome(world, function, x)[1][0].tolist() == [2] * len(x)


def check_what_fits_needs_no_fullgraph(world):
    def step(x):
        return ct.all_reduce(world, x * 2).sin().sum() + world.all_reduce(x.detach() + 1).sum()

    function, counter = compiled(step)
    x = inputs(world, 2)[0]
    assert_close(outcome(world, function, x), outcome(world, step, x))
    assert counter.frame_count == 1


def check_a_gradient_on_one_rank_only(world):
    def step(x):
        return ct.all_reduce(world, x * 2).sum()

    x = torch.ones(2, requires_grad=world.rank == 1)
    compiled(step)[0](x).backward()
    assert world.rank == 0 or x.grad.tolist() == [4, 4]
    with pytest.raises(coterie.MismatchError, match="requires grad only on rank 1"):
        compiled(step, fullgraph=True)[0](x)


def check_backward_passes_of_different_runs_never_meet(world):
    function, _ = compiled(lambda x: ct.all_reduce(world, x).sum(), fullgraph=True)
    losses = [function(torch.ones(2, requires_grad=True)) for _ in range(2)]
    with pytest.raises(coterie.MismatchError, match="different calls"):
        losses[world.rank].backward()


def check_what_no_graph_can_hold_raises(world):
    window, x = world.window(world.zeros(2)), torch.ones(2)
    for call in [
        lambda: world.all_reduce(1.0),
        lambda: world.all_gather_object(1),
        lambda: world.all_reduce(x, async_op=True),
        lambda: world.broadcast(None, root=1 - world.rank),
        lambda: world.recv(1 - world.rank),
        lambda: window.put(1.0, 0),
    ]:

        def step(x, call=call):
            call()
            return x + 1

        with pytest.raises(coterie.CoterieError, match="can't be part of a graph"):
            make_fx(lambda x: step(x))(x)
        with pytest.raises(torch._dynamo.exc.Unsupported, match="can't be part of a graph"):
            compiled(step, fullgraph=True)[0](x)
    window.close()


def check_checkpointing(world):
    eager, given = functools.partial(differentiable, world), inputs(world, 2)
    expected = outcome(world, eager, *given)[:2]
    saving = functools.partial(checkpoint, eager, use_reentrant=False)
    for function in (saving, compiled(lambda *given: saving(*given))[0]):
        assert_close(outcome(world, function, *given)[:2], expected)
    checkpoint(eager, *given, use_reentrant=True).backward()
    assert_close(given[0].grad, expected[1][0])


def check_a_graph_follows_its_group(world):
    function, _ = compiled(lambda group, x: group.all_reduce(x), fullgraph=True)
    assert [function(g, torch.ones(())).item() for g in (world, world.split(world.rank))] == [2, 1]
