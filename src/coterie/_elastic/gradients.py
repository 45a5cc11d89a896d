"""Finds the tensors in whose `grad` a step's backward pass accumulates.

If a failed step's gradients stayed there, the step that is run again would count them twice.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable
from typing import Any


def can_have(tensor: Any) -> bool:
    return bool(tensor.is_leaf and tensor.requires_grad)


def of(tensor: Any) -> Any:
    return tensor.grad if tensor.is_leaf else None


def parameters_of(value: Any) -> dict[Any, Any]:
    """Those of a torch module or optimizer, by keys that are the same in another process."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.nn.Module):
        return dict(value.named_parameters())
    if torch is not None and isinstance(value, torch.optim.Optimizer):
        return dict(enumerate(_grouped(value)))
    return {}


def outside_of(tensors: Iterable[Any]) -> list[Any]:
    """The parameters that a step trains although the state doesn't name them.

    They are those of a ShardedOptimizer, which stays out of the state, and those on the memory of
    the state's `tensors`, as a model's are on that of its state_dict. Nothing leads from the state
    to either kind, so they are sought among all the objects of the process.
    """
    torch, train = sys.modules.get("torch"), sys.modules.get("coterie.train")
    memories = {_memory(tensor) for tensor in tensors if not tensor.requires_grad} - {0}
    if torch is None or not (memories or train):
        return []
    found: dict[int, Any] = {}
    kinds = (torch.Tensor, train.ShardedOptimizer) if train else torch.Tensor
    # By type, since isinstance would ask lazy proxies for their class.
    for value in [value for value in gc.get_objects() if issubclass(type(value), kinds)]:
        if not isinstance(value, torch.Tensor):
            found |= {
                id(p): p for p in _grouped(value) if isinstance(p, torch.Tensor) and p.is_leaf
            }
        elif memories and _is_parameter(value) and _memory(value) in memories:
            found[id(value)] = value
    return list(found.values())


def _is_parameter(tensor: Any) -> bool:
    return can_have(tensor) or isinstance(tensor, sys.modules["torch"].nn.Parameter)


def _grouped(optimizer: Any) -> list[Any]:
    # One whose constructor raised has no groups, and may live on in a traceback.
    return [param for group in getattr(optimizer, "param_groups", ()) for param in group["params"]]


def _memory(tensor: Any) -> int:
    try:
        return int(tensor.untyped_storage().data_ptr())
    except (RuntimeError, ValueError):  # Sparse tensors and lazy parameters have no storage.
        return 0
