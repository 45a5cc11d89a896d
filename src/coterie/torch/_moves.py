"""The differentiable broadcast, all_to_all and exchange. Gradients go back the way values came."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from coterie._arrays import checks
from coterie._group import Group
from coterie.torch._graph import Derivatives, differentiate, stamp_for
from coterie.torch._library import (
    Place,
    define,
    even_counts,
    place_of,
    require_lengths,
    require_like,
    shaped,
)
from coterie.torch._reductions import COMMON, Timeout, blocks, lengths
from coterie.torch._tracing import (
    Checking,
    can_stand_alone,
    collective,
    is_transformed,
    needs_shapes,
    tensor,
)


@collective()
def broadcast(group: Group, x: Tensor | None, *, root: int = 0, timeout: Timeout = None) -> Tensor:
    """`group.broadcast`. The root's `x` gets the gradient of the sum of all ranks' losses.

    In a graph, and under torch.func, every rank passes an `x`.
    """
    with Checking(group, "broadcast"):
        inputs = [] if x is None else [tensor(x, "x")]
        root = checks.rank(root, "root", place_of(group._key).size)
        if x is None and (needs_shapes() or is_transformed()):
            raise TypeError("in a graph or under torch.func, x must be a tensor like the root's")
    return BROADCAST(x, stamp_for(group, "broadcast", timeout, *inputs), group._key, timeout, root)


def _of_broadcast(group: Group, timeout: Timeout, x: Any, y: Tensor, root: int) -> Derivatives:
    return Derivatives(
        lambda gradient: _reduce(group, gradient, root, timeout),
        lambda tangent: broadcast(group, tangent, root=root, timeout=timeout),
    )


BROADCAST = define(
    f"broadcast(Tensor? x, {COMMON}, int root) -> Tensor",
    lambda x, _, group, timeout, root: group.broadcast(x, root=root, timeout=timeout),
    lambda x, *_: shaped(x),
)
differentiate(BROADCAST, _of_broadcast)


def _reduce(group: Group, x: Tensor, root: int, timeout: Timeout) -> Tensor:
    stamp = stamp_for(group, "broadcast's adjoint", timeout, x)
    return REDUCE(x, stamp, group._key, timeout, "sum", root)


def _reduce_or_zeros(x: Tensor, _: Any, group: Group, timeout: Timeout, op: str, root: int) -> Any:
    total = group.reduce(x, op, root=root, timeout=timeout)
    return x.new_zeros(x.shape) if total is None else total


def _of_reduce(
    group: Group, timeout: Timeout, x: Tensor, y: Tensor, op: str, root: int
) -> Derivatives:
    def require_sum() -> None:
        if op != "sum":
            raise NotImplementedError(f"reduce with op={op!r} has no derivative; use all_reduce")

    def backward(gradient: Tensor) -> Tensor:
        require_sum()
        return broadcast(group, gradient, root=root, timeout=timeout)

    def jvp(tangent: Tensor) -> Tensor:
        require_sum()
        return _reduce(group, tangent, root, timeout)

    return Derivatives(backward, jvp)


REDUCE = define(
    f"reduce(Tensor x, {COMMON}, str op, int root) -> Tensor",
    _reduce_or_zeros,
    lambda x, *_: shaped(x),
)
differentiate(REDUCE, _of_reduce)


@collective(lambda group, x, recv_counts=None, **_: recv_counts is not None and can_stand_alone(x))
def all_to_all(
    group: Group,
    x: Tensor | Sequence[Tensor],
    *,
    counts: Sequence[int] | None = None,
    recv_counts: Sequence[int] | None = None,
    split_axis: int = 0,
    concat_axis: int = 0,
    return_counts: bool = False,
    timeout: Timeout = None,
) -> Any:
    """`group.all_to_all`, of a tensor or of a list with a tensor for each rank.

    In a graph, all ranks' shapes and `counts` must be equal, unless `recv_counts` gives the lengths
    that arrive.
    """
    with Checking(group, "all_to_all"):
        counted = checks.flag(return_counts, "return_counts")
        if isinstance(x, (list, tuple)):
            inputs = [tensor(block, f"x[{i}]") for i, block in enumerate(x)]
            checks.by_rank(inputs, "x", place_of(group._key).size)
            if counts is not None or recv_counts is not None or split_axis or concat_axis:
                raise ValueError("a list of tensors is cut already, and takes no counts or axes")
        else:
            inputs = [tensor(x, "x")]
            split, concat = checks.axes((0,) * inputs[0].ndim, split_axis, concat_axis)
            counts, arriving = (
                blocks(group, "all_to_all", x, split, counts),
                lengths(group, recv_counts),
            )
    stamp = stamp_for(group, "all_to_all", timeout, *inputs)
    if isinstance(x, (list, tuple)):
        return all_to_all_of_list(inputs, stamp, group._key, timeout, counted, _is_fixed())
    options = (split, concat, counts, arriving, needs_shapes())
    return all_to_all_of_tensor(x, stamp, group._key, timeout, counted, *options)


def all_to_all_of_tensor(
    x: Tensor, stamp: Any, key: str, timeout: Timeout, counted: bool, *options: Any
) -> Any:
    result, found = _ALL_TO_ALL(x, stamp, key, timeout, *options)
    if not counted:
        return result
    is_known = options[-1] or options[-2] is not None
    return result, _arriving(x, place_of(key), *options[:-1]) if is_known else found.tolist()


def _arriving(
    x: Tensor, place: Place, split: int, concat: int, counts: Any, recv_counts: Any
) -> list[Any]:
    """The lengths that arrive, if they are given or all ranks' arguments are alike."""
    if recv_counts:
        return list(recv_counts)
    own = (counts or even_counts(x.shape[split], place.size))[place.rank]
    return [own if split == concat else x.shape[concat]] * place.size


