"""What works because calls go through torch's dispatcher, and how a wait can end."""

import contextlib
import ctypes
import datetime
import os
import signal
import sys
import threading
import time
import weakref

import pytest
from torch_scenarios import TIMEOUT, Scenarios, single

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402

import coterie.torch  # noqa: E402

scenario = Scenarios(2)


def operators():
    """cloudpickle would try to carry torch.ops along with a function that names it."""
    return sys.modules["torch"].ops


def doubled(x):
    y = x + 1
    dist.all_reduce(y)
    return y


@scenario
def the_profiler_sees_each_call(world, folder):
    x, other = torch.ones(2, 3), 1 - world.rank
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(x)
        dist.broadcast(x, 0, async_op=True).get_future().wait()
        dist.all_gather([x.clone(), x.clone()], x)
        dist.send(x, other), dist.recv(x, other)
    shapes = {e.name: e.input_shapes for e in profile.events() if e.name.startswith("coterie:")}
    names = ["all_reduce", "broadcast", "all_gather", "send", "recv"]
    assert shapes == {f"coterie:{name}": [[2, 3]] for name in names}


@scenario
def a_tracer_records_a_call_or_raises(world, folder):
    from torch.fx.experimental.proxy_tensor import make_fx

    x = torch.ones(2)
    result = make_fx(doubled)(x)(4 * x)
    dist.barrier()  # In some releases the recorded call is asynchronous.
    assert result.tolist() == [10, 10]
    with pytest.raises(RuntimeError, match="trace"):
        torch.jit.trace(doubled, x, check_trace=False)


@scenario
def comm_debug_mode_counts_calls(world, folder):
    from torch.distributed.tensor.debug import CommDebugMode

    with CommDebugMode() as mode:
        result = doubled(torch.ones(2))
    assert result.tolist() == [4, 4]
    assert mode.get_comm_counts() == {operators().c10d.allreduce_: 1}


@scenario
def fake_and_meta_tensors_send_nothing(world, folder):
    import torch.distributed._tools.fake_collectives
    from torch._subclasses import FakeTensorMode

    if world.rank == 0:
        with FakeTensorMode():
            assert doubled(torch.ones(2)).shape == (2,)
        assert doubled(torch.ones(2, device="meta")).is_meta
    assert doubled(torch.ones(1)).item() == 4


@scenario
def torch_func_does_as_under_gloo(world, folder):
    def results(group):
        def loss(x):
            total = x.detach().clone()
            dist.all_reduce(total, group=group)
            return (total * x).sum()

        x = torch.arange(3.0) + world.rank
        return torch.func.grad(loss)(x), torch.func.jvp(loss, (x,), (x,))

    torch.testing.assert_close(results(None), results(dist.new_group(backend="gloo")))


@scenario
def the_operators_can_be_called_directly(world, folder):
    x, group = torch.tensor([world.rank + 1.0]), dist.group.WORLD
    _, work = operators().c10d.broadcast_([x], group.boxed(), 1, 0)
    dist.Work.unbox(work).wait()
    out = torch.zeros(2)
    operators()._c10d_functional.all_gather_into_tensor_out(x, 2, group.group_name, out=out)
    assert operators()._c10d_functional.wait_tensor(out).tolist() == [2, 2]


@scenario
def wait_tensor_waits_for_an_eager_call(world, folder):
    from torch.distributed import _functional_collectives as collectives

    with collectives.allow_inflight_collective_as_graph_input_ctx():
        time.sleep(0.1 * world.rank)
        dist.all_reduce(x := torch.ones(2), async_op=True)
        assert operators()._c10d_functional.wait_tensor(x).tolist() == [2, 2]
        dist.all_reduce(x, async_op=True).wait()
        dist.all_reduce(x)
    assert torch._C._distributed_c10d._get_work_registry_size() == 0


