"""Optimizer state apart from any rank: runs of parameters' elements, to be cut and joined."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from coterie.train import _arrays


class ElementRange(NamedTuple):
    """Elements `start` to `stop` of a flattened parameter."""

    param: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def within(self, outer: ElementRange) -> slice:
        return slice(self.start - outer.start, self.stop - outer.start)


class Piece(NamedTuple):
    """An entry of `state` is a vector as long as `values`, or a scalar such as a count of steps."""

    span: ElementRange
    values: Any
    state: dict[str, Any]

    def cut(self, span: ElementRange) -> Piece:
        """A copy of a part."""
        part = span.within(self.span)
        state = {
            name: _arrays.copy(entry[part]) if is_vector(entry) else copy_scalar(entry)
            for name, entry in self.state.items()
        }
        return Piece(span, _arrays.copy(self.values[part]), state)

    def copy(self) -> Piece:
        return self.cut(self.span)


def copy_scalar(entry: Any) -> Any:
    return _arrays.copy(entry) if _arrays.is_array(entry) else copy.copy(entry)


def is_vector(entry: Any) -> bool:
    return _arrays.is_array(entry) and entry.ndim > 0


def by_parameter(pieces: Iterable[Piece]) -> dict[int, list[Piece]]:
    found: dict[int, list[Piece]] = {}
    for piece in pieces:
        found.setdefault(piece.span.param, []).append(piece)
    return found


def cover(
    wanted: ElementRange, held: Sequence[ElementRange]
) -> list[tuple[int, ElementRange]] | None:
    """Parts that make up `wanted`, each with the position of the first of `held` that has it."""
    parts, at = [], wanted.start
    while at < wanted.stop:
        source = next((i for i, span in enumerate(held) if span.start <= at < span.stop), None)
        if source is None:
            return None
        parts.append((source, ElementRange(wanted.param, at, min(held[source].stop, wanted.stop))))
        at = parts[-1][1].stop
    return parts


def extract(wanted: ElementRange, pieces: Sequence[Piece]) -> Piece:
    """A new piece, out of some pieces of the same parameter that cover it."""
    found = cover(wanted, [piece.span for piece in pieces])
    assert found
    first, *rest = parts = [pieces[source].cut(span) for source, span in found]
    if not rest:
        return first
    if any(part.state.keys() != first.state.keys() for part in rest):
        raise ValueError("the optimizer keeps different state for the parts of one parameter")
    state = {
        name: _arrays.concatenate([part.state[name] for part in parts]) if is_vector(one) else one
        for name, one in first.state.items()
    }
    return Piece(wanted, _arrays.concatenate([part.values for part in parts]), state)
