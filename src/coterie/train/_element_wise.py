"""Finds out by trial whether an optimizer takes the same steps on shards as on whole parameters."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Hashable
from typing import Any

import numpy as np

from coterie._arrays.inputs import NDArray, Shape
from coterie.train import _arrays, _consistency
from coterie.train._parameters import Parameters
from coterie.train._rules import Options, is_torch_class, options_of
from coterie.train._trial import LENGTH, Run, Trial, made_up, random_states_kept

_HEAD, _TAIL = slice(3), slice(3, None)  # The two shards of a trial.
_PARAMETER_SCALES = (1.0, 1e-3, 1e4)
_LONGEST_AXIS = 128  # Adafactor and its like treat smaller matrices element by element.
_LABELS = ("name", "param_names")
# Far above the rounding in which a vector loop differs from its tail, and below any real effect.
_TOLERANCE = 1e-4


class ElementWiseCheck:
    """Tries one optimizer. `group_indices` has each parameter's group."""

    def __init__(
        self, optimizer: Any, defaults: Options, parameters: Parameters, group_indices: list[int]
    ) -> None:
        self._optimizer, self._defaults, self._of_torch = optimizer, defaults, parameters.of_torch
        self._dtypes: dict[int, str] = {}
        # A torch optimizer may look at a parameter's shape, and a shard has lost that.
        self._shapes: dict[int, dict[int, Shape]] = {
            group_index: {} for group_index in group_indices
        }
        for index in sorted(range(len(group_indices)), key=parameters.sizes.__getitem__):
            group_index, (name, _, shape) = group_indices[index], parameters.specs[index]
            self._dtypes[group_index] = _arrays.stepped_as(name)
            if len(shape) > 1 and is_torch_class(optimizer):
                lengths = [min(max(length, 3), _LONGEST_AXIS) for length in shape[:2]]
                self._shapes[group_index][len(shape)] = (
                    *lengths,
                    *(min(n, 2) or 1 for n in shape[2:]),
                )
        self._passed: set[Hashable] = set()

    def trial(self, options: Options) -> Trial:
        return Trial(self._optimizer, self._defaults, options, self._of_torch)

    def require_element_wise(self, param_groups: list[Options]) -> None:
        """Raise TypeError unless it is, with these options. Like ones are tried only once."""
        for group_index, shapes in self._shapes.items():
            options = options_of(param_groups[group_index])
            mode = [(name, _mode(value)) for name, value in options.items() if name not in _LABELS]
            key = (*mode, self._dtypes[group_index], *shapes)
            if key in self._passed:
                continue
            cases = [((LENGTH,), scale) for scale in _PARAMETER_SCALES]
            with random_states_kept():
                dtype = self._finest_dtype(options, group_index)
                for shape, scale in (*cases, *((shape, 1.0) for shape in shapes.values())):
                    if not self._shards_agree(options, *made_up(shape, dtype, scale)):
                        raise TypeError(self._refusal(group_index, shape))
            self._passed.add(key)

    def behaviour(self, param_groups: list[Options]) -> list[str]:
        """Lines that tell two optimizers apart whose options are alike, as closures can be."""
        group_index = min(self._shapes)
        options = options_of(param_groups[group_index])
        with random_states_kept():
            start, gradients = made_up((LENGTH,), self._finest_dtype(options, group_index))
            trial = self.trial(options)
            run, again = trial.run(start, gradients), trial.run(start, gradients)
        if not _match(run, again, slice(None)):
            return ["the optimizer takes random steps"]
        moves = ", ".join(f"{np.abs(step.change).sum():.4g}" for step in run.steps[4:6])
        return [f"on a trial vector, the optimizer's steps have the lengths {moves}"]

    def _finest_dtype(self, options: Options, group_index: int) -> str:
        """64 bits show even the steps of a tiny rate, but compiled code may insist on its own."""
        own = self._dtypes[group_index]
        finest = "complex128" if own.startswith("complex") else "float64"
        start, gradients = made_up((LENGTH,), finest)
        return own if self.trial(options).run(start, gradients[:1]).error else finest

    def _shards_agree(self, options: Options, start: NDArray, gradients: list[NDArray]) -> bool:
        idle = gradients[-1].copy()  # A shard may well have no gradient where the rest has one.
        idle.reshape(-1)[_HEAD] = 0
        gradients = [*gradients, idle]
        trial = self.trial(options)
        whole = trial.run(start, gradients)
        for part in (_HEAD, _TAIL):
            first, *rest = (array.reshape(-1)[part] for array in (start, *gradients))
            if not _match(whole, trial.run(first, rest), part):
                break
        else:
            return True
        if _match(whole, trial.run(start, gradients), slice(None)):
            return False
        # It adds noise, which falls on other elements in a shard. With the same noise, some
        # elements' steps must not depend on the other elements.
        runs = []
        for factor in (1, -30):
            first, *rest = arrays = [array.copy() for array in (start, *gradients)]
            for array in arrays:
                array.reshape(-1)[_TAIL] *= factor
            with random_states_kept():
                runs.append(self.trial(options).run(first, rest))
        return _match(runs[0], runs[1], _HEAD, _HEAD)

    def _refusal(self, group_index: int, shape: Shape) -> str:
        return (
            f"{name_of(self._optimizer)} doesn't treat each element of a gradient by itself: with "
            f"the options of parameter group {group_index}, it took other steps on the shards "
            f"of a trial array of shape {shape} than on the whole. It may use a norm, a mean, a "
            "shape, or something that it keeps outside its state. Run it unsharded, after a "
            "GradientSync; to clip by the norm, pass step a max_norm."
        )


