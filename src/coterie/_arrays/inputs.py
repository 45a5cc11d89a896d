"""Whatever the user passes, as the contiguous NumPy array that the core needs, and back."""

from __future__ import annotations

import functools
import importlib
import math
import sys
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from coterie._arrays import dtypes, lists, meaning, tensors

NDArray = np.ndarray[Any, Any]
Shape = tuple[int, ...]

NUMBERS = (np.generic, int, float, complex, list, tuple, range)
"""Inputs that have no memory of their own, and from which an array is made."""

_DLPACK_HOST_DEVICES = (1, 3, 11)  # Plain memory, and that pinned by CUDA or ROCm.


class Kind(IntEnum):
    """What an input was, and so what its result should be."""

    NUMPY = 0
    SWAPPED = 1  # NumPy, in the other byte order
    NUMPY_SCALAR = 2
    PYTHON_SCALAR = 3
    TORCH = 4
    JAX = 5


def in_words(name: str, shape: Shape, any_axis: int | None = None) -> str:
    lengths = ("*" if axis == any_axis else str(length) for axis, length in enumerate(shape))
    return f"{name}[{', '.join(lengths)}]"


class Spec(NamedTuple):
    """An array's type. `dtype` holds its elements, and only stands in for some of torch's."""

    name: str
    dtype: dtypes.DType
    shape: Shape

    def __str__(self) -> str:
        return in_words(self.name, self.shape)

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def shaped(self, *shape: int) -> Spec:
        return Spec(self.name, self.dtype, shape)


class Input(NamedTuple):
    """`view` is the user's memory, with any strides."""

    view: NDArray
    spec: Spec
    kind: Kind

    @classmethod
    def of(cls, value: object, what: str = "x") -> Input:
        view, name, kind = _view(value, what, writing=False)
        return cls(view, _spec(view, name), kind)

    def dense(self) -> NDArray:
        return _dense(self.view, self.spec)


class Output:
    """An `out` argument."""

    def __init__(self, value: Any, what: str = "out") -> None:
        self.value = value
        self.what = what
        self.view, name, kind = _view(value, what, writing=True)
        self._hold = tensors.hold_memory(self.view)  # `take` may write to it much later.
        self.spec = _spec(self.view, name)
        if not self.view.flags.writeable or kind is Kind.JAX:
            raise ValueError(f"{what} is read-only")
        self.is_dense = _is_dense(self.view) and not dtypes.has_gaps(self.view.dtype)
        if not self.is_dense and _repeats_elements(self.view):
            raise ValueError(f"{what} is a view in which several elements share their memory")

    def expect(self, spec: Spec) -> Output:
        check_fit(self.what, self.spec, spec)
        return self

    def dense(self) -> NDArray:
        """Where the core writes: the user's memory if that will do."""
        return self.view if self.is_dense else np.empty(self.spec.shape, self.spec.dtype)

    def take(self, result: NDArray, length: int | None = None, axis: int = 0) -> Any:
        """Fill `out`, or its first `length` along `axis`, from `result`, and return that."""
        is_whole = length is None or length == self.spec.shape[axis]
        start: Any = ... if is_whole else (slice(None),) * axis + (slice(length),)
        if result is not self.view:
            self.view[start] = result.view(self.spec.dtype)[start]
        # Buffers can't all be sliced, so they give an array.
        sliceable = isinstance(self.value, np.ndarray) or tensors.is_tensor(self.value)
        return self.filled() if is_whole else (self.filled() if sliceable else self.view)[start]

    def filled(self) -> Any:
        """What holds the result, once that is in `view`. A tensor may have moved meanwhile."""
        is_tensor = tensors.is_view_of(self.view, self.value)
        return tensors.owner(self.view) if is_tensor else self.value


# The binding calls these three.


def converted_input(value: object, what: str) -> tuple[NDArray, str, int]:
    """Its elements in the machine's byte order, the name of their dtype, and its kind."""
    view, spec, kind = value if isinstance(value, Input) else Input.of(value, what)
    return view if _is_native(view.dtype) else _dense(view, spec), spec.name, int(kind)


