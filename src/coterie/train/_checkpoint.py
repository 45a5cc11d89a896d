"""The stored form of a ShardedOptimizer, which says nothing of ranks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any

import msgspec

from coterie._calls.arrays import Input
from coterie.train import _arrays, _checks
from coterie.train._parameters import Parameters
from coterie.train._pieces import Piece, Span, by_parameter, extract
from coterie.train._rules import Options, require_element_wise

_VERSION = 1


class _Parameter(msgspec.Struct):
    name: str | None
    dtype: str
    shape: list[int]
    group: int
    float32: Any  # The flat values of a 16-bit parameter, and None for others.
    state: dict[str, Any]


class _Stored(msgspec.Struct):
    optimizer: str | None  # A class's name. Functions have none that lasts.
    steps: Annotated[int, msgspec.Meta(ge=0)]
    param_groups: list[Options]
    params: list[_Parameter]


class Checkpoints:
    """Writes and reads the state of one optimizer. `places` has each parameter's group."""

    def __init__(self, optimizer: str | None, parameters: Parameters, places: list[int]) -> None:
        self._optimizer, self._parameters, self._places = optimizer, parameters, places

    def write(self, steps: int, options: list[Options], pieces: Iterable[Piece]) -> dict[str, Any]:
        found, params = by_parameter(pieces), []
        for index, size in enumerate(self._parameters.sizes):
            param = self._described(index)
            if size:
                _, values, param.state = extract(Span(index, 0, size), found.pop(index))
                param.float32 = values if param.dtype in _arrays.HALF_FLOATS else None
            params.append(msgspec.structs.asdict(param))
        body = {"optimizer": self._optimizer, "steps": steps, "param_groups": options}
        return _checks.header("ShardedOptimizer", _VERSION) | body | {"params": params}

    def read(self, state: object, groups: int) -> tuple[int, list[Options], list[Piece]]:
        """The count of steps, each group's options, and a piece for each whole parameter."""
        stored = _checks.stored(state, "ShardedOptimizer", _VERSION, _Stored)
        _require("the optimizer", stored.optimizer or "a function", self._optimizer or "a function")
        _require("the number of parameters", len(stored.params), len(self._parameters))
        _require("the number of parameter groups", len(stored.param_groups), groups)
        pieces = [self._piece(index, param) for index, param in enumerate(stored.params)]
        return stored.steps, stored.param_groups, pieces

    def _described(self, index: int) -> _Parameter:
        parameters = self._parameters
        name = str(parameters.keys[index]) if parameters.named else None
        spec = parameters.specs[index]
        return _Parameter(name, spec.name, list(spec.shape), self._places[index], None, {})

    def _piece(self, index: int, stored: _Parameter) -> Piece:
        parameters, here = self._parameters, self._described(index)
        what, size = f"parameter {parameters.keys[index]!r}", parameters.sizes[index]
        if stored.name is not None and here.name is not None:
            _require(f"the name of parameter {index}", stored.name, here.name)
        _require(what, f"{stored.dtype}{stored.shape}", f"{here.dtype}{here.shape}")
        _require(f"the group of {what}", stored.group, here.group)
        values = parameters.flat(index)
        try:
            for name, entry in stored.state.items():
                require_element_wise(name, entry, size)
            if here.dtype in _arrays.HALF_FLOATS and size:
                values = stored.float32
                if not _arrays.is_array(values) or str(Input.of(values).spec) != f"float32[{size}]":
                    raise ValueError(f"its float32 values are not float32[{size}]")
        except ValueError as error:
            raise ValueError(f"the stored state of {what} is damaged: {error}") from None
        state = {name: self._own_kind(entry) for name, entry in stored.state.items()}
        return Piece(Span(index, 0, size), self._own_kind(values), state)

    def _own_kind(self, entry: Any) -> Any:
        if _arrays.is_array(entry):
            return _arrays.converted(entry, self._parameters.of_torch)
        return entry


def _require(what: str, stored: object, here: object) -> None:
    if stored != here:
        raise ValueError(
            f"the state is another model's: {what} is {stored} there and {here} here. "
            "Nothing was loaded."
        )
