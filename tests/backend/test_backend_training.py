"""Training with torch's own tools, against Gloo or one process."""

import copy
import datetime
import os
import pickle
import signal
import threading

import pytest
from torch_scenarios import Scenarios, premul_sum

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402

import coterie  # noqa: E402
from coterie import _native  # noqa: E402

scenario = Scenarios(2)
heavy = Scenarios(4)
STEPS = 4
close = torch.testing.assert_close


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3)
    )


def wide():
    """With a bucket that is large enough for shared memory."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 300), nn.Linear(300, 300))


def batch(step, *ranks):
    seeds = [torch.Generator().manual_seed(100 * step + rank) for rank in ranks]
    return torch.cat([torch.randn(4, 8, generator=seed) for seed in seeds])


def train(model, *ranks, optimizer=None, steps=range(STEPS)):
    """The parameters after some steps on the batches of `ranks`."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for step in steps:
        optimizer.zero_grad()
        model(batch(step, *ranks)).square().mean().backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def ddp(model, group=None, **options):
    """With a bucket for almost every parameter."""
    return DistributedDataParallel(model, process_group=group, bucket_cap_mb=1e-4, **options)


def both_backends():
    return dist.group.WORLD, dist.new_group(backend="gloo")


@scenario
def ddp_matches_one_process(world, folder):
    expected = train(network(), 0, 1)
    for options in ({}, {"gradient_as_bucket_view": True}, {"static_graph": True}):
        model = network()
        model[0].weight.data += world.rank  # Rank 0's are broadcast.
        close(train(ddp(model, **options), world.rank), expected)


@scenario
def buckets_lie_in_shared_memory(world, folder):
    model, own = DistributedDataParallel(wide(), gradient_as_bucket_view=True), torch.ones(100_000)
    view, address = own[:1], own.data_ptr()
    model.module[0].bias.register_hook(
        lambda _: dist.all_reduce(own, async_op=True).wait() and None
    )
    close(train(model, world.rank), train(wide(), 0, 1))
    assert _native.is_shared(model.module[1].weight.grad.numpy())
    assert (own.data_ptr(), view.item()) == (address, 2**STEPS)


@scenario
def ddp_with_unused_parameters_and_buffers(world, folder):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.ways = nn.ModuleList(nn.Sequential(network(), nn.BatchNorm1d(3)) for _ in range(3))

        def forward(self, x):
            return self.ways[world.rank](x)

    def trained(group):
        model = ddp(Branches(), group, find_unused_parameters=True)
        train(model, world.rank)
        assert model.module.ways[2][0][0].weight.grad is None
        return model.state_dict()

    close(*map(trained, both_backends()), rtol=0, atol=0)


@scenario
def ddp_with_sparse_embeddings(world, folder):
    class Lookup(nn.Sequential):
        def forward(self, x):
            return super().forward(x.abs().mul(9).long())

    def model():
        torch.manual_seed(0)
        return Lookup(nn.Embedding(100, 8, sparse=True), network())

    parallel = ddp(model())
    close(train(parallel, world.rank), train(model(), 0, 1))
    assert parallel.module[0].weight.grad.is_sparse


@scenario
def ddp_with_communication_hooks(world, folder):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    def waiting_hook(group, bucket):
        future = default_hooks.allreduce_hook(group, bucket)
        future.wait()
        return future

    def power(group):
        options = {"start_powerSGD_iter": 2, "min_compression_rate": 0.5}
        return powerSGD_hook.PowerSGDState(group, 2, **options)

    def one_at_a_time(hook):
        """Under Gloo the calls of different buckets' callbacks race."""

        def serial(state, bucket):
            future = hook(state, bucket)
            future.wait()
            return future

        return serial

    def trained(group, hook, state, make):
        model = ddp(make(), group)
        model.register_comm_hook(state(group), hook)
        return train(model, world.rank, steps=range(8))

    # In torch 2.13 the batched hook fails on any backend: this takes only stacks of matrices.
    stacked = powerSGD_hook._orthogonalize
    powerSGD_hook._orthogonalize = lambda x, *rest: stacked(x.view(-1, *x.shape[-2:]), *rest)

    ours, gloo = both_backends()
    for hook, state, make in [
        (default_hooks.allreduce_hook, lambda group: group, network),
        (default_hooks.fp16_compress_hook, lambda group: group, network),
        (waiting_hook, lambda group: group, network),
        (powerSGD_hook.powerSGD_hook, power, network),
        (powerSGD_hook.batched_powerSGD_hook, power, wide),  # It resizes the buckets.
    ]:
        close(trained(ours, hook, state, make), trained(gloo, one_at_a_time(hook), state, make))


