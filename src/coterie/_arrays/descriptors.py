"""Forms: the dtype and shape that travel with an array whose receiver may not know them.

A form is one byte for the sender's kind of array, "A", and `itemsize;shape;dtype;` as text.
That of SparseRows has "AS", and describes the dense table.
A pickled object's is a zero byte and "O". For an array on a GPU, the first byte has ON_GPU set.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from coterie._arrays import dtypes, tensors
from coterie._arrays.inputs import Input, Kind, NDArray, Output, Shape, Spec, wrap
from coterie._calls.recipe import LARGEST_GUESS, Blocks, Draft

ANY_ARRAY = b"A"
SPARSE = b"AS"
OBJECT = b"\0O"
ON_GPU = 0x80
OFFER = 0x40  # The array is still on its GPU, and the data says how to get it.
LIBRARY = 0x3F

_LIBRARIES = {Kind.TORCH: "torch", Kind.JAX: "jax"}


@functools.lru_cache(maxsize=1024)
def encode(spec: Spec, kind: int = Kind.NUMPY, mark: bytes = ANY_ARRAY) -> bytes:
    shape = ",".join(map(str, spec.shape))
    return bytes([kind]) + mark + f"{spec.dtype.itemsize};{shape};{spec.name};".encode()


@functools.lru_cache(maxsize=1024)
def decode(form: bytes, kind: Kind | None = None) -> tuple[Spec, Kind]:
    """The array's type, and the kind to give it: `kind`, or else the sender's if possible."""
    itemsize, shape, name = _parse(form)
    if kind is None:
        kind = Kind(form[0])
        if kind in _LIBRARIES and importlib.util.find_spec(_LIBRARIES[kind]) is None:
            kind = Kind.NUMPY
    if kind is Kind.TORCH and not tensors.has_dtype(name):
        kind = Kind.NUMPY
    dtype = dtypes.stand_in(name, itemsize) if kind is Kind.TORCH else dtypes.named(name)
    if dtype.hasobject or min(shape, default=0) < 0:  # NumPy would lay either over any bytes.
        raise ValueError(f"what arrived claims to be {in_words(form)}, which no rank sends")
    return Spec(name, dtype, shape), kind


def spec_of(form: bytes) -> Spec:
    """For elements that are only moved, and so need no dtype of NumPy's."""
    itemsize, shape, name = _parse(form)
    return Spec(name, dtypes.stand_in(name, itemsize), shape)


def is_sparse(form: bytes) -> bool:
    return form.startswith(SPARSE, 1)


def is_offer(form: bytes) -> bool:
    return bool(form[0] & OFFER)


def for_host(form: bytes) -> bytes:
    """The form of an array on a GPU, as a rank with none takes it."""
    library = form[0] & LIBRARY
    return bytes([library if library in _LIBRARIES else Kind.NUMPY]) + form[1:]


def shape_of(form: bytes) -> Shape:
    return _parse(form)[1]


def in_words(form: bytes) -> str:
    if form == OBJECT:
        return "an object"
    _, shape, name = _parse(form)
    return f"{'SparseRows of ' * is_sparse(form)}{name}{list(shape)}"


@functools.lru_cache(maxsize=1024)
def _parse(form: bytes) -> tuple[int, Shape, str]:
    itemsize, shape, name = form[1:-1].lstrip(SPARSE).decode().split(";", 2)
    return int(itemsize), tuple(int(n) for n in shape.split(",") if n), name


def unpack(form: bytes, data: NDArray, offset: int = 0, kind: Kind | None = None) -> Any:
    """The dense host array that `form` describes, as a view of `data` where its kind allows."""
    spec, kind = decode(form, kind)
    return wrap(np.ndarray(spec.shape, spec.dtype, data, offset), spec.name, kind)


Unpack = Callable[[bytes, NDArray], Any]
"""Makes a value from its form and its bytes."""

_UNPACK_AS = {kind: functools.partial(unpack, kind=kind) for kind in Kind}


class Expectation(NamedTuple):
    """What a rank that receives one described array knows beforehand. Recipes depend on it."""

    spec: Spec | None = None  # That of `out`, or a guess.
    unpack: Unpack = unpack

    @classmethod
    def of(
        cls, source: Input | None, target: Output | None, unpack: Unpack = unpack
    ) -> Expectation:
        """The result is of the kind of `source`. `unpack` is for a rank that passes no array."""
        if target is not None:
            return cls(target.spec)
        if source is None:
            return cls(None, unpack)
        guesses = source.kind is Kind.NUMPY and source.view.nbytes <= LARGEST_GUESS
        return cls(source.spec if guesses else None, _UNPACK_AS[source.kind])

    def apply(self, draft: Draft) -> Draft:
        draft.learned, draft.described, draft.settle = 1, True, self._settle
        if self.spec is not None:
            draft.expected_form = encode(self.spec)[1:]
            draft.result = self.spec.shape, self.spec.dtype
        return draft

    def _settle(
        self, out: NDArray | None, data: NDArray, blocks: Blocks, forms: list[bytes], *_: object
    ) -> Any:
        if out is not None:
            raise ValueError(f"out is {self.spec}, but what arrived is {in_words(forms[0])}")
        return self.unpack(forms[0], data)


Arrival = tuple[bytes, NDArray, int]
"""A form, and the buffer and offset at which its array lies."""


def arrivals(
    out: None, data: NDArray, blocks: Blocks, forms: list[bytes], *_: object
) -> list[Arrival]:
    """The `settle` of a call that receives several described arrays."""
    return [(form, data, offset) for form, (offset, _) in zip(forms, blocks, strict=True)]


def deliverer(
    targets: list[Output] | None, kind: Kind | None
) -> Callable[[list[Arrival]], list[Any]]:
    """What turns `arrivals` into a list of arrays, or copies them to `targets`."""

    def deliver(arrived: list[Arrival]) -> list[Any]:
        if targets is None:
            return [unpack(*each, kind=kind) for each in arrived]
        for target, (form, _, _) in zip(targets, arrived, strict=True):
            if encode(target.spec)[1:] != form[1:]:
                words = in_words(form)
                raise ValueError(f"{target.what} is {target.spec}, but what arrived is {words}")
        return [
            target.take(np.ndarray(target.spec.shape, target.spec.dtype, data, offset))
            for target, (_, data, offset) in zip(targets, arrived, strict=True)
        ]

    return deliver
