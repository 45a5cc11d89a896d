"""Validates stored options and optimizer state, before any of it is loaded.

Only the optimizer knows what it needs, so it is tried on them. Each check raises ValueError.
"""

from __future__ import annotations

import inspect
import numbers
import sys
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from coterie._arrays.inputs import Input
from coterie.train import _arrays
from coterie.train._element_wise import ElementWiseCheck
from coterie.train._pieces import copy_scalar, is_vector
from coterie.train._rules import Options, is_torch_class
from coterie.train._trial import LENGTH, Run, made_up

_MILD = slice(4, 8)  # Those of a trial's gradients that are of ordinary size.


def checksum(state: dict[str, Any], float32: Any) -> int:
    """Of what is stored for a parameter. It is the same for tensors as for NumPy arrays."""
    total = 0
    for name, entry in [*sorted(state.items()), ("", float32)]:
        if is_vector(entry):
            words = Input.of(_arrays.plain(entry)).spec.name
            total = zlib.crc32(_arrays.as_bytes(entry).data, total)
        else:
            words = "None" if entry is None else repr(complex(_number(entry)))
        total = zlib.crc32(f"{name}={words}".encode(), total)
    return total


class Expectations:
    """What an optimizer needs to go on with a parameter group's `stored` options."""

    def __init__(
        self,
        optimizer: Any,
        examiner: ElementWiseCheck,
        stored: Options,
        own: Options,
        needed: Options,
    ) -> None:
        """`own` are the group's present options, and `needed` those that the optimizer reads."""
        self._element_wise_check, self._own, self._options = examiner, own, own | stored
        is_torch = is_torch_class(optimizer)
        self._fresh_runs: dict[str, Run] = {}
        for name, value in needed.items():
            # Each release of torch adds a few switches, which an older one didn't store.
            is_switch = is_torch and (value is None or isinstance(value, bool))
            if name not in stored and not is_switch:
                raise ValueError(f"option {name!r} is missing. If it is new, add it to the state")
        for name, value in stored.items():
            if any(number != number for number in _numbers(value)):
                raise ValueError(f"option {name!r} is NaN")
            if len({_kind(value), _kind(own.get(name))} - {None}) > 1:
                raise ValueError(f"option {name!r} is {value!r}, and must be {_kind(own[name])}")
        if is_torch and not _objection(optimizer, own):
            # A schedule may end at zero or just below, where a constructor could not begin.
            settings = own | {n: v for n, v in stored.items() if not _is_about_zero(v)}
            if objection := _objection(optimizer, settings):
                raise ValueError(objection)

    def require_usable_options(self, dtype: str) -> None:
        fresh = self._fresh(dtype)
        if not fresh.is_finite() and self._run(self._own, dtype).is_finite():
            raise ValueError(f"with them, {_failure(fresh)}")

    def require_entries(self, state: dict[str, Any], dtype: str) -> None:
        """Those that the optimizer always keeps. A parameter that was never stepped has none."""
        steps = self._fresh(dtype).steps
        for name in steps[0].state if steps and state else ():
            if name not in state and all(name in step.state for step in steps):
                raise ValueError(f"it lacks the entry {name!r}, which this optimizer keeps")

    def require_plausible(self, state: dict[str, Any], dtype: str) -> None:
        """For a state that has no checksum to vouch for it."""
        fresh = self._fresh(dtype)
        if not state or not fresh.is_finite():
            return
        extremes = {0}
        for name, entry in state.items():
            usual = [step.state[name] for step in fresh.steps if name in step.state]
            if usual and self._describe(entry) not in map(self._describe, usual):
                raise ValueError(
                    f"{name!r} is {self._describe(entry)}, not {self._describe(usual[-1])}"
                )
            if entry is None or not usual:
                continue
            values = _values(entry)
            if np.isnan(values).any() and not any(np.isnan(_values(one)).any() for one in usual):
                raise ValueError(f"{name!r} holds a NaN")
            if _counts_steps(usual) and not (values[0].real >= 0 and values[0].real % 1 == 0):
                raise ValueError(f"{name!r} counts steps, and is {values[0]}")
            extremes |= {int(values.real.argmin()), int(values.real.argmax())}
        sample = sorted(extremes)
        entries = {n: e[sample] if is_vector(e) else copy_scalar(e) for n, e in state.items()}
        ones = np.ones(len(sample), dtype)
        run = self._element_wise_check.trial(self._options).run(ones, [1e-4 * ones], entries)
        if not run.is_finite():
            raise ValueError(f"from it, {_failure(run)}")

    def _fresh(self, dtype: str) -> Run:
        if dtype not in self._fresh_runs:
            self._fresh_runs[dtype] = self._run(self._options, dtype)
        return self._fresh_runs[dtype]

    def _run(self, options: Options, dtype: str) -> Run:
        start, gradients = made_up((LENGTH,), dtype)
        return self._element_wise_check.trial(options).run(start, gradients[_MILD])

    @staticmethod
    def _describe(entry: Any) -> str:
        """Without the dtype's width, which in NumPy can depend on the type of an option."""
        if not is_vector(entry):
            return "None" if entry is None else "a number"
        name = Input.of(_arrays.plain(entry)).spec.name
        return f"a vector of {name.replace('bfloat', 'float').rstrip('0123456789')}"


def _counts_steps(history: list[Any]) -> bool:
    return all(not is_vector(entry) and entry == step for step, entry in enumerate(history, 1))


def _values(entry: Any) -> Any:
    if not is_vector(entry):
        return np.array([_number(entry) or 0])
    return _arrays.as_numpy(entry)


def _number(entry: Any) -> Any:
    return entry.item() if hasattr(entry, "item") else entry


def _numbers(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for part in value:
            yield from _numbers(part)
    elif _kind(value) == "a number":
        yield _number(value)


def _kind(value: Any) -> str | None:
    """None for what says nothing of the values that may stand in its place."""
    if isinstance(value, numbers.Number | np.bool_) or (_arrays.is_array(value) and not value.ndim):
        return "a number"
    if isinstance(value, list | tuple):
        return "a sequence"
    return "a string" if isinstance(value, str | bytes) else None


def _is_about_zero(value: Any) -> bool:
    return isinstance(value, float) and abs(value) < 1e-12


def _objection(optimizer: Any, options: Options) -> str | None:
    """Why a torch optimizer's constructor refuses these options. It doesn't check a group's."""
    known = inspect.signature(optimizer).parameters
    try:
        with warnings.catch_warnings(action="ignore"):
            param = sys.modules["torch"].zeros(1, device="cpu")
            optimizer([param], **{name: options[name] for name in options if name in known})
    except Exception as error:
        return f"{optimizer.__name__} refuses them: {error}"
    return None


def _failure(run: Run) -> str:
    if run.error is None:
        return "a trial step gave values that are not finite"
    return f"a trial step raised {type(run.error).__name__}: {run.error}"
