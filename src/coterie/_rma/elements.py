"""The arguments of a window's calls, as the arrays and numbers that the core needs."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from coterie import _cuda
from coterie._arrays import checks, dtypes, tensors
from coterie._arrays.inputs import Input, Kind, NDArray, Output, Spec
from coterie._calls import ops

if TYPE_CHECKING:
    from coterie._cuda.windows import HostCopy


class Verb(IntEnum):
    """As in native/rma/queue.hpp."""

    WRITE = 0
    READ = 1
    ACCUMULATE = 2
    FETCH_ADD = 3
    COMPARE_SWAP = 4


class Elements:
    """The type of a window's elements."""

    def __init__(self, spec: Spec) -> None:
        self.name, self.dtype = spec.name, spec.dtype
        self._stands_in = dtypes.name_of(spec.dtype) != spec.name
        self._plain = None if self._stands_in or spec.dtype.names else spec.dtype
        self._ops: dict[str, int] = {}

    def op(self, op: object) -> int:
        name = ops.op_name(op)
        if name not in self._ops:
            if name == "avg":
                raise ValueError("a window can't know what to divide by for op='avg'; use 'sum'")
            self._ops[name] = ops.reduction(name, self.name, 1).op
        return self._ops[name]

    def source(self, x: Any, what: str = "x", *, in_place: bool = False) -> NDArray:
        """`x` as a plain array. With `in_place`, an array's own memory must do."""
        if type(x) is np.ndarray and x.dtype is self._plain:
            flags = x.flags
            if flags.c_contiguous and flags.aligned:
                return x
        source = _cuda.on_host(x, what)
        if source.kind is Kind.PYTHON_SCALAR or isinstance(x, list | tuple | range):
            return self._convert(source.view, what)
        self._check(source.spec, what)
        dense = source.dense()
        if in_place and dense is not source.view:
            raise ValueError(_needs_plain(what))
        return dense

    def is_plain_target(self, out: Any) -> bool:
        return type(out) is np.ndarray and out.dtype is self._plain and out.flags.carray

    def target(self, out: Any, *, in_place: bool = False) -> Output:
        target = Output(out)
        self._check(target.spec, "out")
        if in_place and not target.is_dense:
            raise ValueError(_needs_plain("out"))
        return target

    def host_copy(self, value: Any, what: str, writing: bool, in_place: bool) -> HostCopy:
        """The host copy of an array on a GPU."""
        host_copy = _cuda.windows.HostCopy(value, what, writing, in_place)
        self._check(host_copy.spec, what)
        return host_copy

    def gpu_target(self, out: Any) -> tuple[NDArray, Callable[[], Any]]:
        """Where the core writes for an `out` on a GPU, and what then fills that."""
        place = _cuda.location.GpuLocation.of(out, "out")
        target = place.read(out, "out", writing=True)
        self._check(target.spec, "out")
        array = np.empty(target.spec.shape, target.spec.dtype)

        def finish() -> Any:
            _cuda.host_copies.fill(place, target, array)
            return out

        return array, finish

    def atomic(self, **operands: Any) -> NDArray:
        """Room for an atomic's result, followed by its operands."""
        if self.name not in ops.DTYPES:
            raise TypeError(f"a window of {self.name} has no atomics; they need numbers")
        cells = np.zeros(3, self.dtype)
        for cell, (what, value) in enumerate(operands.items(), 1):
            if type(value) is int and self.dtype.kind in "iu" and not self._stands_in:
                try:
                    cells[cell] = value
                    continue
                except OverflowError:
                    pass  # `source` raises the error for it.
            array = self.source(value, what)
            if array.size != 1:
                raise ValueError(f"{what} must be one number, but has shape {array.shape}")
            cells[cell : cell + 1] = array.reshape(1).view(self.dtype)
        return cells

    def old_value(self, cells: NDArray, like: Any) -> Any:
        """An atomic's result, of the kind of its operand."""
        if type(like) is int and not self._stands_in:
            return cells.item(0)
        source = _cuda.on_host(like, "value")
        if source.kind is Kind.PYTHON_SCALAR:
            return (tensors.wrap(cells, self.name) if self._stands_in else cells)[0].item()
        return _cuda.wrap(
            cells[:1].view(source.spec.dtype).reshape(source.spec.shape), self.name, source.kind
        )

    def _check(self, spec: Spec, what: str) -> None:
        if spec.name != self.name:
            raise TypeError(f"{what} has dtype {spec.name}, but the window holds {self.name}")

    def _convert(self, numbers: NDArray, what: str) -> NDArray:
        """Python's numbers take the window's dtype, unless that would drop a part of them."""
        kinds = "bifc"
        own = "f" if "float" in self.name else self.dtype.kind.replace("u", "i")
        given = numbers.dtype.kind.replace("u", "i")
        if numbers.size and not 0 <= kinds.find(given) <= kinds.find(own):
            raise TypeError(f"{what} holds {numbers.dtype}, but the window holds {self.name}")
        if self._stands_in:
            torch = importlib.import_module("torch")
            tensor = torch.tensor(numbers).to(getattr(torch, self.name))
            converted, values = Input.of(tensor).dense(), tensor.to(torch.complex128).numpy()
        else:
            with np.errstate(over="ignore"):
                converted = values = np.array(numbers, self.dtype, order="C")
        # As objects, ints and floats compare exactly.
        if given == "i" and np.any(lost := values.astype(object) != numbers.astype(object)):
            raise ValueError(f"{what} has {numbers[lost][0]}, beyond {self.name}")
        return converted


def offset(value: object) -> int:
    number = value if type(value) is int else checks.integer(value, "offset")
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"offset {number} is out of range for any window")
    return number


def columns(**named: Any) -> list[NDArray]:
    """Arrays of int64 of one length. A single number stands for a whole column of it."""
    views = {}
    for what, value in named.items():
        source = _cuda.on_host(value, what)
        if source.view.size and not source.spec.name.startswith(("int", "uint")):
            raise TypeError(f"{what} must be integers, not {source.spec.name}")
        if source.view.ndim > 1:
            raise ValueError(f"{what} must have one dimension, but has shape {source.view.shape}")
        views[what] = source.view
    lengths = {what: len(view) for what, view in views.items() if view.ndim}
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"{what} has {length}" for what, length in lengths.items())
        raise ValueError(f"each block needs one entry in each array, but {counts}")
    count = max(lengths.values(), default=1)
    return [
        np.require(view, np.int64, ["C", "A"]) if view.ndim else np.full(count, view, np.int64)
        for view in views.values()
    ]


def _needs_plain(what: str) -> str:
    return (
        f"{what} must be contiguous, aligned and in the machine's byte order, since it is used in "
        "place; make it so with np.ascontiguousarray"
    )
