"""The differentiable broadcast, all_to_all and exchange. Gradients go back the way values came."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from coterie._arrays import checks
from coterie._group import Group
from coterie.torch._graph import Differentiable, checking, record, tensor, uncompiled
from coterie.torch._shared import has_fractions


@uncompiled
def broadcast(
    group: Group, x: Tensor | None, *, root: int = 0, timeout: float | None = None
) -> Tensor:
    """`group.broadcast`. The root's `x` gets the gradient of the sum of all ranks' losses."""
    with checking(group, "broadcast"):
        inputs = [] if x is None else [tensor(x, "x")]

    def forward(x: Tensor | None = None) -> Tensor:
        return group.broadcast(x, root=root, timeout=timeout)

    def backward(gradient: Tensor) -> Tensor:
        return _reduce(group, gradient, root, timeout)

    return record(Differentiable(group, "broadcast", timeout, forward, backward), *inputs)


def _reduce(group: Group, x: Tensor, root: int, timeout: float | None) -> Tensor:
    """The sum on the root, and zeros elsewhere."""

    def forward(x: Tensor) -> Tensor:
        total = group.reduce(x, root=root, timeout=timeout)
        return x.new_zeros(()).expand_as(x) if total is None else total

    def backward(gradient: Tensor) -> Tensor:
        return broadcast(group, gradient, root=root, timeout=timeout)

    return record(Differentiable(group, "broadcast's adjoint", timeout, forward, backward), x)


@uncompiled
def all_to_all(
    group: Group,
    x: Tensor | Sequence[Tensor],
    *,
    counts: Sequence[int] | None = None,
    split_axis: int = 0,
    concat_axis: int = 0,
    return_counts: bool = False,
    timeout: float | None = None,
) -> Any:
    """`group.all_to_all`, of a tensor or of a list with a tensor for each rank."""
    listed = isinstance(x, list | tuple)
    with checking(group, "all_to_all"):
        counted = checks.flag(return_counts, "return_counts")
        inputs = [tensor(b, f"x[{i}]") for i, b in enumerate(x)] if listed else [tensor(x, "x")]
    arrived: list[int] = []

    def forward(*inputs: Tensor) -> Any:
        result, arrived[:] = group.all_to_all(
            list(inputs) if listed else inputs[0],
            counts=counts,
            split_axis=split_axis,
            concat_axis=concat_axis,
            return_counts=True,
            timeout=timeout,
        )
        return tuple(result) if listed else result

    def backward(*gradients: Tensor) -> Any:
        if listed:
            blocks = [each if _is_smooth(each) else torch.empty(0) for each in gradients]
            returned = all_to_all(group, blocks, timeout=timeout)
            return [each if wanted else None for each, wanted in zip(returned, smooth, strict=True)]
        axes: dict[str, Any] = {"split_axis": concat_axis, "concat_axis": split_axis}
        return all_to_all(group, gradients[0], counts=arrived, timeout=timeout, **axes)

    smooth = [_is_smooth(each) for each in inputs]
    result = record(Differentiable(group, "all_to_all", timeout, forward, backward), *inputs)
    result = list(result) if listed else result
    return (result, list(arrived)) if counted else result


@uncompiled
def exchange(
    group: Group,
    xs: Mapping[int, Tensor],
    sources: Iterable[int],
    *,
    return_handle: bool = False,
    timeout: float | None = None,
) -> Any:
    """`group.exchange`. With `return_handle` it is (result, handle).

    The handle is a zero that stands for the call in the graph. A rank that uses nothing that it
    receives joins the backward pass by adding it to its loss, or by `handle.backward()`.
    """
    with checking(group, "exchange"):
        handled = checks.flag(return_handle, "return_handle")
        if not isinstance(xs, Mapping):
            raise TypeError(f"xs must map ranks to tensors, not {type(xs).__name__}")
        targets = checks.ranks(xs, "the destinations", group.size)
        origins = checks.ranks(sources, "sources", group.size)
        inputs = [tensor(x, f"the value for rank {rank}") for rank, x in xs.items()]
    returning = [rank for rank, x in zip(targets, inputs, strict=True) if _is_smooth(x)]

    def forward(*inputs: Tensor) -> tuple[Tensor, ...]:
        arrived = group.exchange(dict(zip(targets, inputs, strict=True)), origins, timeout=timeout)
        return *arrived.values(), torch.zeros((), dtype=torch.float32, device="cpu")

    def backward(*gradients: Tensor) -> list[Tensor | None]:
        back = {
            r: each for r, each in zip(origins, gradients[:-1], strict=True) if _is_smooth(each)
        }
        returned = exchange(group, back, returning, timeout=timeout)
        return [returned.get(rank) for rank in targets]

    *arrived, handle = record(
        Differentiable(group, "exchange", timeout, forward, backward), *inputs
    )
    result = dict(zip(origins, arrived, strict=True))
    return (result, handle) if handled else result


def _is_smooth(x: Tensor | None) -> bool:
    """Whether its dtype has gradients. Both ends of an edge can tell."""
    return x is not None and has_fractions(x)
