"""The backend, when the program moves a tensor's memory, exports it, or forks."""

import contextlib
import os

import numpy as np
import pytest
from torch_scenarios import Scenarios

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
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
def an_output_that_is_freed_before_it_is_filled_is_an_error(world, folder):
    outputs = [torch.zeros(4), torch.zeros(4)]
    with pytest.raises(ValueError, match="freed") if world.rank == 0 else contextlib.nullcontext():
        while_under_way(
            world,
            lambda: dist.all_gather(outputs, torch.ones(4), async_op=True),
            lambda: outputs[1].untyped_storage().resize_(0),
        )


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
