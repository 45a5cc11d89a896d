"""What differs between array libraries: their current stream, and how their arrays are made."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from coterie._arrays import dtypes, tensors
from coterie._arrays.inputs import Kind, Spec
from coterie._cuda import devices
from coterie._cuda.interface import ArrayLayout


class Location(Protocol):
    """What a library needs of a `GpuLocation`."""

    @property
    def device(self) -> devices.Device: ...
    @property
    def stream(self) -> int: ...
    @property
    def setting(self) -> Any: ...


class Library:
    """Any library, through DLPack or __cuda_array_interface__, and the array API for results."""

    module = ""
    # Its code in descriptors. A `Kind` is also that of its arrays on the host.
    code: int = Kind.NUMPY
    is_mutable = True

    def owns(self, value: object) -> bool:
        return True

    def current_ordinal(self) -> int | None:
        """The GPU on which it would make an array, if there is one."""
        return None

    def ordinal(self, value: Any) -> int | None:
        """None for an empty array that doesn't tell its GPU."""
        if hasattr(value, "__dlpack_device__"):
            return int(value.__dlpack_device__()[1])
        address = value.__cuda_array_interface__["data"][0]
        return devices.driver().ordinal_of(address) if address else None

    def setting(self, ordinal: int, like: Any) -> tuple[int | None, Any]:
        """The calling thread's stream if that is known, and `GpuLocation.setting`."""
        if not hasattr(like, "__array_namespace__"):
            return None, None
        return None, (like.__array_namespace__(), like.device)

    def entered(self, place: Location) -> AbstractContextManager[object]:
        """A context that makes the location's GPU and stream current, on any thread."""
        return contextlib.nullcontext()

    def prepared(self, value: Any, what: str, writing: bool) -> Any:
        """`value` as a plain array whose memory holds its values. Raises if it can't be one."""
        return value

    def layout(self, place: Location, value: Any) -> ArrayLayout:
        """The place's stream is then ordered after the work that makes `value`."""
        gpu = place.device.gpu
        if hasattr(value, "__dlpack__"):
            return gpu.read_dlpack(value, place.stream)
        given = value.__cuda_array_interface__
        dtype = np.dtype(given["typestr"])
        if given.get("mask") is not None or not dtype.isnative or dtype.kind not in "biufc":
            raise TypeError("an array on a GPU must hold plain numbers, with no mask")
        if given.get("stream") is not None:
            gpu.wait(place.stream, gpu.record(given["stream"]))
        (address, read_only), shape = given["data"], tuple(given["shape"])
        return ArrayLayout(
            address, dtype.name, dtype.itemsize, shape, given.get("strides"), read_only
        )

    def functions(self, place: Location) -> Any:
        if place.setting is None:
            raise TypeError(
                "this library has no __array_namespace__ to make arrays on the GPU with; pass "
                "contiguous arrays, and an out= that doesn't overlap them"
            )
        return place.setting[0]

    def empty(self, place: Location, spec: Spec) -> Any:
        xp = self.functions(place)
        return xp.empty(spec.shape, dtype=getattr(xp, spec.name), device=place.setting[1])

    def dense(self, place: Location, value: Any, spec: Spec) -> Any:
        """A copy in C order."""
        copy = self.empty(place, spec)
        self.assign(copy, value)
        return copy

    def assign(self, target: Any, value: Any) -> None:
        target[...] = value

    def moved(self, place: Location, value: Any, source: int, target: int) -> Any:
        return self.functions(place).moveaxis(value, source, target)

    def joined(self, place: Location, values: Sequence[Any], axis: int) -> Any:
        return self.functions(place).concat(values, axis=axis)