def name_of(optimizer: Any) -> str:
    if isinstance(optimizer, functools.partial):
        return name_of(optimizer.func)
    return str(getattr(optimizer, "__name__", type(optimizer).__name__))


def _mode(value: Any) -> Hashable:
    """As much of an option as may switch a rule on, as a weight decay does in LARS.

    A schedule changes a number at every step, but hardly ever this.
    """
    if _arrays.is_array(value):
        value = None if value.shape else value.item()
    if isinstance(value, list | tuple):
        return tuple(map(_mode, value))
    if isinstance(value, numbers.Real):
        number = float(value)
        return number > 0, number < 0, math.isinf(number)
    return _consistency.in_words(value)


def _match(one: Run, other: Run, part: slice, other_part: slice = slice(None)) -> bool:
    """Whether a part of one run's elements fared as that of the other's."""
    if len(one.steps) != len(other.steps):
        return False
    for step, twin in zip(one.steps, other.steps, strict=True):
        rounding = 16 * np.finfo(step.values.dtype).eps * np.abs(step.values[part])
        if not _close(step.change[part], twin.change[other_part], rounding):
            return False
        if step.state.keys() != twin.state.keys():
            return False
        for name, entry in step.state.items():
            counterpart = twin.state[name]
            if isinstance(entry, np.ndarray) and isinstance(counterpart, np.ndarray):
                entry, counterpart = entry[part], counterpart[other_part]
            # The first real step says what is wrong with an entry of any other type.
            if isinstance(entry, np.ndarray | numbers.Complex) and not _close(
                entry, counterpart, 0
            ):
                return False
    return True


def _close(one: Any, other: Any, rounding: Any) -> bool:
    if other is None or np.shape(other) != np.shape(one):
        return False
    with np.errstate(all="ignore"):
        one, other = np.asarray(one) * 1.0, np.asarray(other) * 1.0
        slack = rounding + _TOLERANCE * np.max(np.abs(one), where=np.isfinite(one), initial=0)
        is_same = (one == other) | (np.isnan(one) & np.isnan(other))
        return bool((is_same | (np.abs(one - other) <= slack)).all())
