"""Arrays on this process's NVIDIA GPUs, and copies of them. Nothing here communicates.

All but `detection` is loaded on first use.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from coterie._arrays import descriptors, inputs
from coterie._arrays.inputs import Input, Kind, NDArray, Spec
from coterie._cuda.detection import among as among
from coterie._cuda.detection import involves as involves
from coterie._cuda.detection import is_device as is_device
from coterie._system import lazy

if TYPE_CHECKING:
    from coterie._cuda import host_copies as host_copies
    from coterie._cuda import location as location
    from coterie._cuda import windows as windows

_MODULES = ("host_copies", "location", "windows")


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
    __getattr__ = lazy.modules_of(__name__, _MODULES)
