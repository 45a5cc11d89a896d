"""The backend "coterie" of torch.distributed."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from coterie._group import Group
from coterie.torch._backend import rendezvous
from coterie.torch._backend.process_group import ProcessGroup

__all__ = ["create", "group_of"]


def create(options: Any) -> ProcessGroup:
    """What init_process_group and new_group call, on each member."""
    timeout = options.timeout.total_seconds()
    members = options.global_ranks_in_group  # Empty for the default group.
    if members and isinstance(default := dist.group.WORLD, ProcessGroup):
        group = default.group.subgroup(members)
    else:
        group = rendezvous.join(options.store, options.group_rank, options.group_size, timeout)
    return ProcessGroup(group, options.store, timeout)


def group_of(process_group: Any = None) -> Group:
    """The `Group` behind a process group of the backend "coterie", by default torch's default one.

    It has the same ranks, and closes when the process group is destroyed. Its collectives share one
    order with the process group's, so wait for the asynchronous ones of either before using the
    other.
    """
    if process_group is None and (process_group := dist.group.WORLD) is None:
        raise ValueError('there is no default process group; call init_process_group("coterie")')
    if isinstance(process_group, ProcessGroup):
        return process_group.group
    if isinstance(process_group, dist.ProcessGroup):
        backend = dist.get_backend(process_group)
        raise ValueError(f'this process group has the backend "{backend}", not "coterie"')
    if isinstance(process_group, int) and process_group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not a member of that process group")
    raise TypeError(f"group_of takes a process group, not {type(process_group).__name__}")
