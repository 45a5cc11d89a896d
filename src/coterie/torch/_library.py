"""Registers a collective as an operator of torch, in the namespace `coterie`.

The operators are effects, so no compiler drops or reorders them. Each takes its group as the
group's key.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._higher_order_ops import effects
from torch.utils._pytree import tree_map_only

from coterie._errors import ClosedError, MismatchError
from coterie._group import Group
from coterie._runtime import ending
from coterie.torch._tracing import only_inlined

LIBRARY = torch.library.Library("coterie", "DEF")

_groups: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


class Place(NamedTuple):
    """All that a fake kernel knows of a group. Compiled code is cached across runs by the key."""

    rank: int
    size: int


def place_of(key: str) -> Place:
    rank, size = key.partition(":")[2].split("/")
    return Place(int(rank), int(size))


def group_with(key: str) -> Group:
    if key not in _groups:
        _groups.update({getattr(group, "_key", ""): group for group in ending.open_groups()})
    if (group := _groups.get(key)) is None:
        raise ClosedError("the group for which this graph was made is gone", "closed")
    assert isinstance(group, Group)
    return group


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    batch_axis: int = -1,
    never_batched: Collection[int] = (),
) -> Any:
    """The operator. Its `kernel` gets the Group, and its `fake` the Place, instead of the key.

    Under vmap its tensors and results have the batch at `batch_axis`. The last axis leaves the
    numbers of the others as they are. Arguments of the name "stamp" or "facts", and the results of
    the numbers in `never_batched`, are the same for all of a batch.
    """
    name = schema.partition("(")[0]
    tags = [getattr(torch.Tag, each, None) for each in ("pt2_compliant_tag", "cudagraph_unsafe")]
    # TorchScript keeps a call whose result is unused only if it has to assume the worst of it.
    LIBRARY.define(schema, "CONSERVATIVE", tags=[tag for tag in tags if tag is not None])
    operator = getattr(torch.ops.coterie, name).default
    arguments = operator._schema.arguments
    names = [each.name for each in arguments]
    at = names.index("group")

    @only_inlined
    def run(*args: Any) -> Any:
        with torch.no_grad():
            return kernel(*args[:at], group_with(args[at]), *args[at + 1 :])

    def pretend(*args: Any) -> Any:
        _keep_order_in_inductor(operator)
        return fake(*args[:at], place_of(args[at]), *args[at + 1 :])

    def batched(info: Any, axes: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        given = [
            each if name in ("stamp", "facts") else _batch(each, axis, info.batch_size, batch_axis)
            for name, each, axis in zip(names, args, axes, strict=True)
        ]
        result = operator(*given)
        if not isinstance(result, tuple | list):
            return result, None if result is None else batch_axis % result.ndim
        places = [
            None if i in never_batched or each.ndim == 0 else batch_axis % each.ndim
            for i, each in enumerate(result)
        ]
        return result, type(result)(places)

    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, pretend, lib=LIBRARY)
    torch.library.register_vmap(operator, batched, lib=LIBRARY)
    effects._register_effectful_op(operator, effects._EffectType.ORDERED)
    torch.fx.node.has_side_effect(operator)
    return operator


def _keep_order_in_inductor(operator: Any) -> None:
    """In torch 2.13 and 2.14, Inductor's scheduler loses the order of effects, but for this kind.

    Inductor takes seconds to import. It runs the fake kernel before it lowers the operator.
    """
    lowering = sys.modules.get("torch._inductor.lowering")
    if lowering is None or operator in lowering.lowerings:
        return
    ir = lowering.ir

    def lower(*args: Any) -> Any:
        results = ir.EffectfulKernel.create(operator, *args)
        return tree_map_only(ir.IRNode, ir.TensorBox.create, results)

    lowering.register_lowering(operator, type_promotion_kind=None)(lower)


def _batch(value: Any, axis: Any, size: int, to: int) -> Any:
    if isinstance(value, list):
        axes = axis or [None] * len(value)
        return [_batch(each, at, size, to) for each, at in zip(value, axes, strict=True)]
    if not isinstance(value, Tensor):
        return value
    return (
        value.expand(size, *value.shape).movedim(0, to) if axis is None else value.movedim(axis, to)
    )


def shaped(x: Tensor, *lengths: tuple[int, Any]) -> Tensor:
    """For a fake kernel: a contiguous tensor like `x`, but for the lengths of these axes."""
    shape = list(x.shape)
    for axis, length in lengths:
        shape[axis] = length
    return x.new_empty(shape)


def even_counts(length: Any, size: int) -> list[Any]:
    """As np.array_split cuts, with no question asked of a length that may be symbolic."""
    return [(length + size - 1 - rank) // size for rank in range(size)]


def require_lengths(group: Group, call: str, found: Sequence[int], wanted: Sequence[int]) -> None:
    if list(found) != list(wanted):
        raise MismatchError(
            f"{call} in group {group._name!r} got the lengths {list(found)} from the ranks, where "
            f"rank {group.rank} counts on {list(wanted)}. In a graph, all ranks' lengths must be "
            "equal, unless counts= gives them.",
            {rank: f"{call}(a length of {length})" for rank, length in enumerate(found)},
        )


def require_like(group: Group, call: str, found: Tensor, like: Tensor) -> Tensor:
    if (found.dtype, found.shape) != (like.dtype, like.shape):
        got, wanted = (f"{x.dtype}{list(x.shape)}".removeprefix("torch.") for x in (found, like))
        raise MismatchError(
            f"{call} in group {group._name!r} brought {got}, where rank {group.rank} counts on "
            f"{wanted}. In a graph, what arrives must be like what is sent, or like out=.",
            {group.rank: f"{call}(expecting {wanted})"},
        )
    return found
