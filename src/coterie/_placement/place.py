"""place: where ranks should run, so that few bytes pass between hosts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from coterie._arrays import checks
from coterie._arrays.inputs import NDArray
from coterie._placement.partition import partition


def place(traffic: Any, slots_per_host: int | Sequence[int] | Sequence[Sequence[int]]) -> list[int]:
    """The order of ranks that keeps the heaviest pairs on one host.

    Rank `r` should run where rank `order[r]` runs now. So `group.subgroup(order)` is the better
    placed group, and a launcher should start rank `r` in its slot number `order[r]`.

    `traffic` is a list of every rank's `stats()`, or a matrix of the bytes from each rank to each.
    `slots_per_host` is a number, or one for each host; ranks fill one host after another. Where
    they don't, it is a list of each host's ranks.

    This is a local call, whose result depends on its arguments alone. It is `[0, 1, 2, ...]` unless
    another order sends fewer bytes between hosts.
    """
    sent = _scaled(_matrix(traffic))
    given = _hosts(slots_per_host, len(sent))
    whole = np.rint(sent).astype(np.int64)
    found = partition(whole + whole.T, given)

    # Rounding may have hidden a difference, so this sum is exact.
    before, after = given[:, None] != given, found[:, None] != found
    if math.fsum(np.concatenate([sent[before & ~after], -sent[after & ~before]])) <= 0:
        return list(range(len(sent)))
    order = np.empty_like(given)
    order[np.argsort(found, kind="stable")] = np.argsort(given, kind="stable")
    return [int(slot) for slot in order]


def _matrix(traffic: Any) -> NDArray:
    if isinstance(traffic, Mapping):
        raise TypeError(
            "traffic must have every rank's stats: pass group.all_gather_object(group.stats())"
        )
    if isinstance(traffic, Sequence) and any(isinstance(each, Mapping) for each in traffic):
        traffic = [_row(stats, rank, len(traffic)) for rank, stats in enumerate(traffic)]
    wanted = "traffic must be a list of all ranks' stats() or a square matrix of numbers"
    try:
        matrix = np.asarray(traffic)
    except ValueError:
        raise ValueError(f"{wanted}, but its rows differ in length") from None
    if matrix.dtype.kind not in "biuf":
        raise TypeError(f"{wanted}, not {type(traffic).__name__} of {matrix.dtype}")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
        raise ValueError(f"{wanted}, but it has shape {list(matrix.shape)}")
    matrix = matrix.astype(np.float64)
    np.fill_diagonal(matrix, 0)
    for source, target in np.argwhere(~np.isfinite(matrix) | (matrix < 0))[:1]:
        raise ValueError(
            f"the traffic from rank {source} to rank {target} is {matrix[source, target]}, "
            "but must be finite and not negative"
        )
    return matrix


def _row(stats: Any, rank: int, size: int) -> list[Any]:
    try:
        # JSON turns the keys into strings.
        sent = {int(peer): entry["bytes_sent"] for peer, entry in stats["peers"].items()}
    except (AttributeError, LookupError, TypeError, ValueError):
        raise TypeError(f"traffic[{rank}] is not what Group.stats() returns") from None
    if sent.keys() != set(range(size)) - {rank}:
        raise ValueError(
            f"traffic[{rank}] is not the stats() of rank {rank} in a group of {size}. Pass those "
            "of all ranks of one group, in rank order"
        )
    return [sent.get(peer, 0) for peer in range(size)]


def _scaled(matrix: NDArray) -> NDArray:
    """Times a power of two that makes it as large as may be, with room for its sums in an int64."""
    _, exponent = math.frexp(matrix.max())
    scaled: NDArray = np.ldexp(matrix, 59 - exponent - int(np.count_nonzero(matrix)).bit_length())
    return scaled


def _hosts(slots_per_host: Any, size: int) -> NDArray:
    """The host of each rank as it runs now, numbered from 0 without gaps."""
    if isinstance(slots_per_host, Mapping | Set):
        raise TypeError("slots_per_host must be a number or a sequence with an entry for each host")
    if not isinstance(slots_per_host, Iterable):
        each = checks.count(slots_per_host, "slots_per_host")
        return np.arange(size) // min(each, size)

    entries = checks.items(slots_per_host, "slots_per_host")
    if any(isinstance(entry, Iterable) for entry in entries):
        members = [checks.items(entry, "each host's entry of slots_per_host") for entry in entries]
        ranks = checks.ranks([rank for own in members for rank in own], "slots_per_host", size)
        counts = [len(own) for own in members]
    else:
        ranks = tuple(range(size))
        counts = [checks.integer(entry, "an entry of slots_per_host") for entry in entries]
    if min(counts, default=0) < 0:
        raise ValueError(f"slots_per_host can't be negative, and one is {min(counts)}")
    if sum(counts) < size:
        raise ValueError(f"slots_per_host has {sum(counts)} slots, but traffic has {size} ranks")
    used = [min(count, size) for count in counts if count]
    hosts: NDArray = np.repeat(np.arange(len(used)), used)[np.argsort(ranks)]
    return hosts
