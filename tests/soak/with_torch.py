"""Calls through torch.distributed, whose backend gets a twin of the soak's group."""

import datetime
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch_scenarios import single

from coterie.torch import _backend

_backend._adapter()  # Once, and not in each process.


def through_torch(c):
    # A rendezvous through a store would not hear of a death.
    twin = c.group.subgroup(range(c.size))
    timeout = datetime.timedelta(seconds=c.limit["timeout"] or twin._timeout)
    with mock.patch.object(_backend, "_start_world", lambda *_: twin):
        place = {"rank": c.rank, "world_size": c.size, "timeout": timeout}
        dist.init_process_group("coterie", store=dist.HashStore(), **place)
    try:
        _call(c, c.inputs())
    finally:
        dist.destroy_process_group()


def _call(c, inputs):
    def own():
        return torch.from_numpy(inputs[c.rank].copy())

    work = dist.all_reduce(total := own(), async_op=True)
    dist.broadcast(first := own(), c.root)
    single("all_gather")(gathered := torch.empty(c.size * c.length, dtype=first.dtype), own())
    work.wait()
    c.check(total.numpy(), sum(inputs))
    c.check(first.numpy(), inputs[c.root])
    c.check(gathered.numpy(), np.concatenate(inputs))
    if c.size > 1:
        ahead, behind = (c.rank + 1) % c.size, (c.rank - 1) % c.size
        sent = dist.isend(own(), ahead)
        dist.recv(received := own(), behind)
        sent.wait()
        c.check(received.numpy(), inputs[behind])
    dist.barrier()
