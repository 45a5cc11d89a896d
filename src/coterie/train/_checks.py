"""Checks of settings, and of stored state."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from coterie._group import Group

T = TypeVar("T")


def group(value: object, name: str = "group") -> Group:
    if not isinstance(value, Group):
        raise TypeError(f"{name} must be a coterie.Group, not {type(value).__name__}")
    return value


def real(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def header(owner: str, version: int) -> dict[str, Any]:
    """The first entries of a stored state."""
    return {"format": f"coterie.train.{owner}", "version": version}


def stored(state: object, owner: str, version: int, schema: type[T]) -> T:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from {owner}.state_dict, not {type(state).__name__}")
    if state.get("format") != header(owner, version)["format"]:
        raise ValueError(
            f"this is not the state of a {owner}: its format is {state.get('format')!r}"
        )
    if state.get("version") != version:
        raise ValueError(
            f"this {owner} state has version {state.get('version')!r}, and this release of Coterie "
            f"reads version {version}. Load it with the release that saved it, or a later one."
        )
    try:
        return msgspec.convert(state, schema)
    except msgspec.ValidationError as error:
        raise ValueError(f"this {owner} state is damaged: {error}") from None
