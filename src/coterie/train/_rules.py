"""The two kinds of element-wise optimizer, as they are run on a rank's shards."""

from __future__ import annotations

import functools
import inspect
import numbers
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from coterie._arrays import tensors
from coterie._arrays.inputs import Input
from coterie.train import _arrays
from coterie.train._pieces import is_vector
from coterie.train._shards import HeldRange

Options = dict[str, Any]

# A trial can't judge all of these, since some take no plain step on a dense vector at all.
_NOT_ELEMENT_WISE = ("Adafactor", "LBFGS", "Muon", "SparseAdam")


def is_torch_class(optimizer: object) -> bool:
    if "torch" not in sys.modules or not isinstance(optimizer, type):
        return False
    return issubclass(optimizer, sys.modules["torch"].optim.Optimizer)


def check(optimizer: Any, of_torch: bool) -> None:
    if is_torch_class(optimizer):
        if not of_torch:
            raise TypeError(f"{optimizer.__name__} needs tensors, and the parameters are arrays")
        if any(base.__name__ in _NOT_ELEMENT_WISE for base in optimizer.__mro__):
            raise TypeError(
                f"{optimizer.__name__} doesn't treat each element of a dense gradient by itself, "
                "so it would take other steps on shards"
            )
        return
    called = optimizer.func if isinstance(optimizer, functools.partial) else optimizer
    if not callable(called) or isinstance(called, type):
        raise TypeError(
            "optimizer must be a class such as torch.optim.Adam, or a function "
            f"update(param, grad, state, **options), not {optimizer!r}. Options go after it."
        )


def options_of(group: Options) -> Options:
    return {name: value for name, value in group.items() if name != "params"}


class FunctionRule:
    """`update(param, grad, state, **options)`.

    `group_indices` has each held span's parameter group.
    """

    def __init__(
        self,
        update: Any,
        held: list[HeldRange],
        group_indices: list[int],
        param_groups: list[Options],
    ) -> None:
        for group in param_groups:
            _require_callable_with(update, options_of(group))
        self._update, self._held, self._group_indices = update, held, group_indices
        self.states: list[dict[str, Any]] = [{} for _ in held]

    def step(self, param_groups: list[Options], used: Sequence[bool]) -> None:
        options = [options_of(group) for group in param_groups]
        for held, group_index, state in zip(
            self._held, self._group_indices, self.states, strict=True
        ):
            if not used[held.span.param]:
                continue
            result = self._update(held.values, held.gradient, state, **options[group_index])
            if result is not None and result is not held.values:
                raise TypeError("the optimizer must change its first argument in place")
            _secure(state, held)


class TorchRule:
    """An instance of a torch.optim class, whose parameters are the held spans."""

    def __init__(
        self,
        optimizer: Any,
        held: list[HeldRange],
        group_indices: list[int],
        param_groups: list[Options],
        defaults: Options,
    ) -> None:
        self._held = held
        groups: list[Options] = [options_of(group) | {"params": []} for group in param_groups]
        for one, group_index in zip(held, group_indices, strict=True):
            groups[group_index]["params"].append(one.values)
        self.inner = optimizer(groups, **defaults)

    def fill_in(self, param_groups: list[Options]) -> None:
        """Give `param_groups` the options as the inner optimizer has them, with its defaults."""
        for outer, inner in zip(param_groups, self.inner.param_groups, strict=True):
            outer.update(options_of(inner))

    @property
    def states(self) -> list[dict[str, Any]]:
        return [self.inner.state[held.values] for held in self._held]

    def step(self, param_groups: list[Options], used: Sequence[bool]) -> None:
        for outer, inner in zip(param_groups, self.inner.param_groups, strict=True):
            inner.update(options_of(outer))
        for held in self._held:
            held.values.grad = held.gradient if used[held.span.param] else None
        self.inner.step()
        self.fill_in(param_groups)  # Some count their steps there.
        for held, state in zip(self._held, self.states, strict=True):
            _secure(state, held)


def _secure(state: dict[str, Any], held: HeldRange) -> None:
    """Check what a step left in `state`, and copy what the next step would overwrite."""
    for name, entry in state.items():
        require_element_wise(name, entry, held.span.length)
        if is_vector(entry) and (_overlaps(entry, held.gradient) or _overlaps(entry, held.values)):
            state[name] = _arrays.copy(entry)


def require_element_wise(name: object, entry: Any, length: int) -> None:
    if is_vector(entry):
        fits, found = tuple(entry.shape) == (length,), f"has shape {tuple(entry.shape)}"
    else:
        scalar = entry is None or isinstance(entry, numbers.Number | np.generic)
        fits, found = scalar or _arrays.is_array(entry), f"is a {type(entry).__name__}"
    if not fits or not isinstance(name, str):
        raise ValueError(
            f"the optimizer's state[{name!r}] {found}. Each entry must have a string as its key, "
            f"and be a number or have a value for each of the {length} elements."
        )


def _require_callable_with(update: Any, options: Options) -> None:
    try:
        inspect.signature(update).bind("param", "grad", "state", **options)
    except TypeError as error:
        arguments = ", ".join(["param, grad, state", *(f"{name}=..." for name in options)])
        raise TypeError(f"the optimizer can't be called with ({arguments}): {error}") from None
    except ValueError:  # Some compiled functions have no signature to check.
        pass


def _overlaps(entry: Any, vector: Any) -> bool:
    if tensors.is_tensor(entry) and tensors.is_tensor(vector):
        return bool(0 <= entry.data_ptr() - vector.data_ptr() < vector.nbytes)
    return np.may_share_memory(Input.of(entry).view, Input.of(vector).view)
