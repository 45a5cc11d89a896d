"""The differentiable reductions, and all_gather, which is the adjoint of one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from coterie._arrays import checks
from coterie._calls import ops
from coterie._group import Group
from coterie.torch._graph import Differentiable, checking, record, tensor, uncompiled

_LINEAR = ("sum", "avg")
_NONLINEAR = ("prod", "min", "max")


@uncompiled
def all_reduce(group: Group, x: Tensor, op: str = "sum", *, timeout: float | None = None) -> Tensor:
    """`group.all_reduce`. Each `x` gets the gradient of the sum of all ranks' losses."""
    with checking(group, "all_reduce"):
        x, op = _operand(x, op)

    def forward(x: Tensor) -> Tensor:
        return group.all_reduce(x, op, timeout=timeout)

    def linear(gradient: Tensor) -> Tensor:
        return all_reduce(group, gradient, op, timeout=timeout)

    def nonlinear(x: Tensor, result: Tensor, gradient: Tensor) -> Tensor:
        total = all_reduce(group, gradient, timeout=timeout)
        return _share(group, op, x, result, total, timeout)

    saves = op in _NONLINEAR
    backward = nonlinear if saves else linear
    return record(Differentiable(group, "all_reduce", timeout, forward, backward, saves), x)


@uncompiled
def reduce_scatter(
    group: Group,
    x: Tensor,
    op: str = "sum",
    *,
    counts: Sequence[int] | None = None,
    timeout: float | None = None,
) -> Tensor:
    """`group.reduce_scatter`. Each `x` gets the gradient of the sum of all ranks' losses."""
    with checking(group, "reduce_scatter"):
        x, op = _operand(x, op)

    def forward(x: Tensor) -> Tensor:
        return group.reduce_scatter(x, op, counts=counts, timeout=timeout)

    def linear(gradient: Tensor) -> Tensor:
        return all_gather(
            group, gradient / group.size if op == "avg" else gradient, timeout=timeout
        )

    def nonlinear(x: Tensor, result: Tensor, gradient: Tensor) -> Tensor:
        whole = None if op == "prod" else group.all_gather(result.detach(), timeout=timeout)
        return _share(group, op, x, whole, all_gather(group, gradient, timeout=timeout), timeout)

    saves = op in _NONLINEAR
    backward = nonlinear if saves else linear
    return record(Differentiable(group, "reduce_scatter", timeout, forward, backward, saves), x)


@uncompiled
def all_gather(group: Group, x: Tensor, *, axis: int = 0, timeout: float | None = None) -> Tensor:
    """`group.all_gather`. Each `x` gets the gradient of the sum of all ranks' losses."""
    with checking(group, "all_gather"):
        shape = tensor(x, "x").shape
        axis = checks.axis(axis, "axis", max(len(shape), 1))
    counts: list[int] = []

    def forward(x: Tensor) -> Tensor:
        result, counts[:] = group.all_gather(x, axis=axis, return_counts=True, timeout=timeout)
        return result

    def backward(gradient: Tensor) -> Tensor:
        rows = reduce_scatter(group, gradient.movedim(axis, 0), counts=counts, timeout=timeout)
        return rows.movedim(0, axis).reshape(shape)

    return record(Differentiable(group, "all_gather", timeout, forward, backward), x)


@uncompiled
def copy_to(group: Group, x: Tensor, *, timeout: float | None = None) -> Tensor:
    """`x` as it is, where a value that all ranks hold alike enters work that they divide.

    The backward pass sums the ranks' gradients.
    """
    with checking(group, "copy_to"):
        tensor(x, "x")

    def backward(gradient: Tensor) -> Tensor:
        return reduce_from(group, gradient, timeout=timeout)

    return record(Differentiable(group, "copy_to", timeout, lambda x: x.view_as(x), backward), x)


@uncompiled
def reduce_from(group: Group, x: Tensor, *, timeout: float | None = None) -> Tensor:
    """The sum of all ranks' `x`, where divided work ends and all ranks go on alike.

    The backward pass hands on the gradient as it is, since they all compute the one same loss.
    """
    with checking(group, "reduce_from"):
        tensor(x, "x")

    def forward(x: Tensor) -> Tensor:
        return group.all_reduce(x, timeout=timeout)

    def backward(gradient: Tensor) -> Tensor:
        return copy_to(group, gradient, timeout=timeout)

    return record(
        Differentiable(group, "reduce_from", timeout, forward, backward, local_backward=True), x
    )


def _operand(x: Any, op: object) -> tuple[Tensor, str]:
    """Logical and bitwise ops have no derivative, as in torch."""
    name = ops.op_name(op)
    tensor(x, "x")
    return x if name in _LINEAR + _NONLINEAR else x.detach(), name


def _share(
    group: Group, op: str, x: Tensor, result: Tensor | None, gradient: Tensor, timeout: float | None
) -> Tensor:
    """This rank's gradient, from that of the whole result of prod, min or max."""
    if op == "prod":
        # Dividing the result by x would fail at zeros, and where the product underflows.
        factors = all_gather(group, x[None], timeout=timeout)
        others = torch.cat([factors[: group.rank], factors[group.rank + 1 :]])
        return gradient * others.prod(0).conj()
    chosen = x == result
    return gradient / group.all_reduce(chosen.int(), timeout=timeout) * chosen
