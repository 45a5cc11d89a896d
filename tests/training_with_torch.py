"""Checks of what training must get right or refuse, for the one job that has imported torch."""

import copy
import os

import pytest

import coterie
from coterie._elastic.snapshot import Snapshot
from coterie.train import GradientSync, ShardedOptimizer


def two_layers(torch):
    torch.manual_seed(0)
    frozen = torch.nn.Linear(3, 3).requires_grad_(False)
    return torch.nn.Sequential(frozen, torch.nn.Linear(3, 2)).double()


def backward(torch, net, ranks):
    net(torch.tensor([[1.0 + rank, 2, 3] for rank in ranks]).double()).square().mean().backward()


def a_changed_module_is_followed(torch, world):
    def new_layer():
        torch.manual_seed(1)
        return torch.nn.Linear(2, 2).double()

    for change in [
        lambda net: net[0].requires_grad_(True),
        lambda net: net.load_state_dict(copy.deepcopy(net.state_dict()), assign=True),
        lambda net: net.append(new_layer()),
        lambda net: torch.nn.utils.parametrizations.weight_norm(net[1]),
    ]:
        net, twin = two_layers(torch), two_layers(torch)
        with GradientSync.attach(world, net, accumulation_steps=2) as sync:
            for step in range(3):
                for each in (net, twin):
                    each.zero_grad()
                    if step == 1:
                        change(each)
                for _ in range(2):
                    backward(torch, net, [world.rank])
                    backward(torch, twin, range(world.size))
                    sync.wait()
                found, expected = ([p.grad for p in each.parameters()] for each in (net, twin))
                torch.testing.assert_close(found, expected)
            world.barrier()


def a_module_that_differs_is_refused(torch, world):
    def doubled(net):
        return {name: 2 * x for name, x in net.state_dict().items()}

    for steps_before, change in [
        (0, lambda net: net[1].bias.detach().add_(world.rank)),
        (1, lambda net: world.rank or net.load_state_dict(doubled(net))),
        (1, lambda net: world.rank or net.load_state_dict(doubled(net), assign=True)),
        (1, lambda net: setattr(net[1].bias, "data", net[1].bias.data + world.rank)),
        (
            1,
            lambda net: (
                torch.manual_seed(world.rank) and net.append(torch.nn.Linear(2, 2).double())
            ),
        ),
    ]:
        net = two_layers(torch)
        with GradientSync.attach(world, net) as sync:
            for _ in range(steps_before):
                backward(torch, net, [world.rank])
                sync.wait()
            if world.rank == 0 and steps_before:  # Writing the same values is no difference.
                net.load_state_dict(net.state_dict())
            for _ in range(steps_before):
                sync.wait()
            change(net)
            backward(torch, net, [world.rank])
            with pytest.raises(coterie.MismatchError, match="attach again"):
                sync.wait()
            world.barrier()


def kept_gradients_stay(torch, world):
    net, kept, addresses = two_layers(torch), [], set()
    with GradientSync.attach(world, net) as sync:
        for step in range(8):
            net.zero_grad()
            backward(torch, net, [step])
            sync.wait()
            if step < 3:
                addresses.add(net[1].bias.grad.data_ptr())
            else:
                kept.append((net[1].bias.grad.detach()[:1], net[1].bias.grad[0].item()))
        world.barrier()
    assert len(addresses) == 1
    assert all(view.item() == value for view, value in kept)


def optimizers_are_tried(torch, world):
    def following(direction):
        class Custom(torch.optim.Optimizer):
            def __init__(self, params, lr=1.0):
                super().__init__(params, {"lr": lr})

            def step(self):
                params = [p for group in self.param_groups for p in group["params"]]
                for p in params:
                    p.sub_(direction(p, self.state[p], params))

        return Custom

    def delayed(p, state, _):
        last, state["last"] = state.get("last", 0), p.grad
        return last

    for direction in [
        lambda p, *_: p.grad * p.norm() / p.grad.norm(),
        lambda p, *_: p.grad * p.norm() if p.ndim > 1 else p.grad,
        lambda p, *_: p.grad + (p.ndim > 1) * 0.01 * p,
        lambda p, _, every: p.grad / sum(q.grad.square().sum() for q in every),
    ]:
        with pytest.raises(TypeError, match="Custom doesn't treat each element"):
            ShardedOptimizer(world, two_layers(torch).parameters(), following(direction))
    for cls in (torch.optim.Adadelta, torch.optim.Adamax, torch.optim.RAdam):
        ShardedOptimizer(world, two_layers(torch).parameters(), cls)
    x = torch.zeros(4)
    optimizer = ShardedOptimizer(world, [x], following(delayed))
    for value in (1.0, 10.0):
        optimizer.step([torch.full((4,), value)])
    assert x.tolist() == [-1] * 4


