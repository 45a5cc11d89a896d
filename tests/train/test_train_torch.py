"""Importing torch and its optimizers takes seconds, so one job makes all the checks."""

import copy
import io
import pathlib
import warnings

import pytest
import training_with_torch
from harness import SHM
from manual import code_of

import coterie
from coterie.train import GradientSync, LossScaler, ShardedOptimizer, clip_by_global_norm

STORED = pathlib.Path(__file__).parent / "stored/torch-optimizer-1.pt"


def network(torch, seed=0):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2)
    return torch.nn.Sequential(*layers).double()


def loss_of(torch, net, step, ranks):
    rows = [torch.arange(6.0).view(2, 3).mul(step + 1).add(rank).sin() for rank in ranks]
    return net(torch.cat(rows).to(net[0].weight.dtype)).square().mean()


def grouped(net):
    return [{"params": net[0].parameters(), "lr": 0.05}, {"params": net[2].parameters()}]


def assert_close(torch, net, twin):
    torch.testing.assert_close(net.state_dict(), twin.state_dict(), rtol=1e-9, atol=1e-12)


def attached_sync_matches_unfused_calls(torch, world):
    def build(seed):
        torch.manual_seed(seed)
        return torch.nn.ModuleDict(
            {
                "table": torch.nn.Embedding(50, 4, sparse=True),
                "narrow": torch.nn.Linear(4, 4, dtype=torch.bfloat16),
                "conv": torch.nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last),
                "rare": torch.nn.Linear(4, 1),
                "unused": torch.nn.Linear(1, 1),
            }
        )

    def backward(net, turn):
        x = net["table"](torch.tensor([world.rank, 49, turn]))
        loss = net["narrow"](x.bfloat16()).float().sum() + net["conv"](x.view(1, 2, 2, 3)).sum()
        (loss + (net["rare"](x).sum() if world.rank == turn == 0 else 0)).backward()

    net, twin = build(world.rank), build(0)
    GradientSync.attach(world, net)  # The next one replaces it.
    sync = GradientSync.attach(world, net, accumulation_steps=2, bucket_bytes=64)
    for set_to_none in (False, True, True):
        for turn in range(2):
            backward(net, turn)
            backward(twin, turn)
            assert bool(sync.wait()) == bool(turn)
        for (name, param), other in zip(net.named_parameters(), twin.parameters(), strict=True):
            local = torch.zeros_like(other) if other.grad is None else other.grad.to_dense()
            if name.startswith("unused"):
                assert param.grad is None
            elif name.startswith("table"):
                assert param.grad.is_sparse
                torch.testing.assert_close(param.grad.to_dense(), world.all_reduce(local, "avg"))
            else:
                assert torch.equal(param.grad, world.all_reduce(local, "avg")), name
                assert param.grad.stride() == param.stride()
        net.zero_grad(set_to_none)
        twin.zero_grad()
    backward(net, 0)
    with pytest.raises(ValueError, match="Call wait"):
        backward(net, 0)
    world.barrier()
    sync.close()
    backward(net, 0)


def tensors_travel_as_bfloat16(torch, world):
    x = torch.linspace(0, 1 + world.rank, 100)
    sync = GradientSync(world, [x], wire_dtype=torch.bfloat16)
    sync.add(0, x)
    assert torch.equal(sync.wait()[0], world.all_reduce(x.bfloat16(), "avg").float())


def parameters_stand_for_their_gradients(torch, world):
    dtypes = torch.float64, torch.bfloat16, torch.float32
    params = [torch.nn.Parameter(torch.ones(3, dtype=dtype)) for dtype in dtypes]
    table = torch.nn.Embedding(5, 1, sparse=True)
    frozen = torch.nn.Parameter(torch.ones(1), requires_grad=False)
    scaler = LossScaler(world, 64)
    scaler.scale(sum(p.sum() for p in params) + table(torch.tensor([2] * 4)).sum()).backward()
    every = [*params, table.weight, frozen]
    assert scaler.unscale(iter(every))
    assert clip_by_global_norm(iter(every), 2.5) == 5
    assert all(p.grad.tolist() == [0.5] * 3 and p.tolist() == [1] * 3 for p in params)
    assert table.weight.grad.to_dense()[2] == 2 and frozen == 1
    params[1].grad[2] = float("inf") if world.rank else 0
    assert not scaler.unscale(every)
    with pytest.raises(ValueError, match="float16"):
        scaler.unscale([torch.ones(1, dtype=torch.float16)])


