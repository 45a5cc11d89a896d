"""Unpacks the tensors and options that torch passes to a process group."""

from __future__ import annotations

from typing import Any

from torch._C._distributed_c10d import AllreduceOptions

from coterie.torch._backend.call import Tensor

UNSET = AllreduceOptions().timeout
"""The timeout in options that leave it to the process group."""

_FIELDS = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}


def one(given: Any) -> Tensor:
    """A tensor, which may come in a list of one."""
    if not isinstance(given, list | tuple):
        return given
    if len(given) != 1:
        raise ValueError(f"this call takes one tensor from each rank, not {len(given)}")
    return given[0]


def row(given: Any) -> list[Tensor]:
    """A tensor for each rank. Their list may come in a list of one."""
    return list(one(given) if given and isinstance(given[0], list | tuple) else given)


def several(given: Any) -> list[Tensor]:
    """A list of tensors, or one tensor that stands for it."""
    return list(given) if isinstance(given, list | tuple) else [given]


def as_given(given: Any) -> Any:
    return given


def options_from(kind: type, arguments: dict[str, Any]) -> Any:
    """Options of this `kind`, from the arguments that torch allows in their place."""
    options = kind()
    for name, value in arguments.items():
        if value is not None:
            if name not in _FIELDS:
                raise TypeError(f"{name}={value!r} is not an argument of this call")
            setattr(options, _FIELDS[name], value)
    return options