def damaged_states_are_refused(torch, world):
    x = torch.zeros(4, dtype=torch.bfloat16)
    optimizer = ShardedOptimizer(world, [x], torch.optim.Adam, lr=torch.tensor(0.1))
    optimizer.step([torch.ones_like(x)])
    good = optimizer.state_dict()
    optimizer.load_state_dict(good)
    del good["params"][0]["checksum"], good["param_groups"][0]["decoupled_weight_decay"]
    for options, entries in [
        ({"lr": -1.0}, {}),
        ({"lr": torch.tensor(torch.nan)}, {}),
        ({"betas": (0.9,)}, {}),
        ({"betas": (0.9, 1.5)}, {}),
        ({"maximize": "no"}, {}),
        ({"amsgrad": True}, {}),
        ({}, {"step": 1}),
        ({}, {"step": torch.tensor(-5.0)}),
        ({}, {"exp_avg": torch.ones(4, dtype=torch.float64)}),
        ({}, {"exp_avg_sq": torch.tensor([1.0, 1, -1, 1])}),
    ]:
        state = copy.deepcopy(good)
        state["param_groups"][0] |= options
        state["params"][0]["state"] |= entries
        with pytest.raises(ValueError, match="damaged"):
            optimizer.load_state_dict(state)
    optimizer.load_state_dict(good)
    assert optimizer.step([torch.ones_like(x)])


def a_snapshot_keeps_gradients(torch, world):
    net, extra = two_layers(torch), torch.ones(1, requires_grad=True)
    backward(torch, net, [0])
    grad = net[1].bias.grad
    before, rng = grad.clone(), torch.Generator()
    snapshot = Snapshot({"net": net, "extra": extra, "rng": rng})
    drawn = torch.rand(1, generator=rng)
    backward(torch, net, [1])
    extra.sum().backward()
    snapshot.restore()
    assert net[1].bias.grad is grad and torch.equal(grad, before) and extra.grad is None
    assert torch.rand(1, generator=rng) == drawn


def a_repeated_step_counts_its_gradients_once(torch, world):
    """This one ends a rank, so it comes last."""
    layers = [torch.nn.Linear(1, 1, bias=False) for _ in range(5)]
    for layer in layers:
        torch.nn.init.zeros_(layer.weight)
    sharded = ShardedOptimizer(world, layers[4].parameters(), torch.optim.SGD, replicas=2, lr=1)
    state = {
        "step": 0,
        "module": layers[0],
        "state_dict": layers[1].state_dict(),
        "parameters": list(layers[2].parameters()),
        "optimizer": torch.optim.SGD(layers[3].parameters()),
        "its weight": layers[3].weight.detach(),
    }

    def step(group, state):
        sum(layer(torch.ones(1)) for layer in layers).backward()
        if (state["step"], world.rank) == (2, 1):
            os._exit(0)
        for layer in layers[:4]:
            layer.weight.detach().sub_(layer.weight.grad)
        sharded.step()
        if state["step"] != 1:  # So the step that fails begins with gradients.
            for layer in layers:
                layer.zero_grad()
        state["step"] += 1
        return state["step"] == 4

    coterie.elastic(world, lambda group: sharded.regroup(group, state["step"]), step, state)
    assert [layer.weight.item() for layer in layers] == [-5] * 5


CHECKS = [
    a_changed_module_is_followed,
    a_module_that_differs_is_refused,
    kept_gradients_stay,
    optimizers_are_tried,
    damaged_states_are_refused,
    a_snapshot_keeps_gradients,
]
