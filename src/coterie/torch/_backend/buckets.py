"""Moves DDP's buckets into shared memory, where ranks reduce them in place with no staging copy."""

from __future__ import annotations

import contextlib
import weakref
from types import FrameType
from typing import Any

import torch

from coterie._group import Group
from coterie.torch._backend.call import Tensor

_LEAST = 256 * 1024  # Bytes. Below this there is little to gain.
_ENGINE = getattr(getattr(torch.autograd.graph, "_engine_run_backward", None), "__code__", None)
_CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
# A gradient in a new bucket belongs to its parameter, to Python, and twice to DDP.
_OWNERS_OF_A_GRADIENT = 4

_staying: weakref.WeakSet[Any] = weakref.WeakSet()  # Storages that have been found in use.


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
    views = torch._C._storage_Use_Count(storage._cdata) - 2  # Beyond `tensor` and `storage`.
    if not views or group.size == 1 or not group._planner.topology.is_shared_memory:
        return
    if storage in _staying or _is_exported(_gradients_in(storage, caller), views):
        _staying.add(storage)
    else:
        with contextlib.suppress(MemoryError):
            shared = group.empty(len(storage), torch.uint8).untyped_storage()
            storage._swap_data_ptr_(shared.copy_(storage))


def _is_exported(gradients: list[Tensor], views: int) -> bool:
    """Whether another library may have one of them by DLPack, which would not follow a move."""
    if not gradients:  # The program can't reach this bucket.
        return False
    return len(gradients) != views or any(
        each._use_count() > _OWNERS_OF_A_GRADIENT for each in gradients
    )


def _gradients_in(storage: Any, engine: FrameType) -> list[Tensor]:
    """Those of this backward pass. There are none without `gradient_as_bucket_view`."""
    roots = engine.f_locals["t_outputs"]
    nodes = [each.grad_fn if isinstance(each, torch.Tensor) else each.node for each in roots]
    seen, found = set(), []
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        nodes += [each for each, _ in node.next_functions]
        gradient: Any = (
            node.variable.grad if isinstance(node, torch._C._functions.AccumulateGrad) else None
        )
        is_plain = type(gradient) is torch.Tensor and gradient.layout is torch.strided
        if is_plain and gradient.untyped_storage() is storage:
            found.append(gradient)
    return found
