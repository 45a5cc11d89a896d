"""The calls into CUDA's driver, as `interface.py` describes them.

They work in each GPU's primary context, which torch, CuPy and JAX use too, and leave the calling
thread's current one as it was.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver as cu

from coterie._cuda import interface
from coterie._errors import CoterieError


def _call(function: Any, *arguments: object) -> Any:
    """The bindings return a status, and then the result if there is one."""
    status, *results = function(*arguments)
    if status != cu.CUresult.CUDA_SUCCESS:
        raise CoterieError(f"CUDA's {function.__name__} failed with {status.name}")
    return results[0] if results else None


class Event:
    def __init__(self, handle: Any) -> None:
        self.handle, self._pid = handle, os.getpid()

    def done(self) -> bool:
        (status,) = cu.cuEventQuery(self.handle)
        if status not in (cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_NOT_READY):
            raise CoterieError(f"work on the GPU failed with {status.name}")
        return bool(status == cu.CUresult.CUDA_SUCCESS)

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # The interpreter may be ending.
            if self._pid == os.getpid():
                cu.cuEventDestroy(self.handle)


class Gpu:
    def __init__(self, ordinal: int) -> None:
        device = _call(cu.cuDeviceGet, ordinal)
        self.uuid = bytes(_call(cu.cuDeviceGetUuid, device).bytes).hex()
        self.name: str = _call(cu.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        self._device, self._context = device, None

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        if self._context is None:  # It takes memory on the GPU, which only a user should pay.
            self._context = _call(cu.cuDevicePrimaryCtxRetain, self._device)
        _call(cu.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    def _call(self, function: Any, *arguments: object) -> Any:
        with self.current():
            return _call(function, *arguments)

    def new_stream(self) -> int:
        return int(self._call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def drop_stream(self, stream: int) -> None:
        self._call(cu.cuStreamDestroy, stream)

    def is_capturing(self, stream: int) -> bool:
        status = self._call(cu.cuStreamIsCapturing, stream)
        return bool(status != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)

    def record(self, stream: int) -> Event:
        with self.current():
            event = Event(_call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            _call(cu.cuEventRecord, event.handle, stream)
        return event

    def wait(self, stream: int, event: interface.Event) -> None:
        assert isinstance(event, Event)
        self._call(cu.cuStreamWaitEvent, stream, event.handle, 0)

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        self._call(cu.cuMemcpyAsync, target, source, size, stream)

    def pin(self, size: int) -> int:
        return int(self._call(cu.cuMemHostAlloc, size, cu.CU_MEMHOSTALLOC_PORTABLE))

    def read_dlpack(self, value: object, stream: int) -> interface.ArrayLayout:
        try:
            from cuda.core.utils import StridedMemoryView
        except ImportError as error:
            raise TypeError(f"this array needs cuda-core ({error}): {interface.INSTALL}") from None
        with self.current():
            view = StridedMemoryView.from_dlpack(value, stream)
        dtype, steps = view.dtype, view.strides
        assert dtype is not None
        strides = None if steps is None else tuple(step * dtype.itemsize for step in steps)
        return interface.ArrayLayout(
            view.ptr, dtype.name, dtype.itemsize, view.shape, strides, view.readonly, view
        )


class Driver:
    def __init__(self) -> None:
        try:
            _call(cu.cuInit, 0)
        except (CoterieError, RuntimeError) as error:  # The second, if there is no libcuda.
            raise interface.UnavailableError(
                f"CUDA doesn't start ({str(error).splitlines()[0]}); it needs a GPU, NVIDIA's "
                "driver, and a release of cuda-bindings that the driver supports"
            ) from None

    def count(self) -> int:
        return int(_call(cu.cuDeviceGetCount))

    def gpu(self, ordinal: int) -> Gpu:
        return Gpu(ordinal)

    def ordinal_of(self, address: int) -> int:
        attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return int(_call(cu.cuPointerGetAttribute, attribute, address))

    def nccl(self) -> interface.Nccl:
        try:
            from coterie._cuda.nccl import Nccl
        except ImportError as error:
            raise interface.UnavailableError(f"{error}: {interface.INSTALL}") from None
        return Nccl()