def optimizers_match_the_serial_run(torch, world):
    optim = torch.optim
    for cls, options in [
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (optim.AdamW, {"amsgrad": True, "foreach": True}),
        (optim.Adam, {"fused": True}),
        (optim.Adagrad, {"initial_accumulator_value": 0.5}),
        *((cls, {}) for cls in (optim.NAdam, optim.RMSprop, optim.ASGD, optim.Rprop)),
    ]:
        net, twin = network(torch), network(torch)
        sharded = ShardedOptimizer(world, grouped(net), cls, replicas=2, lr=0.01, **options)
        serial = cls(grouped(twin), lr=0.01, **options)
        schedulers = [optim.lr_scheduler.StepLR(each, 1, 0.7) for each in (sharded, serial)]
        for step in range(4):
            loss_of(torch, net, step, [world.rank]).backward()
            loss_of(torch, twin, step, range(world.size)).backward()
            norm = torch.nn.utils.get_total_norm([p.grad for p in twin.parameters()])
            for param in twin.parameters():
                param.grad *= min(1, 0.1 / norm)
            assert sharded.step(max_norm=0.1) and sharded.grad_norm == pytest.approx(norm.item())
            serial.step()
            for each in (sharded, serial):
                each.zero_grad(set_to_none=step % 2 == 0)
            for scheduler in schedulers:
                scheduler.step()
            if step == 1:
                loss_of(torch, net, 9, [world.rank]).backward()
                sharded.step()  # This is undone.
                sharded.zero_grad()
                sharded.param_groups[0]["lr"] = 9
                sharded.regroup(world.subgroup([world.rank]), steps=2)
                sharded.regroup(world.subgroup(range(world.size)[::-1]))
        assert_close(torch, net, twin)


def sixteen_bit_parameters_step_in_float32(torch, world):
    for dtype in (torch.float16, torch.bfloat16):
        param = torch.nn.Parameter(torch.ones(5, dtype=dtype))
        scaler = LossScaler(world, 2**17)
        optimizer = ShardedOptimizer(world, [param], torch.optim.SGD, scaler=scaler, lr=2**-12)
        while param[0] > 1 - 2**-8:
            scaler.scale(param.float().sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
        # float16 overflows twice. Half of bfloat16's last place is 8 steps, and a tie stays.
        assert optimizer.steps == (2 + 15 if dtype is torch.float16 else 9)


def trained(torch, group, steps, state=None):
    net = network(torch)
    optimizer = ShardedOptimizer(group, grouped(net), torch.optim.Adam, lr=0.01)
    if state is not None:
        net.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    for step in range(optimizer.steps, steps):
        loss_of(torch, net, step, range(2)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return net, {"model": copy.deepcopy(net.state_dict()), "optimizer": optimizer.state_dict()}


def state_loads_on_other_ranks_and_from_version_1(torch, world):
    alone = world.subgroup([world.rank])
    torch.save(trained(torch, world, 2)[1], file := io.BytesIO())
    file.seek(0)
    for group, source in [(alone, file), (world, STORED)]:
        state = torch.load(source, weights_only=True)
        assert_close(torch, trained(torch, group, 4, state)[0], trained(torch, alone, 4)[0])


def misuse_is_refused(torch, world):
    net = network(torch)
    with pytest.raises(TypeError, match="each element"):
        ShardedOptimizer(world, net.parameters(), torch.optim.LBFGS)
    with pytest.raises(TypeError, match="must be a class"):
        ShardedOptimizer(world, net.parameters(), torch.optim.SGD(net.parameters()))
    optimizer = ShardedOptimizer(world, net.named_parameters(), torch.optim.SGD)
    with pytest.raises(TypeError, match="fixed"):
        optimizer.add_param_group({"params": [torch.ones(1)]})
    with pytest.raises(ValueError, match="Adam there and SGD here"):
        optimizer.load_state_dict(torch.load(STORED)["optimizer"])
    apart = ShardedOptimizer(world, network(torch, world.rank).parameters(), torch.optim.SGD)
    with pytest.raises(coterie.MismatchError, match="seed them alike"):
        apart.step()


def the_manual_runs(world):
    code = code_of("docs/training.md")
    assert "world = coterie.init()" in code
    exec(code.replace("world = coterie.init()", ""), {"world": world})


def test_with_torch():
    def job(world):
        import torch

        warnings.filterwarnings("error", module="torch.optim|coterie")
        attached_sync_matches_unfused_calls(torch, world)
        tensors_travel_as_bfloat16(torch, world)
        parameters_stand_for_their_gradients(torch, world)
        optimizers_match_the_serial_run(torch, world)
        sixteen_bit_parameters_step_in_float32(torch, world)
        state_loads_on_other_ranks_and_from_version_1(torch, world)
        misuse_is_refused(torch, world)
        for check in training_with_torch.CHECKS:
            check(torch, world)
        the_manual_runs(world)
        training_with_torch.a_repeated_step_counts_its_gradients_once(torch, world)

    outcomes = SHM.outcomes(job, 2, timeout=80, limit=110)
    assert not any(each.error for each in outcomes), "\n".join(each.trace for each in outcomes)
    assert [each.exitcode for each in outcomes] == [None, 0]
