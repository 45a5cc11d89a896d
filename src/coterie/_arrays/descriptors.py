"""The dtype and shape that travel with an array whose receiver may not know them.

native/communicator/array.hpp has the format. The first byte is the sender's kind of array, with
ON_GPU set for one on a GPU. The descriptor of SparseRows describes the dense table.
"""

from __future__ import annotations

import functools
import importlib.util
from typing import Any

import numpy as np

from coterie import _native
from coterie._arrays import dtypes, tensors
from coterie._arrays.inputs import Kind, NDArray, Spec, wrap

ON_GPU = 0x80
OFFER = 0x40  # The array is still on its GPU, and the data says how to get it.
LIBRARY = 0x3F

_LIBRARIES = {Kind.TORCH: "torch", Kind.JAX: "jax"}


def encode(spec: Spec, kind: int = Kind.NUMPY, sparse: bool = False) -> bytes:
    return _native.describe(kind, sparse, spec.name, spec.dtype.itemsize, spec.shape)


@functools.lru_cache(maxsize=1024)
def decode(descriptor: bytes, kind: Kind | None = None) -> tuple[Spec, Kind]:
    """The array's type, and the kind to give it: `kind`, or else the sender's if possible."""
    name, itemsize, shape = _native.read_descriptor(descriptor)
    if kind is None:
        kind = Kind(descriptor[0])
        if kind in _LIBRARIES and importlib.util.find_spec(_LIBRARIES[kind]) is None:
            kind = Kind.NUMPY
    if kind is Kind.TORCH and not tensors.has_dtype(name):
        kind = Kind.NUMPY
    dtype = dtypes.stand_in(name, itemsize) if kind is Kind.TORCH else dtypes.named(name)
    if dtype.hasobject:  # NumPy would lay it over any bytes.
        raise ValueError(f"what arrived claims to be of dtype {name}, which no rank sends")
    return Spec(name, dtype, shape), kind


def spec_of(descriptor: bytes) -> Spec:
    """For elements that are only moved, and so need no dtype of NumPy's."""
    name, itemsize, shape = _native.read_descriptor(descriptor)
    return Spec(name, dtypes.stand_in(name, itemsize), shape)


def is_sparse(descriptor: bytes) -> bool:
    return descriptor[1:2] == b"S"


def is_offer(descriptor: bytes) -> bool:
    return bool(descriptor[0] & OFFER)


def for_host(descriptor: bytes) -> bytes:
    """That of an array on a GPU, as a rank with none takes it."""
    library = descriptor[0] & LIBRARY
    return bytes([library if library in _LIBRARIES else Kind.NUMPY]) + descriptor[1:]


def unpack(descriptor: bytes, data: NDArray, kind: Kind | None = None) -> Any:
    """The dense host array that it describes, as a view of `data` where its kind allows."""
    spec, kind = decode(descriptor, kind)
    return wrap(np.ndarray(spec.shape, spec.dtype, data), spec.name, kind)
