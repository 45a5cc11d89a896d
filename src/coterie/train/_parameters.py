"""A model's parameters, and the checks on gradients that are said to be theirs."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Set
from typing import Any

from coterie._arrays import dtypes, tensors
from coterie._arrays.inputs import Input
from coterie._sparse.rows import SparseRows
from coterie.train import _arrays

Entry = tuple[Hashable | None, Any]


def entries(params: Any) -> list[Entry]:
    """Each parameter with its name, if it has one."""
    if isinstance(params, Mapping):
        return list(params.items())
    if _arrays.is_array(params) or isinstance(params, Set) or not isinstance(params, Iterable):
        raise TypeError(
            "params must be a sequence or a dict of arrays, in the same order on all ranks, not "
            f"{type(params).__name__}"
        )
    return [entry if _is_named(entry) else (None, entry) for entry in params]


def _is_named(entry: object) -> bool:
    return isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[0], str)


def grouped(params: Any) -> tuple[Parameters, list[int], list[dict[str, Any]]]:
    """Of parameters that may come in groups as in torch: all, each one's group, and the groups."""
    found = entries(params)
    groups: list[Any] = [group for name, group in found if name is None and isinstance(group, dict)]
    if len(groups) < len(found):
        return Parameters(found), [0] * len(found), [{"params": [array for _, array in found]}]
    found, group_indices = [], []
    for group_index, group in enumerate(groups):
        if "params" not in group:
            raise ValueError(f"parameter group {group_index} has no entry 'params'")
        some = entries([group["params"]] if _arrays.is_array(group["params"]) else group["params"])
        groups[group_index] = group | {"params": [array for _, array in some]}
        found += some
        group_indices += [group_index] * len(some)
    return Parameters(found), group_indices, groups


class Parameters:
    """A parameter's key is its name, or without names its position."""

    def __init__(self, found: list[Entry]) -> None:
        if not found:
            raise ValueError("params is empty; if it is an iterator, it may have been used up")
        self.named = found[0][0] is not None
        self.keys = [name if self.named else i for i, (name, _) in enumerate(found)]
        self.arrays = [array for _, array in found]
        self.of_torch = tensors.is_tensor(self.arrays[0])
        self._indices = {key: i for i, key in enumerate(self.keys)}
        if len(self._indices) < len(found) or any((n is None) == self.named for n, _ in found):
            raise ValueError("either no parameter has a name, or each must have one of its own")
        self.specs = []
        for key, array in zip(self.keys, self.arrays, strict=True):
            what = f"parameter {key!r}"
            if not hasattr(array, "shape") or tensors.is_tensor(array) != self.of_torch:
                raise TypeError(
                    f"{what} is a {type(array).__name__}; all must be arrays, or all tensors"
                )
            self.specs.append(Input.of(_arrays.plain(array, what), what).spec)
            _arrays.require_floats(self.specs[-1], what)
        self.sizes = [math.prod(spec.shape) for spec in self.specs]

    def __len__(self) -> int:
        return len(self.keys)

    def index(self, key: Hashable) -> int:
        if key not in self._indices:
            known = "its name" if self.named else f"its position, 0 to {len(self) - 1}"
            raise ValueError(f"there is no parameter {key!r}; a parameter is known by {known}")
        return self._indices[key]

    def in_words(self) -> list[str]:
        return [f"parameter {key!r} is {s}" for key, s in zip(self.keys, self.specs, strict=True)]

    def flat(self, index: int) -> Any:
        """A parameter's values as a vector, only for reading: it may be a copy."""
        return _arrays.plain(self.arrays[index]).reshape(-1)

    def laid_out(self, members: Iterable[int], flat: Any) -> dict[int, Any]:
        """Views of `flat`, end to end, in the shapes of the parameters at these indices."""
        views, start = {}, 0
        for index in members:
            views[index] = flat[start : start + self.sizes[index]].reshape(self.specs[index].shape)
            start += self.sizes[index]
        return views

    def gradients(self, values: Any) -> list[Any]:
        """A gradient or None for each parameter: from a sequence, a dict, or the tensors' own."""
        if values is None and self.of_torch:
            given = [param.grad for param in self.arrays]
        elif isinstance(values, Mapping):
            given = [None] * len(self)
            for key, value in values.items():
                given[self.index(key)] = value
        elif isinstance(values, Iterable) and not _arrays.is_array(values):
            given = list(values)
        else:
            raise TypeError(
                f"gradients must be a sequence or a dict like params, not {type(values).__name__}"
            )
        if len(given) != len(self):
            raise ValueError(f"there are {len(given)} gradients for {len(self)} parameters")
        return [None if value is None else self.gradient(i, value) for i, value in enumerate(given)]

    def gradient(self, index: int, value: Any) -> Any:
        """`value` as a plain array or as SparseRows, provided that it fits the parameter."""
        what, spec = f"the gradient of parameter {self.keys[index]!r}", self.specs[index]
        if _arrays.is_sparse(value):
            rows = value if isinstance(value, SparseRows) else SparseRows.from_torch(value.detach())
            values = _arrays.converted(rows.values, self.of_torch)
            gradient = SparseRows(rows.rows, values, rows.height)
            shape = (rows.height, *values.shape[1:])
        elif hasattr(value, "shape") and tensors.is_tensor(value) == self.of_torch:
            gradient = values = _arrays.plain(value, what)
            shape = tuple(values.shape)
        else:
            wanted = "a tensor" if self.of_torch else "an array"
            raise TypeError(f"{what} must be {wanted}, not {type(value).__name__}")
        if self.of_torch:
            name = tensors.describe_dtype(values.dtype)[0]
        else:
            name = dtypes.name_of(values.dtype)
        if name != spec.name:
            raise TypeError(f"{what} has dtype {name}, but the parameter is {spec}")
        if shape != spec.shape:
            raise ValueError(f"{what} has shape {shape}, but the parameter is {spec}")
        return gradient
