"""torch tensors as NumPy arrays and back, without importing torch before the user has."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from coterie import _native
from coterie._arrays import dtypes
from coterie._native import tensors as native

ELSEWHERE = (
    "copy it to host memory first. A Group's calls also take arrays on NVIDIA GPUs, but on no "
    "other device, after pip install '.[cuda]' in a clone of Coterie"
)


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_dtype(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].dtype)


def has_dtype(name: str) -> bool:
    return is_dtype(getattr(importlib.import_module("torch"), name, None))


@functools.cache
def describe_dtype(dtype: Any) -> tuple[str, dtypes.DType]:
    name = str(dtype).removeprefix("torch.")
    return name, dtypes.stand_in(name, dtype.itemsize)


def view(tensor: Any, what: str, writing: bool) -> tuple[np.ndarray[Any, Any], str]:
    """The tensor's elements and the name of its dtype. The array keeps that memory valid."""
    torch = sys.modules["torch"]
    _introduce(torch)
    if not tensor.is_cpu:
        raise TypeError(f"{what} is on device {tensor.device}; {ELSEWHERE}")
    tensor = plain(tensor, what, writing)
    name, dtype = describe_dtype(tensor.dtype)
    if tensor.numel() == 0:
        return np.empty(tuple(tensor.shape), dtype), name
    # Tensor.numpy() would forbid resizing the tensor's storage for ever.
    hold = native.hold_tensor(tensor)
    return _native.array_at(hold, hold.address, dtype, tensor.shape, tensor.stride()), name


def is_view_of(array: np.ndarray[Any, Any], value: object) -> bool:
    """Whether `view` made the array from `value`."""
    hold: object = array.base
    return isinstance(hold, native.TensorHold) and hold.tensor is value


hold_memory = native.hold_memory


def hold_under(array: np.ndarray[Any, Any]) -> native.TensorHold | None:
    """For an array that lies in a tensor's memory."""
    hold = hold_memory(array)
    return hold if isinstance(hold, native.TensorHold) else None


def plain(tensor: Any, what: str, writing: bool) -> Any:
    """A tensor whose elements are just what its memory holds."""
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(
            f"{what} is a sparse, nested or quantized tensor; pass a dense one, or for a sparse "
            "one coterie.SparseRows.from_torch of it"
        )
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{what} requires grad, and this call would cut its graph. Use the differentiable "
            "collectives in coterie.torch, or pass .detach(), or call under torch.no_grad()"
        )
    if tensor.is_conj() or tensor.is_neg():
        if writing:
            raise ValueError(f"{what} is a conjugated or negated view, which can't be written")
        tensor = tensor.resolve_conj().resolve_neg()
    if tensor.numel() == 0:
        return tensor
    if not _has_memory(torch, tensor):
        raise TypeError(
            f"{what} is a {type(tensor).__name__} with no memory of its own; pass a plain tensor"
        )
    require_room(tensor, what)
    if writing:
        # Autograd then refuses a backward pass that needs the old values, as after `copy_`.
        torch.autograd.graph.increment_version(tensor)
    return tensor


@functools.cache
def _introduce(torch: Any) -> None:
    """Let the binding read the tensors that `view` would take as they are."""
    if (exchange := getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)) is not None:
        types = torch.Tensor, torch.nn.Parameter
        autograd = torch.is_grad_enabled, torch._C._increment_version
        native.introduce(*types, exchange, *autograd, torch.from_numpy)


def _has_memory(torch: Any, tensor: Any) -> bool:
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    try:
        return bool(tensor.untyped_storage().nbytes() and tensor.data_ptr())
    except RuntimeError:  # The wrappers of torch.func have no storage to ask for.
        return False


def require_room(tensor: Any, what: str) -> None:
    """torch itself doesn't check that a storage is still long enough for its tensor."""
    count = tensor.numel()
    length = count if tensor.is_contiguous() else _span(tensor.shape, tensor.stride())
    end = (tensor.storage_offset() + length) * tensor.itemsize
    if count and end > tensor.untyped_storage().nbytes():
        raise ValueError(f"{what} reaches beyond its storage, which has been freed or made shorter")


def _span(shape: Sequence[int], steps: Sequence[int]) -> int:
    """The number of elements from the first to the last."""
    return 1 + sum((n - 1) * step for n, step in zip(shape, steps, strict=True))


def wrap(array: np.ndarray[Any, Any], name: str) -> Any:
    torch = sys.modules.get("torch") or importlib.import_module("torch")
    _introduce(torch)
    dtype = getattr(torch, name)
    if array.size == 0:
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    tensor = torch.from_numpy(array.view(dtypes.stand_in(name, array.itemsize)))
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def owner(view: np.ndarray[Any, Any]) -> Any:
    """Finishes a call that wrote to a tensor's `view`, and gives a tensor that has the result.

    If the storage has moved meanwhile, the result follows it. A tensor that was given another
    storage keeps the values of that one, and the result is then a new tensor.
    """
    hold = cast(native.TensorHold, view.base)
    if not hold.has_moved():
        return hold.tensor
    torch = sys.modules["torch"]
    now = native.hold_tensor(torch.empty(0, dtype=torch.uint8, device="cpu").set_(hold.storage))
    offset, steps = hold.address - hold.start, [each // view.itemsize for each in view.strides]
    end = offset + _span(view.shape, steps) * view.itemsize
    if now.start != hold.start and end <= hold.storage.nbytes():
        _native.array_at(now, now.start + offset, view.dtype, view.shape, steps)[...] = view
        if hold.tensor.data_ptr() == now.start + offset:
            return hold.tensor
    return wrap(view.copy(), describe_dtype(hold.dtype)[0])
