"""A Group's calls on tensors, as operators in a graph.

Each function in `_CALLS` has its method's parameters, and one more in front. `insists` says that
the graph can't be broken. Unless it is set, they give NotImplemented for a call whose shapes depend
on other ranks. They always do for one that no graph can hold.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from coterie._arrays import checks
from coterie._errors import CoterieError
from coterie._group import Group
from coterie.torch import _moves as moves
from coterie.torch import _other_operators as operators
from coterie.torch._library import even_counts, place_of
from coterie.torch._reductions import (
    ALL_GATHER,
    ALL_REDUCE,
    REDUCE_SCATTER,
    Timeout,
    blocks,
    lengths,
    op_name,
)
from coterie.torch._tracing import is_fake, is_recorded, must_not_break, only_inlined

_CALLS: dict[str, Callable[..., Any]] = {}


@only_inlined
def in_dynamo(method: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
    """What torch.compile takes for a native method. It runs only where that breaks the graph."""
    if torch.compiler.is_dynamo_compiling():
        insists = must_not_break()
        result = _capture(insists, method.__name__, group, args, kwargs)
        if result is not NotImplemented:
            return result
        if insists:
            raise CoterieError(_why_not(method.__qualname__))
    return method(group, *args, **kwargs)


def intercept(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """For the other tracers. Fake tensors alone make no graph, so other values are sent as ever."""
    is_kept = is_recorded()
    if not is_kept and not (is_fake() and any(map(_has_tensors, [*args, *kwargs.values()]))):
        return NotImplemented
    result = _capture(True, name, args[0], args[1:], kwargs)
    if result is NotImplemented and is_kept:
        raise CoterieError(_why_not(f"Group.{name}"))
    return result


def refuse_if_recorded(call: str) -> None:
    if is_recorded():
        raise CoterieError(_why_not(call))


def _why_not(call: str) -> str:
    return (
        f"this call of {call} can't be part of a graph. A graph holds a Group's blocking calls on "
        "tensors, if their results' shapes are known: a rank with no input passes out=. Make the "
        "call outside the traced function, or let torch.compile break its graph."
    )


def _capture(insists: bool, name: str, group: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if name not in _CALLS or not isinstance(group, Group) or kwargs.get("async_op"):
        return NotImplemented
    options = {key: value for key, value in kwargs.items() if key != "async_op"}
    for x in [x for value in (*args, *options.values()) for x in _items(value)]:
        if not isinstance(x, Tensor):
            continue
        if not insists and (not x.is_cpu or x.layout != torch.strided):
            return NotImplemented
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"a tensor requires grad, and Group.{name} would cut its graph. Use the "
                "differentiable collectives in coterie.torch, or pass .detach()"
            )
    return _CALLS[name](insists, group, *args, **options)


def _items(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, (list, tuple)) else [value]


def _has_tensors(value: Any) -> bool:
    return any(isinstance(x, Tensor) for x in _items(value))


def _are_tensors(*values: Any) -> bool:
    """Those that are given."""
    return all(isinstance(x, Tensor) for x in values if x is not None)


def _are_lists(*values: Any) -> bool:
    return all(
        isinstance(xs, (list, tuple)) and all(isinstance(x, Tensor) for x in xs)
        for xs in values
        if xs is not None
    )


def _into(out: Tensor | None, result: Tensor, loose_axis: int | None = None) -> Tensor:
    """`out` may be too long along `loose_axis`."""
    if out is None:
        return result
    if loose_axis is not None and out.ndim == result.ndim:
        out = out.narrow(loose_axis, 0, result.shape[loose_axis])
    if out.dtype != result.dtype:
        raise TypeError(f"out has dtype {out.dtype}, but the result has {result.dtype}")
    if out.shape != result.shape:
        raise ValueError(f"out has shape {out.shape}, but the result has {result.shape}")
    return out.copy_(result)


def _root(group: Group, root: object) -> tuple[int, bool]:
    rank, size = place_of(group._key)
    number = checks.rank(root, "root", size)
    return number, number == rank


def _captures(function: Callable[..., Any]) -> Callable[..., Any]:
    _CALLS[function.__name__] = function
    return function


@_captures
def all_reduce(
    _: bool, group: Group, x: Any, op: Any = "sum", *, out: Any = None, timeout: Timeout = None
) -> Any:
    if x is None or not _are_tensors(x, out):
        return NotImplemented
    return _into(out, ALL_REDUCE(x, None, group._key, timeout, op_name(op)))


@_captures
def all_reduce_many(
    _: bool, group: Group, xs: Any, op: Any = "sum", *, out: Any = None, timeout: Timeout = None
) -> Any:
    if not _are_lists(xs, out) or not xs:
        return NotImplemented
    totals = operators.ALL_REDUCE_MANY(list(xs), group._key, timeout, op_name(op))
    return totals if out is None else [_into(*pair) for pair in zip(out, totals, strict=True)]


@_captures
def reduce(
    _: bool,
    group: Group,
    x: Any,
    op: Any = "sum",
    *,
    root: int = 0,
    out: Any = None,
    timeout: Timeout = None,
) -> Any:
    if x is None or not _are_tensors(x, out):
        return NotImplemented
    root, is_root = _root(group, root)
    total = moves.REDUCE(x, None, group._key, timeout, op_name(op), root)
    return _into(out, total) if is_root else None


@_captures
def reduce_scatter(
    _: bool,
    group: Group,
    x: Any,
    op: Any = "sum",
    *,
    counts: Any = None,
    layout: str = "block",
    out: Any = None,
    timeout: Timeout = None,
) -> Any:
    if x is None or not _are_tensors(x, out) or layout != "block":
        return NotImplemented
    rows = blocks(group, "reduce_scatter", x, 0, counts)
    return _into(out, REDUCE_SCATTER(x, None, group._key, timeout, op_name(op), rows))


@_captures
def scan(
    _: bool,
    group: Group,
    x: Any,
    op: Any = "sum",
    *,
    exclusive: bool = False,
    out: Any = None,
    timeout: Timeout = None,
) -> Any:
    if x is None or not _are_tensors(x, out):
        return NotImplemented
    total = operators.SCAN(x, group._key, timeout, op_name(op), checks.flag(exclusive, "exclusive"))
    return None if exclusive and place_of(group._key).rank == 0 else _into(out, total)


@_captures
def all_gather(
    insists: bool,
    group: Group,
    x: Any,
    *,
    axis: int = 0,
    counts: Any = None,
    out: Any = None,
    return_counts: bool = False,
    timeout: Timeout = None,
) -> Any:
    if x is None or not _are_tensors(x, out) or not (insists or counts is not None):
        return NotImplemented
    x = x.unsqueeze(0) if x.ndim == 0 else x
    axis, rows = checks.axis(axis, "axis", x.ndim), lengths(group, counts)
    joined = ALL_GATHER(x, None, group._key, timeout, axis, rows, True)[0]
    if not return_counts:
        return _into(out, joined)
    return _into(out, joined, axis), rows or [x.shape[axis]] * place_of(group._key).size


@_captures
def gather(
    insists: bool,
    group: Group,
    x: Any,
    *,
    root: int = 0,
    axis: int = 0,
    out: Any = None,
    return_counts: bool = False,
    timeout: Timeout = None,
) -> Any:
    if x is None or not _are_tensors(x, out) or not insists:
        return NotImplemented
    x = x.unsqueeze(0) if x.ndim == 0 else x
    axis, (root, is_root) = checks.axis(axis, "axis", x.ndim), _root(group, root)
    joined = operators.GATHER(x, group._key, timeout, root, axis)
    if not is_root:
        return (None, None) if return_counts else None
    if not return_counts:
        return _into(out, joined)
    return _into(out, joined, axis), [x.shape[axis]] * place_of(group._key).size


@_captures
def scatter(
    insists: bool,
    group: Group,
    x: Any,
    *,
    root: int = 0,
    counts: Any = None,
    out: Any = None,
    timeout: Timeout = None,
) -> Any:
    root, is_root = _root(group, root)
    if not _are_tensors(x, out) or (x is None and (is_root or out is None)):
        return NotImplemented
    like, rows = out, None
    if x is not None:
        rank, size = place_of(group._key)
        rows = blocks(group, "scatter", x, 0, counts)
        if out is None and not (insists or is_root):
            return NotImplemented  # The root's counts decide.
        like = x[: (rows or even_counts(x.shape[0], size))[rank]] if out is None else out
    return _into(out, operators.SCATTER(x, like, group._key, timeout, root, rows))


@_captures
def broadcast(
    _: bool, group: Group, x: Any, *, root: int = 0, out: Any = None, timeout: Timeout = None
) -> Any:
    root, is_root = _root(group, root)
    if not _are_tensors(x, out) or (x is None and (is_root or out is None)):
        return NotImplemented
    return _into(out, moves.BROADCAST(out if x is None else x, None, group._key, timeout, root))


@_captures
def all_to_all(
    insists: bool,
    group: Group,
    x: Any,
    *,
    counts: Any = None,
    split_axis: int = 0,
    concat_axis: int = 0,
    out: Any = None,
    return_counts: bool = False,
    timeout: Timeout = None,
) -> Any:
    if x is None or not insists:
        return NotImplemented
    common = (None, group._key, timeout, True)
    if _are_lists(x, out) and counts is None and not split_axis and not concat_axis:
        blocks_given = checks.by_rank(x, "x", place_of(group._key).size)
        result, found = moves.all_to_all_of_list(blocks_given, *common, True)
        result = result if out is None else [_into(*pair) for pair in zip(out, result, strict=True)]
    elif _are_tensors(x, out):
        split, concat = checks.axes((0,) * x.ndim, split_axis, concat_axis)
        rows = blocks(group, "all_to_all", x, split, counts)
        result, found = moves.all_to_all_of_tensor(x, *common, split, concat, rows, None, True)
        result = _into(out, result, concat if return_counts else None)
    else:
        return NotImplemented
    return (result, found) if return_counts else result


@_captures
def shift(
    insists: bool,
    group: Group,
    x: Any,
    by: int = 1,
    *,
    periodic: bool = False,
    out: Any = None,
    timeout: Timeout = None,
) -> Any:
    like = x if out is None else out
    if like is None or not _are_tensors(x, out) or not (insists or out is not None):
        return NotImplemented
    by, periodic = checks.integer(by, "by"), checks.flag(periodic, "periodic")
    arrived = operators.SHIFT(x, like, group._key, timeout, by, periodic)
    rank, size = place_of(group._key)
    return _into(out, arrived) if periodic or 0 <= rank - by < size else None


@_captures
def exchange(
    insists: bool, group: Group, xs: Any, sources: Any, *, out: Any = None, timeout: Timeout = None
) -> Any:
    given = [*_items(xs), *_items({} if out is None else out)]
    if not _are_lists(given) or not (insists or out is not None):
        return NotImplemented
    targets, origins, inputs = moves.edges(group, xs, sources)
    like = moves.guess(inputs, targets, origins) if out is None else [out[each] for each in origins]
    arrived = moves.EXCHANGE(inputs, None, group._key, timeout, targets, origins, like, False)
    return {
        rank: _into(None if out is None else out[rank], arrived[i])
        for i, rank in enumerate(origins)
    }


@_captures
def barrier(_: bool, group: Group, *, timeout: Timeout = None) -> Any:
    return operators.BARRIER(group._key, timeout)


@_captures
def send(
    _: bool,
    group: Group,
    x: Any,
    dst: int,
    *,
    tag: int = 0,
    synchronous: bool = False,
    timeout: Timeout = None,
) -> Any:
    if not isinstance(x, Tensor):
        return NotImplemented
    return operators.SEND(x, group._key, timeout, dst, tag, checks.flag(synchronous, "synchronous"))


@_captures
def recv(
    _: bool,
    group: Group,
    src: int | None = None,
    *,
    tag: int | None = 0,
    out: Any = None,
    return_source: bool = False,
    return_tag: bool = False,
    timeout: Timeout = None,
) -> Any:
    if not isinstance(out, Tensor) or return_source or return_tag:
        return NotImplemented
    return _into(out, operators.RECV(out, group._key, timeout, src, tag))