@scenario
def a_sharded_tensor_is_gathered_on_the_cpu(world, folder):
    from torch.distributed._shard import sharded_tensor, sharding_spec

    spec = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
    out = torch.zeros(4, 2) if world.rank == 0 else None
    sharded_tensor.ones(spec, 4, 2).gather(0, out)
    assert world.rank or out.sum() == 8


@scenario
def a_pipeline_has_the_gradients_of_one_process(world, folder):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    torch.manual_seed(0)
    layers, x = [torch.nn.Linear(4, 4) for _ in range(2)], torch.randn(4, 4)
    loss = torch.nn.MSELoss()
    (expected,) = torch.autograd.grad(loss(layers[1](layers[0](x)), x), layers[world.rank].weight)
    schedule = ScheduleGPipe(PipelineStage(layers[world.rank], world.rank, 2, x.device), 2, loss)
    schedule.step(target=x) if world.rank else schedule.step(x)
    torch.testing.assert_close(layers[world.rank].weight.grad, expected)


@scenario
def gather_into_one_tensor(world, folder):
    if hasattr(dist, "gather_single"):
        out = torch.zeros(4) if world.rank == 1 else None
        dist.gather_single(torch.full((2,), world.rank + 1.0), out, dst=1)
        assert world.rank == 0 or out.tolist() == [1, 1, 2, 2]


def meet(world, folder, backend, **options):
    dist.destroy_process_group()
    store = dist.FileStore(os.fspath(folder / backend), -1)
    dist.init_process_group(backend, None, TIMEOUT, 2, world.rank, store, **options)


@scenario
def beside_another_backend_in_either_order(world, folder):
    for backend in ("cpu:coterie,cuda:gloo", "cuda:gloo,cpu:coterie", "cpu:gloo,cuda:coterie"):
        meet(world, folder, backend)
        for group in (dist.group.WORLD, dist.new_group()):
            dist.all_reduce(x := torch.ones(1), group=group)
            ours = coterie.torch.group_of(group).stats()["calls"]
            assert (x.item(), "all_reduce" in ours) == (2, "cpu:coterie" in backend)
            model = torch.nn.parallel.DistributedDataParallel(
                torch.nn.Linear(1, 1), process_group=group
            )
            model(x * world.rank).sum().backward()
            assert model.module.weight.grad.item() == 1
            gloos = torch.device("cuda" if "cuda:gloo" in backend else "cpu")
            assert isinstance(group._get_backend(gloos), dist.ProcessGroupGloo)


@scenario
def a_group_may_be_bound_to_a_device(world, folder):
    """init_process_group takes only a GPU that is there, and new_group any."""
    device = torch.device("cuda", 0)
    group = dist.new_group(backend="cpu:coterie,cuda:coterie", device_id=device)
    dist.all_reduce(x := torch.ones(1), group=group)
    assert (x.item(), group.bound_device_id) == (2, device)


@scenario
def under_torchs_detailed_checks(world, folder):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        meet(world, folder, "coterie")
        group = dist.new_group()
    finally:
        dist.set_debug_level(dist.DebugLevel.OFF)
    assert doubled(torch.ones(1)).item() == 4
    single("all_gather")(out := torch.zeros(2), torch.ones(1), group)
    assert out.tolist() == [1, 1] and "all_gather" in coterie.torch.group_of(group).stats()["calls"]
    with pytest.raises(RuntimeError, match="CollectiveFingerPrint"):
        dist.all_reduce(torch.ones(1 + world.rank))


@scenario
def dense_calls_need_no_gil(world, folder):
    """Rank 0 holds it until rank 1 has the results of calls that queue behind a future."""
    dist.all_reduce(x := torch.ones(99_999))  # Python writes the plan.
    if world.rank == 0:
        os.mkfifo(folder / "fifo")
    world.barrier()
    fifo, holding = os.open(folder / "fifo", os.O_RDWR), ctypes.PyDLL(None)
    if world.rank == 1:
        world.recv(0)
    works = [dist.all_reduce(x, async_op=True)]
    works[0].get_future()
    works += [dist.all_reduce(x, async_op=True) for _ in range(3)]
    if world.rank == 0:
        world.send(0, 1)
        holding.read(fifo, ctypes.create_string_buffer(1), 1)
    works[-1].wait()
    if world.rank == 1:
        os.write(fifo, b".")
    assert (x == 2**5).all()
    os.close(fifo)


