"""The differentiable reductions, and all_gather, which is the adjoint of one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from coterie._arrays import checks
from coterie._calls import ops
from coterie._group import Group
from coterie.torch._graph import Derivatives, differentiate, stamp_for
from coterie.torch._library import Place, define, even_counts, place_of, require_lengths, shaped
from coterie.torch._tracing import (
    Checking,
    can_stand_alone,
    collective,
    is_eager,
    needs_shapes,
    tensor,
)

_LINEAR = ("sum", "avg")
_NONLINEAR = ("prod", "min", "max")
COMMON = "Tensor? stamp, str group, float? timeout"

Timeout = float | None


@collective()
def all_reduce(group: Group, x: Tensor, op: str = "sum", *, timeout: Timeout = None) -> Tensor:
    """`group.all_reduce`. Each `x` gets the gradient of the sum of all ranks' losses."""
    with Checking(group, "all_reduce"):
        x, op = _operand(x, op)
    return ALL_REDUCE(x, stamp_for(group, "all_reduce", timeout, x), group._key, timeout, op)


def _of_all_reduce(group: Group, timeout: Timeout, x: Tensor, y: Tensor, op: str) -> Derivatives:
    def linear(values: Tensor) -> Tensor:
        return all_reduce(group, values, op, timeout=timeout)

    def backward(x: Tensor, y: Tensor, gradient: Tensor) -> Tensor:
        return _share(group, op, x, y, all_reduce(group, gradient, timeout=timeout), timeout)

    def jvp(x: Tensor, y: Tensor, tangent: Tensor) -> Tensor:
        share = _share(group, op, x, y, tangent.conj(), timeout).conj()
        return all_reduce(group, share, timeout=timeout)

    return Derivatives(backward, jvp, (x, y)) if op in _NONLINEAR else Derivatives(linear, linear)


ALL_REDUCE = define(
    f"all_reduce(Tensor x, {COMMON}, str op) -> Tensor",
    lambda x, _, group, timeout, op: group.all_reduce(x, op, timeout=timeout),
    lambda x, *_: shaped(x),
)
differentiate(ALL_REDUCE, _of_all_reduce)


@collective()
def reduce_scatter(
    group: Group,
    x: Tensor,
    op: str = "sum",
    *,
    counts: Sequence[int] | None = None,
    timeout: Timeout = None,
) -> Tensor:
    """`group.reduce_scatter`. Each `x` gets the gradient of the sum of all ranks' losses."""
    with Checking(group, "reduce_scatter"):
        x, op = _operand(x, op)
        counts = blocks(group, "reduce_scatter", x, 0, counts)
    stamp = stamp_for(group, "reduce_scatter", timeout, x)
    return REDUCE_SCATTER(x, stamp, group._key, timeout, op, counts)


def _of_reduce_scatter(
    group: Group, timeout: Timeout, x: Tensor, y: Tensor, op: str, counts: Sequence[int] | None
) -> Derivatives:
    rows = counts or even_counts(x.shape[0], group.size)

    def joined(part: Tensor) -> Tensor:
        return all_gather(group, part, counts=rows, timeout=timeout)

    def share(x: Tensor, y: Tensor, values: Tensor) -> Tensor:
        whole = None
        if op != "prod":
            whole = ALL_GATHER(y.detach(), None, group._key, timeout, 0, rows, True)[0]
        return _share(group, op, x, whole, values, timeout)

    def jvp(x: Tensor, y: Tensor, tangent: Tensor) -> Tensor:
        return reduce_scatter(
            group, share(x, y, tangent.conj()).conj(), counts=rows, timeout=timeout
        )

    if op in _NONLINEAR:
        return Derivatives(lambda x, y, gradient: share(x, y, joined(gradient)), jvp, (x, y))
    return Derivatives(
        lambda gradient: joined(gradient / group.size if op == "avg" else gradient),
        lambda tangent: reduce_scatter(group, tangent, op, counts=rows, timeout=timeout),
    )


REDUCE_SCATTER = define(
    f"reduce_scatter(Tensor x, {COMMON}, str op, SymInt[]? counts) -> Tensor",
    lambda x, _, group, timeout, op, counts: group.reduce_scatter(
        x, op, counts=counts, timeout=timeout
    ),
    lambda x, _, place, __, op, counts: shaped(
        x, (0, (counts or even_counts(x.shape[0], place.size))[place.rank])
    ),
)
differentiate(REDUCE_SCATTER, _of_reduce_scatter)


@collective(lambda group, x, counts=None, **_: counts is not None and can_stand_alone(x))
def all_gather(
    group: Group,
    x: Tensor,
    *,
    axis: int = 0,
    counts: Sequence[int] | None = None,
    timeout: Timeout = None,
) -> Tensor:
    """`group.all_gather`. Each `x` gets the gradient of the sum of all ranks' losses.

    In a graph all ranks' lengths must be equal, unless `counts` gives them.
    """
    with Checking(group, "all_gather"):
        x = x.unsqueeze(0) if tensor(x, "x").ndim == 0 else x
        axis = checks.axis(axis, "axis", x.ndim)
        counts = lengths(group, counts)
    stamp = stamp_for(group, "all_gather", timeout, x)
    return ALL_GATHER(x, stamp, group._key, timeout, axis, counts, needs_shapes())[0]


def _all_gather(
    x: Tensor, _: object, group: Group, timeout: Timeout, axis: int, counts: Any, is_even: bool
) -> tuple[Tensor, Tensor]:
    result, found = group.all_gather(x, axis=axis, return_counts=True, timeout=timeout)
    if counts or is_even:
        require_lengths(group, "all_gather", found, counts or [x.shape[axis]] * group.size)
    return result, torch.tensor(found, device="cpu")