@scenario
def ddp_with_built_in_hooks(world, folder):
    def trained(group, hook):
        model = ddp(network(), group)
        model._register_builtin_comm_hook(hook)
        return train(model, world.rank)

    groups, hooks = both_backends(), dist.BuiltinCommHookType
    for hook in (hooks.ALLREDUCE, hooks.FP16_COMPRESS):
        close(*(trained(group, hook) for group in groups), rtol=0, atol=0)


@scenario
def ddp_joins_uneven_inputs(world, folder):
    def trained(group, **options):
        model = ddp(network(), group, **options)
        with model.join():
            parameters = train(model, world.rank, steps=range(2 + 3 * world.rank))
        return parameters

    groups = both_backends()
    for options in ({}, {"find_unused_parameters": True}):
        close(*(trained(group, **options) for group in groups), rtol=0, atol=0)


@scenario
def reductions_overlap_with_the_backward_pass(world, folder):
    """Rank 1 starts only when rank 0 is at its first layer, and that waits there for a bucket."""
    model, arrived = ddp(network()), threading.Event()

    def hook(_, bucket):
        future = dist.all_reduce(bucket.buffer().div_(2), async_op=True).get_future()
        return future.then(lambda done: arrived.set() or done.value()[0])

    def pause(_):
        assert not arrived.is_set()
        world.barrier()
        assert arrived.wait(60)

    model.register_comm_hook(None, hook)
    train(model, world.rank, steps=[0, 1])  # After which the buckets are small.
    arrived.clear()
    if world.rank == 0:
        model.module[0].weight.register_hook(pause)
    else:
        world.barrier()
    close(train(model, world.rank, steps=[2]), train(network(), 0, 1, steps=range(3)))


@scenario
def zero_redundancy_optimizer(world, folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, serial = ddp(network()), network()
    sharded = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    whole = torch.optim.Adam(serial.parameters(), 0.01)
    close(train(model, world.rank, optimizer=sharded), train(serial, 0, 1, optimizer=whole))
    sharded.consolidate_state_dict()
    if world.rank == 0:
        close(sharded.state_dict()["state"], whole.state_dict()["state"])


def sharded(model, mesh, **options):
    from torch.distributed.fsdp import fully_shard

    for part in (*model[::2], model):
        fully_shard(part, mesh=mesh, **options)
    return model


def split(model, mesh):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, mesh, plan)