@scenario
def a_receives_timeout_runs_from_its_wait(world, folder):
    group = dist.new_group(timeout=datetime.timedelta(seconds=0.3))
    if world.rank == 0:
        early, vain = (dist.irecv(torch.zeros(1), 1, group, tag) for tag in (0, 1))
        time.sleep(0.5)
        world.barrier()
        world.barrier()
        early.wait()
        assert not vain.is_completed()
        with pytest.raises(coterie.DeadlineError, match=r"after 0\.3 s.*rank 1"):
            vain.wait()
    else:
        world.barrier()
        dist.send(torch.ones(1), 0, group)
        world.barrier()
    world.barrier()


@contextlib.contextmanager
def interrupted():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        yield
    signal.signal(signal.SIGINT, previous)


@scenario
def an_interrupted_recv_or_send_has_not_happened(world, folder):
    x, large = torch.zeros(1), torch.ones(1 << 20)
    if world.rank == 1:
        world.barrier()
        for number in (1.0, 2.0):
            dist.send(torch.tensor([number]), 0)
        dist.recv(large, 0)
        assert (large == 2).all()
        return
    other_thread = threading.Timer(0.05, dist.send, (x.clone(), 1), {"tag": 9})
    other_thread.start()
    with interrupted():
        dist.recv(x, 1)
    other_thread.join()
    with interrupted():
        dist.send(large, 1)
    overtaken = dist.irecv(x, 1)
    with interrupted():
        overtaken.wait()
    work = dist.irecv(x, 1)
    with interrupted():
        work.wait()
    world.barrier()
    work.wait()
    assert x.item() == 1
    with pytest.raises(coterie.CoterieError, match="undone"):
        overtaken.wait()
    dist.recv(x, 1)
    assert x.item() == 2
    dist.send(2 * large, 1)


@scenario
def an_interrupted_wait_can_be_made_again_but_not_a_collective(world, folder):
    x = torch.ones(1)
    if world.rank == 0:
        work = dist.all_reduce(x, async_op=True)
        with interrupted():
            work.wait()
        world.barrier()
        work.wait()
        with interrupted():
            dist.all_reduce(x)
    else:
        world.barrier()
        dist.all_reduce(x)
    assert x.item() == 2
    world.barrier()
    with pytest.raises(coterie.CoterieError, match="interrupted"):
        dist.all_reduce(x)  # Rank 1 may still finish the call that rank 0 broke off.
        dist.barrier()


@scenario
def a_failed_future_keeps_no_frame(world, folder):
    def fail():
        local = torch.ones(1 + world.rank)
        future = dist.all_reduce(local.clone(), async_op=True).get_future()
        for _ in range(2):
            try:
                future.wait()
            except coterie.MismatchError as error:
                assert error.ranks == [0, 1] and str(error).startswith("call 1 of")
                assert isinstance(error, dist.DistBackendError)
            else:
                pytest.fail("it succeeded")
        return weakref.ref(local)

    assert fail()() is None


@scenario
def the_futures_of_messages_leave_no_threads(world, folder):
    before = len(os.listdir("/proc/self/task"))
    for _ in range(200):
        future = dist.irecv(torch.zeros(1), 1 - world.rank).get_future()
        world.barrier()
        dist.send(torch.ones(1), 1 - world.rank)
        future.wait()
    assert len(os.listdir("/proc/self/task")) < before + 50


def test_the_dispatcher_and_waits(tmp_path):
    scenario.run(tmp_path)
