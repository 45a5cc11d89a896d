"""Checks of the calls that take several arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from coterie._arrays import checks


def check_lists(xs: object, out: object) -> None:
    """Those of all_reduce_many."""
    if not isinstance(xs, list | tuple):
        raise TypeError(f"xs must be a list of arrays, not {type(xs).__name__}")
    if out is None:
        return
    if not isinstance(out, list | tuple):
        raise TypeError(f"out must be a list of arrays, not {type(out).__name__}")
    if len(out) != len(xs):
        raise ValueError(f"out has {len(out)} arrays, but xs has {len(xs)}")


def check_list(
    size: int, xs: Any, counts: object, split_axis: object, concat_axis: object, out: object
) -> None:
    """That of an all_to_all."""
    if counts is not None or split_axis != 0 or concat_axis != 0:
        raise ValueError("a list of arrays is cut already, and takes no counts or axes")
    if len(xs) != size:
        raise ValueError(f"x has {len(xs)} arrays, but the group has {size} ranks")
    if out is not None and not isinstance(out, list | tuple):
        raise TypeError(f"x is a list of arrays, so out must be too, not {type(out).__name__}")
    if out is not None and len(out) != size:
        raise ValueError(f"out has {len(out)} arrays, but the group has {size} ranks")


def plain_edges(
    size: int, xs: object, sources: object, out: object
) -> tuple[dict[int, Any], tuple[int, ...], dict[int, Any] | None]:
    """The arguments of an exchange, as plain dicts and a tuple."""
    if not isinstance(xs, Mapping):
        raise TypeError(f"the first argument must map ranks to arrays, not {type(xs).__name__}")
    sent = dict(zip(checks.ranks(xs, "the destinations", size), xs.values(), strict=True))
    origins = checks.ranks(sources, "sources", size)
    if out is None:
        return sent, origins, None
    if not isinstance(out, Mapping):
        raise TypeError(f"out must map ranks to arrays, not {type(out).__name__}")
    if set(out) != set(origins):
        raise ValueError(f"out has arrays for {list(out)}, but sources is {list(origins)}")
    return sent, origins, {rank: out[rank] for rank in origins}
