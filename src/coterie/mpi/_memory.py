"""The memory of whatever mpi4py takes for a buffer, as an array; and MPI.buffer."""

from __future__ import annotations

import ctypes
import math
import operator
import os
from typing import Any, Self

import numpy as np

from coterie._arrays.inputs import NDArray
from coterie.mpi._errors import FOR_GPUS, unsupported

_HOST_DEVICES = (1, 3, 11)  # DLPack's numbers for plain memory, and that pinned by CUDA or ROCm.
_DLPACK_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_READ_ONLY = 1

_markers: dict[type, Any] = {}


class _Marker:
    """A constant that stands where a buffer would."""

    __module__ = "coterie.mpi.MPI"
    _name, _address = "", 0

    def __new__(cls) -> Self:
        only: Self = _markers.setdefault(cls, super().__new__(cls))
        return only

    def __int__(self) -> int:
        return self._address

    def __bool__(self) -> bool:
        return bool(self._address)

    def __repr__(self) -> str:
        return self._name

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class BottomType(_Marker):
    _name = "BOTTOM"


class InPlaceType(_Marker):
    _name, _address = "IN_PLACE", 1


class BufferAutomaticType(_Marker):
    _name, _address = "BUFFER_AUTOMATIC", 2


BOTTOM, IN_PLACE, BUFFER_AUTOMATIC = BottomType(), InPlaceType(), BufferAutomaticType()


def memory_of(value: Any, writes: bool) -> NDArray:
    """A contiguous array that lies where `value` does, and keeps it alive."""
    array = value if type(value) is np.ndarray else _array_of(value)
    if array.dtype.hasobject:
        raise TypeError("an array of Python objects is no buffer; use the lower-case calls")
    flags = array.flags
    if flags.forc and (flags.writeable or not writes):
        return array
    error = ValueError if isinstance(value, np.ndarray) else BufferError  # As in mpi4py.
    if flags.forc:
        raise error("the buffer is read-only, and this call writes to it")
    raise error("the buffer is not contiguous; pass a copy, or describe it by Create_vector")


def address_of(array: NDArray) -> int:
    return int(array.__array_interface__["data"][0])


def bytes_of(value: Any, writes: bool) -> NDArray:
    return memory_of(value, writes).ravel("K").view(np.uint8)


def _array_of(value: Any) -> NDArray:
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if value is None or value is BOTTOM:
        return np.empty(0, np.uint8)
    try:
        view = memoryview(value)
    except (TypeError, BufferError):
        if hasattr(value, "__dlpack__"):
            return _from_dlpack(value)
        if hasattr(value, "__cuda_array_interface__"):
            return _from_cuda_interface(value)
        raise TypeError(
            f"expected a buffer or a list that starts with one, not {type(value).__name__}; other "
            "values travel by the lower-case calls"
        ) from None
    try:
        return np.asarray(view)
    except (ValueError, RuntimeError):  # NumPy has no dtype for its format.
        return np.frombuffer(view, f"V{view.itemsize}")


class _Owner:
    """Shows NumPy some memory, and keeps alive what that belongs to."""

    def __init__(self, owner: object, **interface: Any) -> None:
        self.owner, self.__array_interface__ = owner, interface | {"version": 3}


def _array_at(
    owner: object, address: int, read_only: bool, typestr: str, shape: Any, strides: Any = None
) -> NDArray:
    if not math.prod(shape):
        return np.empty(0, typestr)
    data = address, read_only
    return np.asarray(_Owner(owner, data=data, typestr=typestr, shape=shape, strides=strides))


