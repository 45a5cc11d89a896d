"""Measures and rescales gradients in place."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from coterie._arrays import tensors
from coterie._arrays.inputs import NDArray, Output
from coterie._native import train as loops
from coterie._sparse.rows import SparseRows
from coterie.train import _arrays


class Gradient:
    """A dense or sparse one. Those with equal `identity` are the same memory."""

    def __init__(self, value: Any, what: str = "a gradient") -> None:
        self._value = value
        if isinstance(value, SparseRows):
            value = value.values
        elif tensors.is_tensor(value):
            value = value.detach()._values() if value.is_sparse else value.detach()
        output = Output(value, what)
        _arrays.require_floats(output.spec, what)
        view, self._spec = output.view, output.spec
        if not output.is_dense:  # It may only be transposed, as with torch's channels_last.
            view = view.transpose(np.argsort(view.strides)[::-1])
        self.view, self.what = view, what
        layout = view.size if view.flags.c_contiguous else (view.shape, view.strides)
        self.identity: Hashable = view.__array_interface__["data"][0], self._spec.name, layout

    @property
    def dtype(self) -> str:
        return self._spec.name

    def multiply(self, factor: float) -> bool:
        """Returns whether every element was finite."""
        dense = self._dense()
        finite = loops.multiply(dense, self._spec.name, factor)
        if dense is not self.view:
            self.view[...] = dense
        return finite

    def sum_squares(self) -> float:
        # Entries of one row add up before they are squared.
        if isinstance(self._value, SparseRows):
            return Gradient(_arrays.copy(self._value.merged().values)).sum_squares()
        if _arrays.is_sparse(self._value):
            return Gradient(self._value.detach().coalesce().values()).sum_squares()
        return loops.sum_squares(self._dense(), self._spec.name)

    def _dense(self) -> NDArray:
        return np.require(self.view, self._spec.dtype, ["C", "A"])


def listed(values: Any, name: str) -> list[tuple[str, Any]]:
    """What an array, a sequence or a dict holds, with words for the place of each."""
    if _arrays.is_array(values) or isinstance(values, SparseRows):
        return [(name, values)]
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a sequence or a dict, not {type(values).__name__}")
    if inspect.isgenerator(values) and inspect.getgeneratorstate(values) == inspect.GEN_CLOSED:
        raise ValueError(f"{name} is a generator that has been used up; keep its items in a list")
    pairs = values.items() if isinstance(values, Mapping) else enumerate(values)
    return [(f"{name}[{key!r}]", value) for key, value in pairs]


def collect(gradients: Any, name: str = "gradients") -> dict[Hashable, Gradient]:
    """Each gradient once, by identity. A torch parameter stands for its `grad`."""
    found = {}
    for what, value in listed(gradients, name):
        if _is_parameter(value):
            value = value.grad
        if value is not None:
            gradient = Gradient(value, what)
            found[gradient.identity] = gradient
    return found


def require_disjoint(gradients: Iterable[Gradient]) -> None:
    """Raise if two gradients share memory, which would be counted and scaled twice."""
    each = list(gradients)
    if pair := _arrays.overlapping([gradient.view for gradient in each]):
        raise ValueError(
            f"{each[pair[0]].what} and {each[pair[1]].what} share a part of their memory; "
            "list a buffer or its parts, but not both"
        )


def _is_parameter(value: Any) -> bool:
    if not tensors.is_tensor(value):
        return False
    trained = value.requires_grad and value.is_leaf
    return trained or isinstance(value, sys.modules["torch"].nn.Parameter)
