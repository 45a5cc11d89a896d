"""Checks that ranks have the same settings and state, made inside a reduction that a step needs.

A rank describes what must agree as lines of text. Only a hash of them travels, unless they differ.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import itertools
import numbers
import zlib
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from coterie._arrays.inputs import Input, NDArray
from coterie._errors import MismatchError
from coterie._group import Group
from coterie.train import _arrays

# A prime, so that the rows of a weight matrix don't line up with the columns that are summed.
_COLUMNS = 1021


def alike(group: Group, descriptions: list[list[str]], what: str, advice: str) -> None:
    """Given every rank's description, raise at the first line in which one differs."""
    if error := _first_difference(group, descriptions, what, advice):
        raise error


def checked_sum(
    groups: Sequence[Group], values: Sequence[float], description: list[str], what: str, advice: str
) -> NDArray:
    """The sums of `values` over each of `groups` in turn, if their ranks have one `description`.

    Otherwise all of them raise MismatchError, and the groups stay usable.
    """
    totals, is_same = sum_and_compare(groups, values, description)
    if is_same:
        return totals
    error = None
    for group in groups:  # A difference along one axis is passed on along the later ones.
        descriptions, errors = zip(*group.all_gather_object((description, error)), strict=True)
        error = next(filter(None, errors), None)
        error = error or _first_difference(group, descriptions, what, advice)
    raise error or MismatchError(f"the {what} differs between ranks of other groups\n{advice}")


def sum_and_compare(
    groups: Sequence[Group], values: Sequence[float], description: list[str]
) -> tuple[NDArray, bool]:
    """The sums, and whether all ranks have the same `description`. One all_reduce in each group."""
    digest = hashlib.blake2b("\n".join(description).encode(errors="replace"), digest_size=8)
    # In words of 16 bits, whose sums float64 holds exactly. If the hashes differ, a rank's own is
    # their mean only by a chance of one in 2**64, so every rank comes to the same verdict.
    words = np.frombuffer(digest.digest(), "<u2")
    vector = np.concatenate([[1.0], words, values])
    for group in groups:
        group.all_reduce(vector, out=vector)
    count, hashes, totals = vector[0], vector[1 : 1 + len(words)], vector[1 + len(words) :]
    return totals, bool((hashes == count * words).all())


def checksum(array: Any) -> str:
    """Of an array's elements in order, at the speed of memory, so that every step can afford it."""
    data = _arrays.as_bytes(array)
    cut = len(data) - len(data) % (8 * _COLUMNS)
    columns = data[:cut].view("<u8").reshape(-1, _COLUMNS).sum(axis=0).tobytes() if cut else b""
    return f"{zlib.crc32(data[cut:].data, zlib.crc32(columns)):08x}"


def in_words(value: Any) -> str:
    """An option's value, in words that don't depend on the process or on the type of a number."""
    if value is None or isinstance(value, bool | str | bytes | enum.Enum):
        return repr(value)
    if isinstance(value, numbers.Integral):
        return str(value)
    if isinstance(value, numbers.Real | complex):
        # Two hosts' libraries may round a schedule's cosine differently in the last place.
        return f"{value if isinstance(value, complex) else float(value):.9g}"
    if _arrays.is_array(value) or isinstance(value, np.generic):
        if not value.shape:
            return in_words(value.item())
        return f"{Input.of(_arrays.plain(value)).spec} with checksum {checksum(value)}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return f"{{{', '.join(sorted(f'{in_words(k)}: {in_words(v)}' for k, v in value.items()))}}}"
    if isinstance(value, Set):
        return f"{{{', '.join(sorted(map(in_words, value)))}}}"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(in_words, value))})"
    return str(getattr(value, "__qualname__", f"a {type(value).__qualname__}"))


def _first_difference(
    group: Group, descriptions: Sequence[list[str]], what: str, advice: str
) -> MismatchError | None:
    for rank, description in enumerate(descriptions):
        for first, other in itertools.zip_longest(
            descriptions[0], description, fillvalue="no more"
        ):
            if first != other:
                lines = f"  {_name(group, 0)}: {first}\n  {_name(group, rank)}: {other}"
                message = f"the {what} differs between ranks\n{lines}\n{advice}"
                return MismatchError(message, {0: first, rank: other})
    return None


def _name(group: Group, rank: int) -> str:
    in_world = group.ranks[rank]
    return f"rank {rank}" if in_world == rank else f"rank {rank} (world rank {in_world})"
