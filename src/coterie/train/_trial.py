"""Runs an optimizer on small made-up arrays, without a trace in the program's own state."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import random
import sys
import types
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from coterie._arrays.inputs import NDArray, Shape
from coterie.train import _arrays
from coterie.train._rules import Options, is_torch_class

LENGTH = 29
# Enough steps for what starts late, such as RAdam's rectification or Lookahead's first jump. The
# gradients grow, to cross any threshold for clipping without drowning the steps that follow.
_GRADIENT_SCALES = (1e-5, 1e-5, 1e-2, 1e-2, 1.0, 1.0, 1.0, 1.0, 1e2, 1e2, 1e6, 1e6)

_CONTAINERS = (list, dict, set, collections.deque)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


class StepResult(NamedTuple):
    """Flat NumPy copies of what a step left."""

    values: NDArray
    change: NDArray
    state: dict[str, Any]


class Run(NamedTuple):
    """The steps that were taken, and what ended them early."""

    steps: list[StepResult]
    error: Exception | None

    def is_finite(self) -> bool:
        return self.error is None and all(np.isfinite(step.values).all() for step in self.steps)


def made_up(shape: Shape, dtype: str, scale: float = 1.0) -> tuple[NDArray, list[NDArray]]:
    """Parameters of about the size `scale`, and a gradient for each step. Always the same ones."""
    rng = np.random.default_rng(0)

    def draw(size: float) -> NDArray:
        values: NDArray = size * rng.standard_normal(shape)
        if dtype.startswith("complex"):
            values = values + 1j * size * rng.standard_normal(shape)
        return values.astype(dtype)

    return draw(scale), [draw(size) for size in _GRADIENT_SCALES]


class Trial:
    """An optimizer with its options. Its runs share whatever it keeps outside `state`."""

    def __init__(self, optimizer: Any, defaults: Options, options: Options, of_torch: bool) -> None:
        self._optimizer = _private_copy(optimizer)
        self._defaults, self._options = _private_values(defaults), _private_values(options)
        self._of_torch = of_torch

    def run(
        self, start: NDArray, gradients: Sequence[NDArray], state: dict[str, Any] | None = None
    ) -> Run:
        steps: list[StepResult] = []
        before = start.reshape(-1)
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            try:
                for param, entries in self._steps(start, gradients, state or {}):
                    values = _flat_copy(param)
                    copies = {name: _flat_copy(entry) for name, entry in entries.items()}
                    steps.append(StepResult(values, values - before, copies))
                    before = values
            except Exception as error:
                return Run(steps, error)
        return Run(steps, None)

    def _steps(
        self, start: NDArray, gradients: Sequence[NDArray], state: dict[str, Any]
    ) -> Iterator[tuple[Any, dict[str, Any]]]:
        param, *grads = (_arrays.converted(x.copy(), self._of_torch) for x in (start, *gradients))
        if not is_torch_class(self._optimizer):
            for grad in grads:
                self._optimizer(param, grad, state, **self._options)
                yield param, state
            return
        inner = self._optimizer([self._options | {"params": [param]}], **self._defaults)
        inner.state[param].update(state)
        for grad in grads:
            param.grad = grad
            inner.step()
            yield param, inner.state[param]


@contextlib.contextmanager
def random_states_kept() -> Iterator[None]:
    """Put the global generators back, from which an optimizer that adds noise may draw."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(legacy=False), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch is not None:
            torch.set_rng_state(states[2])


def _flat_copy(entry: Any) -> Any:
    if not _arrays.is_array(entry):
        return entry
    array = _arrays.as_numpy(entry)
    return array.flatten() if array.ndim else array.item()


def _private_copy(optimizer: Any) -> Any:
    """The same code with its own counters, logs and generators, as far as it names them itself."""
    if isinstance(optimizer, type):
        return optimizer
    if isinstance(optimizer, functools.partial):
        arguments, keywords = map(_private, optimizer.args), _private_values(optimizer.keywords)
        return functools.partial(_private_copy(optimizer.func), *arguments, **keywords)
    if isinstance(optimizer, types.MethodType):
        return types.MethodType(optimizer.__func__, _private_copy(optimizer.__self__))
    if isinstance(optimizer, types.FunctionType):
        code, names = optimizer.__code__, optimizer.__globals__
        own = names | {name: _private(names[name]) for name in code.co_names if name in names}
        defaults = tuple(map(_private, optimizer.__defaults__ or ()))
        cells = tuple(map(_private_cell, optimizer.__closure__ or ()))
        function = types.FunctionType(code, own, None, defaults, cells)
        function.__kwdefaults__ = _private_values(optimizer.__kwdefaults__ or {})
        return function
    with contextlib.suppress(TypeError):  # Compiled code may have no copy, or no attributes.
        if (twin := copy.copy(optimizer)) is not optimizer:
            vars(twin).update(_private_values(vars(twin)))
            return twin
    return optimizer


def _private_cell(cell: types.CellType) -> types.CellType:
    try:
        return types.CellType(_private(cell.cell_contents))
    except ValueError:  # The variable has no value yet.
        return types.CellType()


def _private_values(values: dict[str, Any]) -> dict[str, Any]:
    return {name: _private(value) for name, value in values.items()}


def _private(value: Any) -> Any:
    """A copy, unless it could be large: the function may refer to the model itself."""
    torch_generator = getattr(sys.modules.get("torch"), "Generator", ())
    if _arrays.is_array(value) and not value.shape:
        return _arrays.copy(value)
    if isinstance(value, (_GENERATORS, torch_generator)) and type(value) is not random.SystemRandom:
        return copy.deepcopy(value)
    return copy.copy(value) if isinstance(value, _CONTAINERS) else value