def converted_output(value: object, what: str) -> tuple[NDArray, str, Callable[..., Any]]:
    """Where the core writes, the name of the dtype, and `Output.take` of that."""
    if isinstance(value, Input):  # Coterie's own, whose dtype may stand in for another.
        return value.view, value.spec.name, lambda: value.view
    target = Output(value, what)
    suits = _is_native(target.view.dtype) and not dtypes.has_gaps(target.view.dtype)
    array = target.view if suits else target.dense()
    return array, target.spec.name, functools.partial(target.take, array)


def first_of(value: Any, length: int, axis: int) -> Any:
    return value[(slice(None),) * axis + (slice(length),)]


def check_fit(what: str, out: Spec, result: Spec) -> None:
    if out.name != result.name:
        raise TypeError(f"{what} has dtype {out.name}, but the result is {result}")
    if out.shape != result.shape:
        raise ValueError(f"{what} is {out}, but the result is {result}")


def wrap(array: NDArray, name: str, kind: int) -> Any:
    """A result as an object of the given kind. Only a 0-d one becomes a scalar."""
    kind = Kind(kind)
    if kind is Kind.TORCH:
        return tensors.wrap(array, name)
    if kind is Kind.JAX:
        jax = sys.modules.get("jax") or importlib.import_module("jax")
        if not _jax_keeps(jax, array.dtype, jax.config.jax_enable_x64):
            return array
        # device_put takes three times as long, and jnp.asarray compiles for each new shape.
        return jax.make_array_from_callback(array.shape, _jax_host(jax), lambda _: array)
    # astype would widen strings of no length, and so make any amount of memory from no data.
    if kind is Kind.SWAPPED and array.dtype.names is None and array.itemsize:
        return array.astype(array.dtype.newbyteorder())
    if array.ndim or kind not in (Kind.PYTHON_SCALAR, Kind.NUMPY_SCALAR):
        return array
    # As a Python value, a date from another rank could be a bare integer.
    return array.item() if kind is Kind.PYTHON_SCALAR and array.dtype.kind in "biufc" else array[()]


@functools.cache
def _jax_host(jax: Any) -> Any:
    return jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0])


@functools.lru_cache(maxsize=256)
def _jax_keeps(jax: Any, dtype: dtypes.DType, has_64_bits: bool) -> bool:
    """Unless its 64-bit mode is on, JAX would silently cut another rank's values to 32 bits."""
    try:
        return bool(jax.dtypes.result_type(dtype) == dtype)
    except TypeError:
        return False


def _view(value: Any, what: str, writing: bool) -> tuple[NDArray, str, Kind]:
    if type(value) is np.ndarray:
        view, kind = value, Kind.NUMPY
    elif tensors.is_tensor(value):
        return *tensors.view(value, what, writing), Kind.TORCH
    else:
        view, kind = _view_other(value, what, writing)
    if not _is_native(view.dtype) and kind is Kind.NUMPY:
        kind = Kind.SWAPPED
    return view, dtypes.name_of(view.dtype), kind


def _view_other(value: Any, what: str, writing: bool) -> tuple[NDArray, Kind]:
    if isinstance(value, NUMBERS):
        if writing:
            raise _unwritable(value, what)
        return _from_numbers(value, what)
    if "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array):
        if value.sharding != _jax_host(sys.modules["jax"]):
            _require_host(value, what)
        return np.asarray(value), Kind.JAX
    meaning.check(value, what)
    if isinstance(value, np.ndarray):
        return np.asarray(value), Kind.NUMPY
    if hasattr(value, "__dlpack_device__"):
        _require_host(value, what)
    if hasattr(value, "__dlpack__"):
        try:
            return np.from_dlpack(value), Kind.NUMPY
        except (BufferError, RuntimeError) as error:
            raise TypeError(f"{what} can't be read through DLPack: {error}") from error
    if hasattr(value, "__cuda_array_interface__"):
        raise TypeError(f"{what} is in GPU memory; {tensors.ELSEWHERE}")
    try:
        buffer = memoryview(value)
    except TypeError:
        if writing:
            raise _unwritable(value, what) from None
        if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
            return _converted(value, what), Kind.NUMPY
        raise TypeError(
            f"{what} must be an array, a tensor, a buffer, a number or a list of numbers, not "
            f"{type(value).__name__}; other values travel by the calls that end in _object"
        ) from None
    return np.asarray(buffer), Kind.NUMPY


