"""The backend, when the program moves a tensor's memory, exports it, or forks."""

import os

import numpy as np
import pytest
from torch_scenarios import Scenarios

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from torch.multiprocessing.reductions import StorageWeakRef  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402

from coterie import _native  # noqa: E402

scenario = Scenarios(2)
LENGTH = 100_000


def while_under_way(world, start, change):
    """Rank 0 makes `change` after its call has started, and before rank 1's."""
    if world.rank == 1:
        world.recv(0)
        return start().wait()
    work = start()
    change()
    others = [torch.full((LENGTH,), -1.0) for _ in range(4)]
    world.send(0, 1)
    work.wait()
    assert all((each == -1).all() for each in others)
    return None


@scenario
def calls_keep_memory_that_is_freed_and_follow_that_which_moves(world, folder):
    x = torch.full((LENGTH,), 7.0 * (1 - world.rank))
    message = dist.irecv if world.rank else dist.isend
    while_under_way(
        world, lambda: message(x, 1 - world.rank), lambda: x.untyped_storage().resize_(0)
    )
    assert world.rank == 0 or (x == 7).all()
    x = torch.ones(LENGTH)
    while_under_way(world, lambda: dist.all_reduce(x, async_op=True), x.share_memory_)
    assert (x == 2).all()


@scenario
def an_output_that_is_freed_before_it_is_filled_harms_no_other(world, folder):
    for layout in (lambda x: x, lambda x: x.view(2, -1).T):
        outputs = [layout(torch.zeros(LENGTH)) for _ in range(2)]
        while_under_way(
            world,
            lambda: dist.all_gather(outputs, torch.ones(LENGTH), async_op=True),  # noqa: B023
            lambda: outputs[1].untyped_storage().resize_(0),  # noqa: B023
        )
        assert (outputs[0] == 1).all()


@scenario
def a_shared_storage_stays_shared_during_a_call(world, folder):
    x = torch.ones(LENGTH).share_memory_()
    address = x.data_ptr()
    while_under_way(world, lambda: dist.all_reduce(x, async_op=True), x.share_memory_)
    assert x.data_ptr() == address and (x == 2).all()


@scenario
def dropped_messages_are_delivered_and_let_go(world, folder):
    never = dist.irecv(torch.zeros(1), 1 - world.rank, tag=1)
    kept = []
    for number in range(200):
        x = torch.tensor([number])
        if world.rank == 0:
            kept.append(StorageWeakRef(x.untyped_storage()))
            dist.isend(x, 1)
        else:
            dist.recv(x, 0)
            assert x.item() == number
    assert not never.is_completed()  # After the barrier the other rank may leave, which ends it.
    world.barrier()
    assert sum(not each.expired() for each in kept) < 100


def linear():
    model = DistributedDataParallel(torch.nn.Linear(300, 300), gradient_as_bucket_view=True)
    return model, lambda: model(torch.ones(1, 300)).sum()


@scenario
def a_forked_child_has_its_own_gradients(world, folder):
    model, loss = linear()
    for _ in range(3):
        loss().backward()
    gradient = model.module.weight.grad.numpy()
    assert _native.is_shared(gradient)
    if (child := os.fork()) == 0:
        gradient += 1
        os._exit(int((gradient != 4).any()))
    assert os.waitpid(child, 0)[1] == 0
    assert (gradient == 3).all()


@scenario
def an_exported_gradient_stays_where_it_is(world, folder):
    for export in (lambda each: each, torch.Tensor.detach):
        model, loss = linear()
        loss().backward()
        second = loss()  # DDP itself makes new buckets here.
        exported = np.from_dlpack(export(model.module.bias.grad))
        second.backward()
        loss().backward()
        assert exported.ctypes.data == model.module.bias.grad.data_ptr()
        assert (exported == 3).all()


def test_memory(tmp_path):
    scenario.run(tmp_path)