class Torch(Library):
    module, code = "torch", Kind.TORCH

    def owns(self, value: object) -> bool:
        return tensors.is_tensor(value)

    def current_ordinal(self) -> int | None:
        cuda = importlib.import_module("torch").cuda
        return int(cuda.current_device()) if cuda.is_available() else None

    def ordinal(self, value: Any) -> int:
        return int(value.device.index)

    def setting(self, ordinal: int, like: Any) -> tuple[int | None, Any]:
        stream = sys.modules["torch"].cuda.current_stream(ordinal)
        return stream.cuda_stream, stream

    @contextlib.contextmanager
    def entered(self, place: Location) -> Iterator[None]:
        cuda = sys.modules["torch"].cuda
        with cuda.device(place.device.ordinal), cuda.stream(place.setting):
            yield

    def prepared(self, value: Any, what: str, writing: bool) -> Any:
        return tensors.plain(value, what, writing).detach()

    def layout(self, place: Location, value: Any) -> ArrayLayout:
        name, dtype = tensors.describe_dtype(value.dtype)
        strides = tuple(step * dtype.itemsize for step in value.stride())
        return ArrayLayout(value.data_ptr(), name, dtype.itemsize, tuple(value.shape), strides)

    def functions(self, place: Location) -> Any:
        return sys.modules["torch"]

    def empty(self, place: Location, spec: Spec) -> Any:
        torch = self.functions(place)
        return torch.empty(spec.shape, dtype=getattr(torch, spec.name), device=place.setting.device)

    def assign(self, target: Any, value: Any) -> None:
        # Whichever thread this is, it may then write to inference tensors too.
        with sys.modules["torch"].inference_mode():
            target.copy_(value)

    def joined(self, place: Location, values: Sequence[Any], axis: int) -> Any:
        return self.functions(place).cat(values, axis)


class CuPy(Library):
    module, code = "cupy", 16

    def owns(self, value: object) -> bool:
        return "cupy" in sys.modules and isinstance(value, sys.modules["cupy"].ndarray)

    def current_ordinal(self) -> int | None:
        cuda = importlib.import_module("cupy").cuda
        return int(cuda.Device().id) if cuda.is_available() else None

    def ordinal(self, value: Any) -> int:
        return int(value.device.id)

    def setting(self, ordinal: int, like: Any) -> tuple[int | None, Any]:
        with devices.device(ordinal).gpu.current():
            stream = sys.modules["cupy"].cuda.get_current_stream()
        return stream.ptr, stream

    @contextlib.contextmanager
    def entered(self, place: Location) -> Iterator[None]:
        # CuPy's own `with` blocks don't restore what `use()` had selected. They end on the default
        # stream, and on GPU 0, where that opens a context.
        with place.device.gpu.current():
            before = sys.modules["cupy"].cuda.get_current_stream()
            if before == place.setting:
                yield
                return
            try:
                place.setting.use()
                yield
            finally:
                before.use()

    def layout(self, place: Location, value: Any) -> ArrayLayout:
        return ArrayLayout(
            value.data.ptr, value.dtype.name, value.itemsize, value.shape, value.strides
        )

    def functions(self, place: Location) -> Any:
        return sys.modules["cupy"]

    def empty(self, place: Location, spec: Spec) -> Any:
        return self.functions(place).empty(spec.shape, dtypes.named(spec.name))

    def joined(self, place: Location, values: Sequence[Any], axis: int) -> Any:
        return self.functions(place).concatenate(values, axis)


class Jax(Library):
    module, code = "jax", Kind.JAX
    is_mutable = False

    def owns(self, value: object) -> bool:
        return "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array)

    def current_ordinal(self) -> int | None:
        jax = importlib.import_module("jax")
        device = jax.config.jax_default_device
        if not isinstance(device, jax.Device):  # None, or the name of a platform.
            device = jax.local_devices(backend=device)[0]
        return int(device.local_hardware_id) if device.platform == "gpu" else None

    def setting(self, ordinal: int, like: Any) -> tuple[int | None, Any]:
        jax = sys.modules["jax"]
        found = [d for d in jax.local_devices(backend="gpu") if d.local_hardware_id == ordinal]
        return None, (jax.numpy, found[0])

    @contextlib.contextmanager
    def entered(self, place: Location) -> Iterator[None]:
        # Even with `device=`, JAX makes an array on its default device, and then copies it.
        with sys.modules["jax"].default_device(place.setting[1]):
            yield

    def empty(self, place: Location, spec: Spec) -> Any:
        xp, device = place.setting
        zeros = xp.zeros(spec.shape, dtypes.named(spec.name), device=device)
        return zeros if spec.shape else zeros.copy()  # A scalar might be a shared constant.

    def dense(self, place: Location, value: Any, spec: Spec) -> Any:
        return value.copy()


KNOWN: list[Library] = [Torch(), CuPy(), Jax(), Library()]
