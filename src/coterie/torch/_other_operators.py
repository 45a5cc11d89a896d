"""The operators for those calls of a Group that have no derivative.

An argument `like` has the dtype and shape of the result, and its values are not read. A rank that
gets no result gets an operator's result all the same, and throws it away.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from coterie._group import Group
from coterie.torch._library import Place, define, require_lengths, require_like, shaped
from coterie.torch._reductions import Timeout

_GROUP = "str group, float? timeout"

ALL_REDUCE_MANY = define(
    f"all_reduce_many(Tensor[] xs, {_GROUP}, str op) -> Tensor[]",
    lambda xs, group, timeout, op: group.all_reduce_many(xs, op, timeout=timeout),
    lambda xs, *_: list(map(shaped, xs)),
)


def _scan(x: Tensor, group: Group, timeout: Timeout, op: str, exclusive: bool) -> Tensor:
    total = group.scan(x, op, exclusive=exclusive, timeout=timeout)
    return x.new_zeros(x.shape) if total is None else total


SCAN = define(
    f"scan(Tensor x, {_GROUP}, str op, bool exclusive) -> Tensor", _scan, lambda x, *_: shaped(x)
)


def _gather(x: Tensor, group: Group, timeout: Timeout, root: int, axis: int) -> Tensor:
    joined, found = group.gather(x, root=root, axis=axis, return_counts=True, timeout=timeout)
    if joined is None:
        return shaped(x, (axis, 0))
    require_lengths(group, "gather", found, [x.shape[axis]] * group.size)
    return joined


def _fake_gather(x: Tensor, place: Place, _: Timeout, root: int, axis: int) -> Tensor:
    return shaped(x, (axis, place.size * x.shape[axis] if root == place.rank else 0))


GATHER = define(f"gather(Tensor x, {_GROUP}, int root, int axis) -> Tensor", _gather, _fake_gather)


def _scatter(x: Any, like: Tensor, group: Group, timeout: Timeout, root: int, counts: Any) -> Any:
    block = group.scatter(x, root=root, counts=counts, timeout=timeout)
    return require_like(group, "scatter", block, like)


SCATTER = define(
    f"scatter(Tensor? x, Tensor like, {_GROUP}, int root, SymInt[]? counts) -> Tensor",
    _scatter,
    lambda x, like, *_: shaped(like),
)


def _shift(x: Any, like: Tensor, group: Group, timeout: Timeout, by: int, periodic: bool) -> Any:
    arrived = group.shift(x, by, periodic=periodic, timeout=timeout)
    if arrived is None:
        return like.new_zeros(like.shape)
    return require_like(group, "shift", arrived, like)


SHIFT = define(
    f"shift(Tensor? x, Tensor like, {_GROUP}, int by, bool periodic) -> Tensor",
    _shift,
    lambda x, like, *_: shaped(like),
)

BARRIER = define(
    f"barrier({_GROUP}) -> ()",
    lambda group, timeout: group.barrier(timeout=timeout),
    lambda *_: None,
)

SEND = define(
    f"send(Tensor x, {_GROUP}, SymInt dst, SymInt tag, bool synchronous) -> ()",
    lambda x, group, timeout, dst, tag, synchronous: group.send(
        x, dst, tag=tag, synchronous=synchronous, timeout=timeout
    ),
    lambda *_: None,
)

RECV = define(
    f"recv(Tensor like, {_GROUP}, SymInt? src, SymInt? tag) -> Tensor",
    lambda like, group, timeout, src, tag: group.recv(
        src, tag=tag, out=shaped(like), timeout=timeout
    ),
    lambda like, *_: shaped(like),
)