class _Tensor(ctypes.Structure):
    """DLPack's DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("owner", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _capsule_function(name: str, result: Any, *more: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *more)((name, ctypes.pythonapi))


_name_of = _capsule_function("PyCapsule_GetName", ctypes.c_char_p)
_pointer_of = _capsule_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.c_char_p)


def _from_dlpack(value: Any) -> NDArray:
    """np.from_dlpack can't write to what an older library exports, and lacks some dtypes."""
    if value.__dlpack_device__()[0] not in _HOST_DEVICES:
        raise unsupported("buffers on a GPU", FOR_GPUS)
    try:
        capsule = value.__dlpack__(max_version=(1, 0))
    except TypeError:
        capsule = value.__dlpack__()
    name, read_only = _name_of(capsule), False
    if name == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(_pointer_of(capsule, name))
        if versioned.version[0] != 1:
            raise BufferError(f"DLPack {versioned.version[0]} is not known here")
        tensor, read_only = versioned.tensor, bool(versioned.flags & _READ_ONLY)
    else:
        tensor = _Tensor.from_address(_pointer_of(capsule, b"dltensor"))
    size, kind = tensor.bits * tensor.lanes // 8, _DLPACK_KINDS.get(tensor.code, "V")
    if tensor.lanes > 1:  # The widest complex numbers have too many bits for the field.
        kind = "c" if (kind, tensor.lanes) == ("f", 2) else "V"
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = (
        tuple(size * each for each in tensor.strides[: tensor.ndim]) if tensor.strides else None
    )
    # The capsule is not marked as taken, so it frees the tensor when the array goes.
    address = (tensor.data or 0) + tensor.offset
    return _array_at((value, capsule), address, read_only, f"={kind}{size}", shape, strides)


def _from_cuda_interface(value: Any) -> NDArray:
    """That interface describes pinned and managed memory too, which the host can reach."""
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise BufferError("a masked array is no buffer")
    address, read_only = interface["data"]
    layout = interface["typestr"], tuple(interface["shape"]), interface.get("strides")
    array = _array_at(value, address or 0, read_only, *layout)
    if array.size and not _can_read(address):
        raise unsupported("buffers on a GPU", FOR_GPUS)
    return array


def _can_read(address: int) -> bool:
    """The kernel reports a bad address, where this process would crash."""
    with open(os.memfd_create("coterie-probe"), "wb", buffering=0) as file:
        try:
            return file.write((ctypes.c_char * 1).from_address(address)) == 1
        except OSError:
            return False


class buffer(np.ndarray[Any, Any]):
    """Bytes. Only a subclass of a native type can offer the buffer protocol before Python 3.12."""

    __module__ = "coterie.mpi.MPI"

    def __new__(cls, buf: Any = None, /) -> Self:
        return bytes_of(buf, False).view(cls)

    @staticmethod
    def allocate(nbytes: int, clear: bool = False) -> buffer:
        return buffer(np.zeros(nbytes, np.uint8))

    @staticmethod
    def frombuffer(obj: Any, readonly: bool = False) -> buffer:
        made = buffer(memory_of(obj, not readonly))
        return made.toreadonly() if readonly else made

    @staticmethod
    def fromaddress(address: int, nbytes: int, readonly: bool = False) -> buffer:
        if nbytes < 0 or (nbytes and not address):
            raise ValueError("the address is null, or the length is negative")
        return buffer(_array_at(None, address, readonly, "|u1", (nbytes,)))

    address = property(address_of)
    obj = property(lambda self: self.base)
    readonly = property(lambda self: not self.flags.writeable)
    format = property(lambda self: "B")

    def __bool__(self) -> bool:
        return self.size > 0

    def __eq__(self, other: Any) -> Any:
        """Whether another buffer has the same bytes."""
        try:
            return self.data == bytes_of(other, False).data and other is not None
        except TypeError:
            return NotImplemented

    def __ne__(self, other: Any) -> Any:
        return not self == other

    def __getitem__(self, item: Any) -> Any:
        found = super().__getitem__(item)
        return found if isinstance(found, np.ndarray) else int(found)

    def __setitem__(self, item: Any, value: Any) -> None:
        """An int fills the bytes, and a buffer of any dtype is copied to them."""
        is_byte = isinstance(value, int | np.integer)
        super().__setitem__(item, value if is_byte else bytes_of(value, False))

    def cast(self, format: str, shape: Any = None) -> memoryview:
        view: Any = self.data
        cast: memoryview = view.cast(format) if shape is None else view.cast(format, shape)
        return cast

    def toreadonly(self) -> buffer:
        view = self.view()
        view.flags.writeable = False
        return view

    def release(self) -> None:
        """The memory goes with the last reference to it."""


def Alloc_mem(size: int, info: object = None) -> buffer:
    return buffer.allocate(size)


def Free_mem(mem: buffer) -> None:
    mem.release()


def Get_address(location: Any) -> int:
    return 0 if location is None or location is BOTTOM else int(buffer(location).address)


Aint_add, Aint_diff = operator.add, operator.sub
