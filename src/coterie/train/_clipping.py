"""The norm of a gradient that is spread over ranks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Hashable, Iterable, Mapping
from typing import Any

from coterie._group import Group
from coterie.train import _checks, _consistency
from coterie.train._gradients import Gradient, collect, require_disjoint
from coterie.train._interrupts import as_one_collective


def clip_by_global_norm(
    gradients: Any, max_norm: float, *, sharded: Mapping[Group, Any] | None = None
) -> float:
    """Scale `gradients` in place, so that the whole model's have a 2-norm of at most `max_norm`.

    Returns the norm before that. If it is not finite, nothing is changed. `sharded` maps each
    group over which the model is split to the gradients of which its ranks hold different parts.
    Those not listed under a group are copies on all its ranks, and count once. Every rank of these
    groups makes the call, with the same `max_norm` and the groups in the same order. A torch
    parameter stands for its `grad`.
    """
    limit = norm_limit(max_norm)
    found = collect(gradients)
    parts = {group: collect(some, "sharded[group]") for group, some in axes(sharded).items()}
    for some in parts.values():
        found |= some
    require_disjoint(found.values())
    with as_one_collective("clip_by_global_norm", parts):
        return clip(found.items(), found.values(), limit, parts)


def norm_limit(max_norm: object) -> float:
    limit = _checks.real(max_norm, "max_norm")
    if not limit > 0:
        raise ValueError(f"max_norm must be above 0, not {limit}")
    return limit


def axes(sharded: Any, *more: Group) -> Mapping[Group, Any]:
    """`sharded`, provided that a sum over one group after another would count no rank twice."""
    sharded = {} if sharded is None else sharded
    if not isinstance(sharded, Mapping):
        raise TypeError(f"sharded must be a dict with groups as keys, not {type(sharded).__name__}")
    groups = [*more, *(_checks.group(group, "a key of sharded") for group in sharded)]
    for one, other in itertools.combinations(groups, 2):
        if one._directory is other._directory and len({*one.ranks} & {*other.ranks}) > 1:
            raise ValueError(
                f"{one} and {other} overlap, and must be different axes of a mesh. "
                "List what is split along several axes under each of them."
            )
    return sharded


def clip(
    measured: Iterable[tuple[Hashable, Gradient]],
    scaled: Iterable[Gradient],
    limit: float,
    parts: Mapping[Group, Container[Hashable]],
) -> float:
    # Of a group's copies only rank 0's counts, so all ranks get the same bits even if they differ.
    squares = 0.0
    for key, gradient in measured:
        if all(group.rank == 0 or key in keys for group, keys in parts.items()):
            squares += gradient.sum_squares()
    advice = "Every rank must pass the same max_norm."
    description = [f"max_norm={_consistency.in_words(limit)}"]
    totals = _consistency.checked_sum(list(parts), [squares], description, "clipping", advice)
    norm = math.sqrt(totals[0])
    if limit < norm < math.inf:
        for gradient in scaled:
            gradient.multiply(limit / norm)
    return norm
