"""Arrays on this process's NVIDIA GPUs, and copies of them. Nothing here communicates.

This module tells them from other arrays. The rest are loaded on first use.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from coterie._arrays import descriptors, inputs
from coterie._arrays.inputs import Input, Kind, NDArray, Spec

if TYPE_CHECKING:
    from coterie._cuda import host_copies as host_copies
    from coterie._cuda import location as location
    from coterie._cuda import windows as windows

_MODULES = ("host_copies", "location", "windows")

_DLPACK_CUDA = (2, 13)  # Device memory, and managed memory.
_NEVER = frozenset({np.ndarray, type(None), bool, int, float, complex, list, tuple, dict})


def is_device(value: Any) -> bool:
    if type(value) in _NEVER:
        return False
    if (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor):
        return bool(value.is_cuda) and torch.version.hip is None
    if hasattr(value, "__dlpack_device__"):
        try:
            return value.__dlpack_device__()[0] in _DLPACK_CUDA
        except (BufferError, RuntimeError):
            return False  # The path for host arrays raises a clear error.
    return hasattr(value, "__cuda_array_interface__")


def involves(x: object, out: object) -> bool:
    return is_device(x) or (out is not None and is_device(out))


def among(*collections: Any) -> bool:
    """Whether an argument is a device array, or a list or mapping that has one."""
    for each in collections:
        if isinstance(each, list | tuple):
            # The first tells a list of numbers, which may be long, from one of arrays.
            if each and type(each[0]) not in (int, float) and any(map(is_device, each)):
                return True
        elif is_device(each) or (isinstance(each, Mapping) and any(map(is_device, each.values()))):
            return True
    return False


def on_host(value: object, what: str) -> Input:
    """As `Input.of`, but a device array is copied.

    Its `kind` is then a `GpuLocation`, for `wrap`.
    """
    if not is_device(value):
        return Input.of(value, what)
    from coterie._cuda import host_copies

    return host_copies.staged(value, what)


def wrap(array: NDArray, name: str, kind: Any) -> Any:
    """As `arrays.wrap`, but a `GpuLocation` gets a copy on its GPU."""
    if isinstance(kind, Kind):
        return inputs.wrap(array, name, kind)
    from coterie._cuda import host_copies

    return host_copies.upload(kind, array, name)


def decode(descriptor: bytes) -> tuple[Spec, Any]:
    """As `descriptors.decode`, but an array from a GPU gets a `GpuLocation` if it can."""
    if descriptor[0] & descriptors.ON_GPU:
        from coterie._cuda.location import GpuLocation

        if (place := GpuLocation.for_descriptor(descriptor)) is not None:
            return descriptors.spec_of(descriptor), place
        descriptor = descriptors.for_host(descriptor)
    return descriptors.decode(descriptor)


def unpack(descriptor: bytes, data: NDArray) -> Any:
    """As `descriptors.unpack`, with that choice of where the array goes."""
    spec, kind = decode(descriptor)
    return wrap(np.ndarray(spec.shape, spec.dtype, data), spec.name, kind)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")
