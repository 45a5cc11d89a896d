"""The library, GPU and stream of a call's arrays, and their memory as contiguous spans."""

from __future__ import annotations

import contextlib
import importlib.util
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from coterie._arrays import descriptors, dtypes
from coterie._arrays.inputs import Spec
from coterie._cuda import devices, libraries
from coterie._cuda.detection import is_device
from coterie._cuda.interface import ArrayLayout, Event, UnavailableError
from coterie._errors import CoterieError

_last_ordinal: int | None = None


class MemorySpan(NamedTuple):
    address: int
    size: int

    def part(self, start: int, most: int) -> MemorySpan:
        return MemorySpan(self.address + start, max(0, min(most, self.size - start)))

    def overlaps(self, other: MemorySpan) -> bool:
        return self.address - other.size < other.address < self.address + self.size


NOWHERE = MemorySpan(0, 0)


class Array(NamedTuple):
    """A library's array, and its memory."""

    value: Any
    spec: Spec
    layout: ArrayLayout

    @property
    def span(self) -> MemorySpan:
        """Its bytes, if it `is_dense`."""
        return MemorySpan(self.layout.address, self.spec.nbytes)

    @property
    def is_dense(self) -> bool:
        if self.layout.strides is None or not self.spec.nbytes:
            return True
        step = self.layout.itemsize
        for length, stride in zip(self.spec.shape[::-1], self.layout.strides[::-1], strict=True):
            if length > 1 and stride != step:
                return False
            step *= length
        return True

    def rows(self, counts: tuple[int, ...] | list[int]) -> list[Array]:
        """Its first blocks along axis 0. Their `value` is still the whole."""
        address, rest, blocks = self.layout.address, self.spec.shape[1:], []
        for count in counts:
            layout = self.layout._replace(address=address, shape=(count, *rest))
            blocks.append(Array(self.value, self.spec.shaped(count, *rest), layout))
            address += count * math.prod(rest) * self.layout.itemsize
        return blocks


@dataclass(frozen=True, eq=False)
class GpuLocation:
    """A library, a GPU, and the stream that was current there. It serves as an input's `Kind`."""

    library: libraries.Library
    device: devices.Device
    stream: int
    is_callers: bool  # Otherwise the library doesn't tell its stream, and this one is Coterie's.
    setting: Any

    @classmethod
    def of(cls, value: object, what: str) -> GpuLocation:
        global _last_ordinal
        try:
            devices.driver()
        except UnavailableError as error:
            raise TypeError(f"{what} is on a GPU, but {error}") from None
        library = _library_of(value)
        if (ordinal := library.ordinal(value)) is not None:
            _last_ordinal = ordinal
        return cls._on(library, _last_ordinal or 0, value)

    @classmethod
    def for_descriptor(cls, descriptor: bytes) -> GpuLocation | None:
        """Where to put an array from another rank's GPU.

        None if this rank lacks the library or a GPU.
        """
        code = descriptor[0] & descriptors.LIBRARY
        library = next((each for each in libraries.KNOWN if each.code == code), None)
        if library is None or not library.module or not importlib.util.find_spec(library.module):
            return None
        try:
            devices.driver()
        except UnavailableError:
            return None
        if (current := library.current_ordinal()) is None:
            return None
        # A library's current GPU is the thread's, and this may be one of Coterie's threads.
        return cls._on(library, current if _last_ordinal is None else _last_ordinal, None)

    @classmethod
    def _on(cls, library: libraries.Library, ordinal: int, like: object) -> GpuLocation:
        device = devices.device(ordinal)
        stream, setting = library.setting(ordinal, like)
        if stream is not None and device.gpu.is_capturing(stream):
            raise ValueError("this call also works on the host, so a CUDA graph can't capture it")
        stream, is_callers = (device.proxy, False) if stream is None else (stream, True)
        return cls(library, device, stream, is_callers, setting)

    def __index__(self) -> int:
        """The first byte of a descriptor."""
        return descriptors.ON_GPU | self.library.code

    def read(self, value: object, what: str, writing: bool = False) -> Array:
        if not is_device(value):
            raise TypeError(
                f"{what} is not on a GPU, but other arrays of this call are; move it there"
            )
        library = _library_of(value)
        if library is not self.library or library.ordinal(value) not in (self.device.ordinal, None):
            raise TypeError(f"{what} must be of one library and on one GPU with the other arrays")
        with library.entered(self):
            array = self._array(library.prepared(value, what, writing))
        if writing and (array.layout.read_only or not library.is_mutable):
            raise ValueError(f"{what} is read-only")
        steps = zip(array.spec.shape, array.layout.strides or (), strict=False)
        if writing and array.spec.nbytes and any(n > 1 and not step for n, step in steps):
            raise ValueError(f"{what} is a view in which several elements share their memory")
        return array

    def dense(self, array: Array, source: int = 0, target: int = 0) -> Array:
        """In C order, with axis `source` moved to `target`."""
        if source == target and array.is_dense:
            return array
        with self.library.entered(self):
            if source != target:
                array = self._array(self.library.moved(self, array.value, source, target))
            if not array.is_dense:
                array = self._made(self.library.dense(self, array.value, array.spec), array.spec)
        return array

    def empty(self, spec: Spec) -> Array:
        """Other streams may use it only after the work that is now in this location's."""
        with self.library.entered(self):
            return self._made(self.library.empty(self, spec), spec)

    @contextlib.contextmanager
    def fenced(self, ends: Sequence[Event] = ()) -> Iterator[None]:
        """On an error, make the caller's stream wait for the writes that the call has started."""
        try:
            yield
        except BaseException:
            gpu = self.device.gpu
            with contextlib.suppress(CoterieError):
                for end in (*ends, gpu.record(self.device.up)):
                    gpu.wait(self.stream, end)
            raise

    def _array(self, value: object) -> Array:
        layout = self.library.layout(self, value)
        dtype = dtypes.stand_in(layout.dtype, layout.itemsize)
        return Array(value, Spec(layout.dtype, dtype, layout.shape), layout)

    def _made(self, value: object, spec: Spec) -> Array:
        array = self._array(value)
        # Unless its 64-bit mode is on, JAX narrows a dtype without a word.
        if (array.spec.name, array.spec.shape) != (spec.name, spec.shape) or not array.is_dense:
            raise TypeError(f"this library can't make a contiguous {spec}; it made {array.spec}")
        return array


def _library_of(value: object) -> libraries.Library:
    return next(each for each in libraries.KNOWN if each.owns(value))