@scenario
def fsdp2(world, folder):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    mesh, expected = dist.init_device_mesh("cpu", (2,)), train(network(), 0, 1)
    close(train(sharded(network(), mesh), world.rank), expected)
    halved = sharded(network(), mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    close(train(halved, world.rank), expected, rtol=0, atol=0.005)


@scenario
def tensor_parallelism(world, folder):
    model = split(network(), dist.init_device_mesh("cpu", (2,)))
    close(train(model, 0), train(network(), 0))


def functional(x, group):
    from torch.distributed import _functional_collectives as collectives

    form = "single" if hasattr(collectives, "all_gather_single") else "tensor"
    return [
        collectives.all_reduce(x * 2, "sum", group) + 1,
        getattr(collectives, f"all_gather_{form}")(x, 0, group) + 1,
        getattr(collectives, f"reduce_scatter_{form}")(x, "avg", 0, group) + 1,
        collectives.all_to_all_single(x, None, None, group) + 1,
        collectives.broadcast(x, 1, group) + 1,
        collectives.all_reduce_coalesced([x, -x], "max", group)[1] + 1,
    ]


def check_functional(world, function):
    rank, size = world.rank, world.size
    xs = torch.stack([batch(0, each) for each in range(size)])
    expected = [2 * xs.sum(0), xs.flatten(0, 1), xs.mean(0).chunk(size)[rank]]
    expected += [xs.chunk(size, 1)[rank].flatten(0, 1), xs[1], -xs.amin(0)]
    close(function(xs[rank], dist.group.WORLD), [each + 1 for each in expected])


@scenario
def functional_collectives(world, folder):
    from torch.distributed import _functional_collectives as collectives

    check_functional(world, functional)
    pending = collectives.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
    dist.all_reduce(pending)
    assert pending.tolist() == [4, 4]


@scenario
def different_calls_name_both_ranks(world, folder):
    x = torch.ones(2 + world.rank)
    with pytest.raises(coterie.MismatchError, match=r"rank 1: all_reduce\(float32\[3\]"):
        dist.all_reduce(x, group=dist.new_group())
    work = dist.all_reduce(x, group=dist.new_group(), async_op=True)
    with pytest.raises(RuntimeError, match=r"(?s)MismatchError.*rank 0.*rank 1"):
        torch.futures.wait_all([work.get_future().then(lambda done: done.value())])
    with pytest.raises(coterie.MismatchError):
        work.wait()
    assert not work.is_success()

    # Rank 1 goes on after its bad call, and its next must not be taken for that one.
    if world.rank == 1:
        with pytest.raises(TypeError):
            dist.all_reduce(torch.ones(2, dtype=torch.int32), premul_sum(2.0))
    with pytest.raises(coterie.MismatchError, match=r"1: all_reduce.*refused: PREMUL_SUM"):
        dist.all_reduce(torch.ones(2))


@scenario
def a_late_rank_is_named(world, folder):
    brief = datetime.timedelta(seconds=0.2)
    first, second = dist.new_group(timeout=brief), dist.new_group()
    model = ddp(network(), second)
    loss = model(batch(0, 0)).sum()
    if hasattr(second, "set_timeout"):
        second.set_timeout(brief)
    else:  # torch 2.8 has no way to change it.
        loss = (model := ddp(network(), dist.new_group(timeout=5 * brief)))(batch(0, 0)).sum()
    (options := dist.BarrierOptions()).timeout = brief
    if world.rank == 0:
        for call in (
            lambda: dist.all_reduce(torch.ones(1), group=first),
            loss.backward,
            lambda: dist.group.WORLD.barrier(options).wait(),
        ):
            with pytest.raises(coterie.DeadlineError, match="rank 1") as caught:
                call()
            copy_of_it = pickle.loads(pickle.dumps(caught.value))
            for error in (caught.value, copy_of_it):
                assert error.ranks == [1] and isinstance(error, dist.DistBackendError)
    world.barrier()


@scenario
def ctrl_c_ends_a_backward_pass(world, folder):
    model = ddp(network())
    if world.rank == 0:
        timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
        model.module[0].weight.register_hook(lambda _: timer.start())
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            train(model, 0)
        signal.signal(signal.SIGINT, previous)
    world.barrier()


@scenario
def a_death_is_named_in_the_backward_pass(world, folder):
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

    plain, hooked = ddp(network()), ddp(network(), group := dist.new_group())
    state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
    hooked.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    losses = []
    for model in (plain, hooked):
        train(model, world.rank)
        losses.append(model(batch(0, 0)).sum())
    world.barrier()
    if world.rank == 1:
        plain.module[0].weight.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    for loss in losses:
        with pytest.raises(coterie.PeerLostError, match="rank 1") as caught:
            loss.backward()
        assert caught.value.ranks == [1]


@pytest.mark.timeout(300)
def test_training(tmp_path):
    scenario.run(tmp_path, dying=[1])


@heavy
def fsdp2_with_tensor_parallelism(world, folder):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = sharded(split(network(), mesh["tp"]), mesh["dp"])
    close(train(model, mesh.get_local_rank("dp")), train(network(), 0, 1))


@heavy
def checkpoints_load_on_another_mesh(world, folder):
    from torch.distributed import checkpoint

    model = sharded(network(), dist.init_device_mesh("cpu", (4,)))
    saved = copy.deepcopy([each.detach() for each in train(model, world.rank)])
    close(saved, train(network(), 0, 1, 2, 3))
    checkpoint.save(model.state_dict(), checkpoint_id=folder / "now")
    options = {"checkpoint_id": folder / "later", "process_group": dist.new_group()}
    saving = checkpoint.async_save(model.state_dict(), **options)
    train(model, world.rank)
    saving.result()

    replicated = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
    for name in ("now", "later"):
        other = sharded(network(), replicated)
        checkpoint.load(other.state_dict(), checkpoint_id=folder / name)
        close(train(other, steps=[]), saved, rtol=0, atol=0)


@heavy
def compiled_functional_collectives(world, folder):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.fspath(folder)
    check_functional(world, torch.compile(functional, fullgraph=True, backend="aot_eager"))


@heavy
def a_graph_holds_some_calls_and_breaks_at_others(world, folder):
    graphs = []

    def step(x):
        y = world.all_reduce(x * 2) + 1
        world.all_reduce(y, "max", out=y)
        dist.all_reduce(y, async_op=True).wait()
        return world.all_gather(y[:1], async_op=True).wait() + world.all_reduce(1.0)

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(step, backend=keep)
    for _ in range(2):
        assert compiled(torch.ones(2)).tolist() == [40] * 4
    targets = [str(node.target) for each in graphs for node in each.graph.nodes]
    assert [each for each in targets if "coterie" in each] == ["coterie.all_reduce.default"] * 2


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_meshes_checkpoints_and_compiling(tmp_path):
    heavy.run(tmp_path)