def _all_to_all(
    x: Tensor, _: Any, group: Group, timeout: Timeout, *options: Any
) -> tuple[Tensor, Tensor]:
    split, concat, counts, recv_counts, is_even = options
    result, found = group.all_to_all(
        x, counts=counts, split_axis=split, concat_axis=concat, return_counts=True, timeout=timeout
    )
    if is_even or recv_counts:
        wanted = _arriving(x, place_of(group._key), *options[:-1])
        require_lengths(group, "all_to_all", found, wanted)
    return result, torch.tensor(found, device="cpu")


def _fake_all_to_all(
    x: Tensor, _: Any, place: Place, __: Timeout, *options: Any
) -> tuple[Tensor, Tensor]:
    split, concat, counts = options[:3]
    own = (counts or even_counts(x.shape[split], place.size))[place.rank]
    result = shaped(x, (split, own), (concat, sum(_arriving(x, place, *options[:-1]))))
    return result, torch.empty(place.size, dtype=torch.int64, device="cpu")


def _of_all_to_all(group: Group, timeout: Timeout, x: Tensor, y: Any, *options: Any) -> Derivatives:
    split, concat, counts, recv_counts, is_even = options
    sent = counts or even_counts(x.shape[split], group.size)
    is_known = is_even or recv_counts or needs_shapes() or x.is_meta
    arrived = _arriving(x, place_of(group._key), *options[:-1]) if is_known else y[1].tolist()
    there = {"counts": sent, "recv_counts": arrived, "split_axis": split, "concat_axis": concat}
    back = {"counts": arrived, "recv_counts": sent, "split_axis": concat, "concat_axis": split}
    return Derivatives(
        lambda gradient, _: all_to_all(group, gradient, timeout=timeout, **back),
        lambda tangent: (all_to_all(group, tangent, timeout=timeout, **there), None),
    )


_ALL_TO_ALL = define(
    f"all_to_all(Tensor x, {COMMON}, int split_axis, int concat_axis, SymInt[]? counts, "
    "SymInt[]? recv_counts, bool is_even) -> (Tensor, Tensor)",
    _all_to_all,
    _fake_all_to_all,
    never_batched=[1],
)
differentiate(_ALL_TO_ALL, _of_all_to_all)


def all_to_all_of_list(
    xs: list[Tensor], stamp: Any, key: str, timeout: Timeout, counted: bool, is_even: bool
) -> Any:
    everyone = list(range(len(xs)))
    like = [xs[place_of(key).rank].detach()] * len(xs) if is_even else []
    arrived = EXCHANGE(xs, stamp, key, timeout, everyone, everyone, like, True)[:-1]
    return (
        (arrived, [each.shape[0] if each.ndim else 1 for each in arrived]) if counted else arrived
    )