def _fake_all_gather(
    x: Tensor, _: object, place: Place, __: Timeout, axis: int, counts: Any, is_even: bool
) -> tuple[Tensor, Tensor]:
    length = sum(counts) if counts else place.size * x.shape[axis]
    return shaped(x, (axis, length)), torch.empty(place.size, dtype=torch.int64, device="cpu")


def _of_all_gather(
    group: Group, timeout: Timeout, x: Tensor, y: Any, axis: int, counts: Any, is_even: bool
) -> Derivatives:
    if not counts:
        is_even = is_even or needs_shapes() or x.is_meta
        counts = [x.shape[axis]] * group.size if is_even else y[1].tolist()

    def backward(gradient: Tensor, _: object) -> Tensor:
        rows = reduce_scatter(group, gradient.movedim(axis, 0), counts=counts, timeout=timeout)
        return rows.movedim(0, axis)

    def jvp(tangent: Tensor) -> tuple[Tensor, None]:
        return all_gather(group, tangent, axis=axis, counts=counts, timeout=timeout), None

    return Derivatives(backward, jvp)


ALL_GATHER = define(
    f"all_gather(Tensor x, {COMMON}, int axis, SymInt[]? counts, bool is_even) -> (Tensor, Tensor)",
    _all_gather,
    _fake_all_gather,
    never_batched=[1],
)
differentiate(ALL_GATHER, _of_all_gather)


@collective()
def copy_to(group: Group, x: Tensor, *, timeout: Timeout = None) -> Tensor:
    """`x` as it is, where a value that all ranks hold alike enters work that they divide.

    The backward pass sums the ranks' gradients.
    """
    with Checking(group, "copy_to"):
        tensor(x, "x")
    stamp = stamp_for(group, "copy_to", timeout, x)
    if is_eager():  # An operator must not return a view, so in a graph it is a copy.
        return _record_copy_to(lambda x, *_: x.view_as(x), x, stamp, group._key, timeout)
    return _COPY_TO(x, stamp, group._key, timeout)


def _of_copy_to(group: Group, timeout: Timeout, x: Tensor, y: Tensor) -> Derivatives:
    is_view = y._is_view()

    def jvp(tangent: Tensor) -> Tensor:
        return tangent.view_as(tangent) if is_view else copy_to(group, tangent, timeout=timeout)

    return Derivatives(
        lambda gradient: reduce_from(group, gradient, timeout=timeout), jvp, has_local_jvp=True
    )


_COPY_TO = define(
    f"copy_to(Tensor x, {COMMON}) -> Tensor",
    lambda x, *_: x.clone(memory_format=torch.contiguous_format),
    lambda x, *_: shaped(x),
)
_record_copy_to = differentiate(_COPY_TO, _of_copy_to)


@collective()
def reduce_from(group: Group, x: Tensor, *, timeout: Timeout = None) -> Tensor:
    """The sum of all ranks' `x`, where divided work ends and all ranks go on alike.

    The backward pass hands on the gradient as it is, since they all compute the one same loss.
    """
    with Checking(group, "reduce_from"):
        tensor(x, "x")
    return _REDUCE_FROM(x, stamp_for(group, "reduce_from", timeout, x), group._key, timeout)


def _of_reduce_from(group: Group, timeout: Timeout, x: Tensor, y: Tensor) -> Derivatives:
    return Derivatives(
        lambda gradient: handed_on(group, gradient, timeout),
        lambda tangent: reduce_from(group, tangent, timeout=timeout),
        has_local_backward=True,
    )


_REDUCE_FROM = define(
    f"reduce_from(Tensor x, {COMMON}) -> Tensor",
    lambda x, _, group, timeout: group.all_reduce(x, timeout=timeout),
    lambda x, *_: shaped(x),
)
differentiate(_REDUCE_FROM, _of_reduce_from)


def handed_on(group: Group, gradient: Tensor, timeout: Timeout) -> Tensor:
    """A gradient that all ranks hold alike. Only a second derivative would tell it from itself."""
    return copy_to(group, gradient, timeout=timeout) if torch.is_grad_enabled() else gradient


def lengths(group: Group, counts: Any, total: Any = None) -> list[Any] | None:
    """`counts` as an operator takes it. Symbolic ones are checked when it runs."""
    if counts is None:
        return None
    size = place_of(group._key).size
    if needs_shapes() and isinstance(counts, (list, tuple)) and len(counts) == size:
        return list(counts)
    return list(checks.counts(counts, size, total))


def blocks(group: Group, call: str, x: Tensor, axis: int, counts: Any) -> list[Any] | None:
    """The same for those into which an axis of `x` is cut."""
    if x.ndim == 0:
        raise ValueError(f"{call} cuts axis {axis}, and a scalar has none")
    return None if counts is None else lengths(group, counts, x.shape[axis])


def op_name(op: Any) -> str:
    return op.value if isinstance(op, ops.ReduceOp) else ops.op_name(op)


def _operand(x: Any, op: object) -> tuple[Tensor, str]:
    """Logical and bitwise ops have no derivative, as in torch."""
    name = op_name(op)
    tensor(x, "x")
    return x if name in _LINEAR + _NONLINEAR else x.detach(), name


def _share(
    group: Group, op: str, x: Tensor, result: Tensor | None, gradient: Tensor, timeout: Timeout
) -> Tensor:
    """This rank's gradient, from that of the whole result of prod, min or max."""
    if op == "prod":
        # Dividing the result by x would fail at zeros, and where the product underflows.
        factors = all_gather(group, x[None], timeout=timeout)
        others = torch.cat([factors[: group.rank], factors[group.rank + 1 :]])
        return gradient * others.prod(0).conj()
    chosen = x == result
    return gradient / ALL_REDUCE(chosen.int(), None, group._key, timeout, "sum") * chosen