def _converted(value: Any, what: str) -> NDArray:
    """What an object says that it is as an array, which may be a masked one or the like."""
    interface = getattr(value, "__array_interface__", None)
    if isinstance(interface, dict) and interface.get("mask") is not None:
        raise TypeError(f"{what} is masked, and its mask would be lost; pass an array without one")
    array = np.asanyarray(value)
    if type(array) is not np.ndarray:
        meaning.check(array, f"the array that {what} gives")
    return np.asarray(array)


def _unwritable(value: object, what: str) -> TypeError:
    return TypeError(f"{what} must be an array that can be written to, not {type(value).__name__}")


def contents_of(value: Any, what: str) -> lists.Contents:
    """For one of NUMBERS."""
    return lists.Contents(value, what, _view_inside)


def kind_of_numbers(value: object) -> Kind:
    if isinstance(value, np.generic):
        return Kind.NUMPY_SCALAR
    return Kind.NUMPY if isinstance(value, list | tuple | range) else Kind.PYTHON_SCALAR


def _from_numbers(value: Any, what: str) -> tuple[NDArray, Kind]:
    plain = type(value) in (bool, float) or (type(value) is int and abs(value) < 2**63)
    if plain or isinstance(value, np.generic):
        return np.asarray(value), kind_of_numbers(value)
    return contents_of(value, what).exact(), kind_of_numbers(value)


def _view_inside(value: Any, what: str) -> NDArray:
    """An array in a list, in its true dtype."""
    if tensors.is_tensor(value):
        try:
            view, name = tensors.view(value, what, False)
        except ValueError as error:
            raise TypeError(f"a list must hold only numbers: {error}") from error
        return view if dtypes.name_of(view.dtype) == name else view.view(dtypes.named(name))
    return _view(value, what, writing=False)[0]


def _require_host(value: Any, what: str) -> None:
    try:
        device = value.__dlpack_device__()[0]
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{what} is not in one piece of host memory: {error}") from error
    if device not in _DLPACK_HOST_DEVICES:
        raise TypeError(f"{what} is not in host memory; {tensors.ELSEWHERE}")


def _is_native(dtype: dtypes.DType) -> bool:
    return dtype.isnative or dtype.names is not None  # Records travel as they are.


def _spec(view: NDArray, name: str) -> Spec:
    dtype = view.dtype
    return Spec(name, dtype if _is_native(dtype) else dtype.newbyteorder("="), view.shape)


def _is_dense(view: NDArray) -> bool:
    flags = view.flags
    return flags.c_contiguous and flags.aligned and _is_native(view.dtype)


def _dense(view: NDArray, spec: Spec) -> NDArray:
    return view if _is_dense(view) else np.array(view, spec.dtype, order="C")


def _repeats_elements(view: NDArray) -> bool:
    """Whether some of its elements overlap, as in a broadcast or a sliding window."""
    axes = sorted((abs(step), n) for step, n in zip(view.strides, view.shape, strict=True) if n > 1)
    reach, nested = view.itemsize, True
    for step, n in axes:
        nested &= step >= reach
        reach += step * (n - 1)
    if nested or view.size == 0:
        return False
    if reach < view.nbytes:
        return True
    # The axes interleave, and only the offsets themselves can tell.
    offsets = functools.reduce(np.add.outer, [step * np.arange(n) for step, n in axes])
    return bool(np.diff(np.sort(offsets, axis=None)).min() < view.itemsize)