@collective(lambda *_, **__: False)
def exchange(
    group: Group,
    xs: Mapping[int, Tensor],
    sources: Iterable[int],
    *,
    return_handle: bool = False,
    timeout: Timeout = None,
) -> Any:
    """`group.exchange`. With `return_handle` it is (result, handle).

    The handle is a zero that stands for the call in the graph. A rank that uses nothing that it
    receives joins the backward pass by adding it to its loss, or by `handle.backward()`.
    In a graph, what comes from a rank must be like what goes to it, or else like the first of `xs`.
    """
    with Checking(group, "exchange"):
        handled = checks.flag(return_handle, "return_handle")
        targets, origins, inputs = edges(group, xs, sources)
        like = guess(inputs, targets, origins) if _is_fixed() else []
    stamp = stamp_for(group, "exchange", timeout, *inputs)
    *arrived, handle = EXCHANGE(inputs, stamp, group._key, timeout, targets, origins, like, False)
    result = dict(zip(origins, arrived, strict=True))
    return (result, handle) if handled else result


def edges(group: Group, xs: Any, sources: Any) -> tuple[list[int], list[int], list[Tensor]]:
    if not isinstance(xs, Mapping):
        raise TypeError(f"xs must map ranks to tensors, not {type(xs).__name__}")
    size = place_of(group._key).size
    return (
        list(checks.ranks(xs, "the destinations", size)),
        list(checks.ranks(sources, "sources", size)),
        [tensor(x, f"the value for rank {rank}") for rank, x in xs.items()],
    )


def guess(xs: list[Tensor], targets: list[int], sources: list[int]) -> list[Tensor]:
    """What arrives from each source, if the ranks' tensors are alike."""
    if sources and not xs:
        raise ValueError("in a graph, a rank that sends nothing can't know the shapes that arrive")
    return [xs[targets.index(rank) if rank in targets else 0].detach() for rank in sources]


def _is_fixed() -> bool:
    """Under vmap, a rank whose tensors have no batch could not tell that those that arrive do."""
    return needs_shapes() or is_transformed()


def _exchange(xs: list[Tensor], _: Any, group: Group, timeout: Timeout, *options: Any) -> Any:
    targets, sources, like, is_all_to_all = options
    if is_all_to_all:
        arrived = group.all_to_all(xs, timeout=timeout)
    else:
        arrived = group.exchange(
            dict(zip(targets, xs, strict=True)), sources, timeout=timeout
        ).values()
    for found, wanted in zip(arrived, like, strict=False):
        require_like(group, "all_to_all" if is_all_to_all else "exchange", found, wanted)
    return [*arrived, _handle()]


def _fake_exchange(xs: list[Tensor], _: Any, place: Place, __: Timeout, *options: Any) -> Any:
    targets, sources, like, is_all_to_all = options
    like = like or ([xs[place.rank]] * len(xs) if is_all_to_all else guess(xs, targets, sources))
    return [*map(shaped, like), _handle()]


def _handle() -> Tensor:
    return torch.zeros((), dtype=torch.float32, device="cpu")


def _of_exchange(group: Group, timeout: Timeout, xs: Any, ys: Any, *options: Any) -> Derivatives:
    targets, sources, _, is_all_to_all = options
    sent, arrived = ([_outline(x) for x in each] for each in (xs, ys[:-1]))

    def carry(values: Any, to: Any, given: Any, origins: Any, wanted: Any) -> list[Tensor | None]:
        """Only the dtypes that have gradients travel. Both ends of an edge can tell."""
        going = {r: x for r, x, outline in zip(to, values, given, strict=True) if outline}
        coming = {
            r: _stand_in(*outline) for r, outline in zip(origins, wanted, strict=True) if outline
        }
        inputs = list(going.values())
        stamp = stamp_for(group, "all_to_all" if is_all_to_all else "exchange", timeout, *inputs)
        results = EXCHANGE(
            inputs, stamp, group._key, timeout, list(going), list(coming), [*coming.values()], False
        )
        return [dict(zip(coming, results, strict=False)).get(rank) for rank in origins]

    return Derivatives(
        lambda *gradients: carry(gradients[:-1], sources, arrived, targets, sent),
        lambda *tangents: (*carry(tangents, targets, sent, sources, arrived), _handle()),
    )


def _outline(x: Tensor) -> tuple[Any, ...]:
    """Empty if its dtype has no gradients."""
    return (x.shape, x.dtype, x.device) if x.is_floating_point() or x.is_complex() else ()


def _stand_in(shape: Any, dtype: Any, device: Any) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


EXCHANGE = define(
    f"exchange(Tensor[] xs, {COMMON}, int[] targets, int[] sources, Tensor[] like, "
    "bool is_all_to_all) -> Tensor[]",
    _exchange,
    _fake_exchange,
)
differentiate(EXCHANGE, _of_exchange)
