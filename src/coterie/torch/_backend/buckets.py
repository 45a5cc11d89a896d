"""Moves DDP's buckets into shared memory, where ranks reduce them in place with no staging copy."""

from __future__ import annotations

import contextlib
from types import FrameType

import torch

from coterie._group import Group
from coterie.torch._backend.call import Tensor

_LEAST = 256 * 1024  # Bytes. Below this there is little to gain.
_ENGINE = getattr(getattr(torch.autograd.graph, "_engine_run_backward", None), "__code__", None)
_CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def share(group: Group, tensor: Tensor, caller: FrameType | None) -> None:
    """Move `tensor` if it is a bucket. Its views move with it.

    The memory of any other tensor must stay, since the program may hold its address. A bucket is
    known by this: C++ passes it from a backward pass, and it fills a storage that has views.
    """
    if caller is None or caller.f_code is not _ENGINE or not _CAN_SWAP:
        return
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout != torch.strided:
        return
    storage = tensor.untyped_storage()
    # A storage that NumPy has seen, or that has been moved already, can't be resized.
    if (
        not storage.resizable()
        or storage.is_shared()
        or not _LEAST <= tensor.nbytes == len(storage)
    ):
        return
    has_views = torch._C._storage_Use_Count(storage._cdata) > 2  # Beyond `tensor` and `storage`.
    if has_views and group.size > 1 and group._planner.topology.is_shared_memory:
        with contextlib.suppress(MemoryError):
            shared = group.empty(len(storage), torch.uint8).untyped_storage()
            storage._swap_data_ptr_(shared.copy_(storage))
