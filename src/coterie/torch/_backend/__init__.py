"""The backend "coterie" of torch.distributed. The calls themselves are in native/torch."""

from __future__ import annotations

import functools
import os
import weakref
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from coterie import _adapters, _native
from coterie._arrays.inputs import Kind
from coterie._errors import CoterieError
from coterie._group import Group
from coterie._runtime.ending import last_words
from coterie._system.exit import after_exit_handlers
from coterie.torch._backend import rendezvous
from coterie.torch._backend.delegate import Delegate
from coterie.torch._backend.errors import for_torch

__all__ = ["create", "group_of"]

# By the names of their process groups. Each lives as long as its backend.
_delegates: weakref.WeakValueDictionary[str, Delegate] = weakref.WeakValueDictionary()


def create(options: Any) -> Any:
    """What init_process_group and new_group call, on each member."""
    timeout = options.timeout.total_seconds()
    members = options.global_ranks_in_group  # Empty for the default group.
    try:
        if members and (default := _behind(dist.group.WORLD)) is not None:
            group = default.subgroup(members)
        else:
            group = _start_world(options, timeout)
    except CoterieError as error:
        raise for_torch(error) from None
    delegate = _delegates[options.group_id] = Delegate(group)
    shares = group.size > 1 and group._planner.topology.is_shared_memory
    if shares and not torch.cuda.device_count():
        # DDP asks a backend for its buckets' memory only if told to. It would ask NCCL's too.
        os.environ.setdefault("DDP_DISABLE_COMM_MEM", "0")

    name = f"coterie {id(delegate)}"
    holder = dist.ProcessGroup(options.store, group.rank, group.size)
    c10d._register_process_group(name, holder)
    try:
        communicator = _native.communicator_of(group, Kind.TORCH)
        _adapter().attach(name, delegate, communicator, timeout, shares)
    finally:
        c10d._unregister_process_group(name)
    return holder._get_backend(torch.device("cpu"))


def _start_world(options: Any, timeout: float) -> Group:
    """The ranks meet first, so that all hear at once if one can't compile."""
    _adapters.TORCH.release()
    group = rendezvous.join(options.store, options.group_rank, options.group_size, timeout)
    try:
        _adapter()
        # One host may have had to compile and another not, which is no part of the first call.
        with group.subgroup(range(group.size)) as everyone:
            everyone.barrier(timeout=timeout + 2 * _adapters.cache.LONGEST_BUILD)
    except BaseException as error:
        group._close(last_words(error))
        raise
    return group


@functools.cache
def _adapter() -> ModuleType:
    module = _adapters.load(_adapters.TORCH)
    after_exit_handlers(module.finish_all)
    return module


def _behind(process_group: Any) -> Group | None:
    names = [pair.partition(":")[2] for pair in dist.get_backend_config(process_group).split(",")]
    return _delegates[process_group.group_name].group if "coterie" in names else None


def group_of(process_group: Any = None) -> Group:
    """The `Group` behind a process group of the backend "coterie", by default torch's default one.

    It has the same ranks, and closes when the process group is destroyed. Its collectives share one
    order with the process group's, so wait for the asynchronous ones of either before using the
    other.
    """
    if process_group is None and (process_group := dist.group.WORLD) is None:
        raise ValueError('there is no default process group; call init_process_group("coterie")')
    if isinstance(process_group, dist.ProcessGroup):
        if (group := _behind(process_group)) is not None:
            return group
        backend = dist.get_backend(process_group)
        raise ValueError(f'this process group has the backend "{backend}", not "coterie"')
    if isinstance(process_group, int) and process_group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not a member of that process group")
    raise TypeError(f"group_of takes a process group, not {type(process_group).__name__}")
