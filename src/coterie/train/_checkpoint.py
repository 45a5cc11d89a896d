"""The stored form of a ShardedOptimizer, which says nothing of ranks."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import msgspec

from coterie._arrays.inputs import Input
from coterie.train import _arrays, _checks, _validation
from coterie.train._element_wise import ElementWiseCheck
from coterie.train._parameters import Parameters
from coterie.train._pieces import ElementRange, Piece, by_parameter, extract
from coterie.train._regrouping import HeldState
from coterie.train._rules import Options, is_torch_class, require_element_wise
from coterie.train._trial import random_states_kept

_VERSION = 1


class _Parameter(msgspec.Struct):
    name: str | None
    dtype: str
    shape: list[int]
    group: int
    float32: Any  # The flat values of a 16-bit parameter, and None for others.
    state: dict[str, Any]
    checksum: int | None = None  # Of the two above. Whoever edits them leaves it out.


class _Stored(msgspec.Struct):
    optimizer: str | None  # A class's name. Functions have none that lasts.
    steps: Annotated[int, msgspec.Meta(ge=0)]
    param_groups: list[Options]
    params: list[_Parameter]


class Checkpoints:
    """Writes and reads the state of one optimizer. `group_indices` has each parameter's group."""

    def __init__(
        self,
        optimizer: Any,
        examiner: ElementWiseCheck,
        parameters: Parameters,
        group_indices: list[int],
    ) -> None:
        self._optimizer, self._element_wise_check = optimizer, examiner
        self._name = optimizer.__name__ if is_torch_class(optimizer) else None
        self._parameters, self._group_indices = parameters, group_indices

    def write(self, steps: int, options: list[Options], pieces: Iterable[Piece]) -> dict[str, Any]:
        found, params = by_parameter(pieces), []
        for index, size in enumerate(self._parameters.sizes):
            param = self._described(index)
            if size:
                _, values, param.state = extract(ElementRange(index, 0, size), found.pop(index))
                param.float32 = values if param.dtype in _arrays.HALF_FLOATS else None
            param.checksum = _validation.checksum(param.state, param.float32)
            params.append(msgspec.structs.asdict(param))
        body = {"optimizer": self._name, "steps": steps, "param_groups": options}
        return _checks.header("ShardedOptimizer", _VERSION) | body | {"params": params}

    def read(self, state: object, own: list[Options], needed: list[Options]) -> HeldState:
        """With a piece for each whole parameter, which may be on the memory of `state`.

        `own` has each group's present options, and `needed` those that the optimizer reads.
        """
        stored = _checks.stored(state, "ShardedOptimizer", _VERSION, _Stored)
        _require("the optimizer", stored.optimizer or "a function", self._name or "a function")
        _require("the number of parameters", len(stored.params), len(self._parameters))
        _require("the number of parameter groups", len(stored.param_groups), len(own))
        for index, param in enumerate(stored.params):
            self._require_same_parameter(index, param)
        expected, pieces, checksums = [], [], []
        for group_index, options in enumerate(zip(stored.param_groups, own, needed, strict=True)):
            with _reading(f"the options of parameter group {group_index} are"):
                expected.append(
                    _validation.Expectations(self._optimizer, self._element_wise_check, *options)
                )
        with random_states_kept():
            for index, param in enumerate(stored.params):
                group_index, dtype = param.group, _arrays.stepped_as(param.dtype)
                with _reading(f"the options of parameter group {group_index} are"):
                    expected[group_index].require_usable_options(dtype)
                with _reading(f"the state of parameter {self._parameters.keys[index]!r} is"):
                    pieces.append(piece := self._piece(index, param))
                    expected[group_index].require_entries(piece.state, dtype)
                    checksums.append(_validation.checksum(param.state, param.float32))
                    if param.checksum is None:
                        expected[group_index].require_plausible(piece.state, dtype)
                    elif param.checksum != checksums[-1]:
                        raise ValueError(
                            "it is not what was saved. If you have edited it, delete its 'checksum'"
                        )
        mark = f"{zlib.crc32(repr(checksums).encode()):08x}"
        return HeldState(stored.steps, stored.param_groups, None, pieces, mark)

    def _described(self, index: int) -> _Parameter:
        parameters = self._parameters
        name = str(parameters.keys[index]) if parameters.named else None
        spec = parameters.specs[index]
        return _Parameter(name, spec.name, list(spec.shape), self._group_indices[index], None, {})

    def _require_same_parameter(self, index: int, stored: _Parameter) -> None:
        here, what = self._described(index), f"parameter {self._parameters.keys[index]!r}"
        if stored.name is not None and here.name is not None:
            _require(f"the name of parameter {index}", stored.name, here.name)
        _require(what, f"{stored.dtype}{stored.shape}", f"{here.dtype}{here.shape}")
        _require(f"the group of {what}", stored.group, here.group)

    def _piece(self, index: int, stored: _Parameter) -> Piece:
        size, values = self._parameters.sizes[index], self._parameters.flat(index)
        for name, entry in stored.state.items():
            require_element_wise(name, entry, size)
        if stored.dtype in _arrays.HALF_FLOATS and size:
            values = stored.float32
            if not _arrays.is_array(values) or str(Input.of(values).spec) != f"float32[{size}]":
                raise ValueError(f"its float32 values are not float32[{size}]")
        state = {name: self._own_kind(entry) for name, entry in stored.state.items()}
        return Piece(ElementRange(index, 0, size), self._own_kind(values), state)

    def _own_kind(self, entry: Any) -> Any:
        if _arrays.is_array(entry):
            return _arrays.converted(entry, self._parameters.of_torch)
        return entry


@contextlib.contextmanager
def _reading(subject: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        reason = str(error).removesuffix(".")
        raise ValueError(f"{subject} damaged: {reason}. Nothing was loaded.") from None


def _require(what: str, stored: object, here: object) -> None:
    if stored != here:
        raise ValueError(
            f"the state is another model's: {what} is {stored} there and {here} here. "
            "Nothing was loaded."
        )
