"""Puts a collective into the autograd graph, and keeps the ranks' backward passes in step.

Each rank has a graph of its own, and may skip a node that the others run. Their backward collective
would then meet its next one of the same shape, and all would get wrong gradients. So a small check
goes first each way. Forward, the ranks learn whether any of them needs a gradient, and then all get
a node. Backward, they compare the numbers of their nodes.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from coterie._arrays.inputs import NDArray
from coterie._calls.prepared import Prepared, Words, prepare
from coterie._errors import MismatchError, name_ranks
from coterie._group import Group, _python_collective

P = ParamSpec("P")
R = TypeVar("R")

_ADVICE = (
    "Every rank must run the backward pass of a collective if any does, with the same "
    "create_graph. A rank whose loss does not use the result y can add y.flatten()[:0].sum() to it."
)

_recorded: weakref.WeakKeyDictionary[Group, int] = weakref.WeakKeyDictionary()


class Differentiable(NamedTuple):
    """A collective and its derivative.

    `backward` takes the saved tensors, if any, and then a gradient for each result.

    It must hold no tensor itself, and use only differentiable calls.
    """

    group: Group
    name: str
    timeout: float | None
    forward: Callable[..., Any]
    backward: Callable[..., Any]
    saves: bool = False  # Whether `backward` needs the one input and the one result.
    local_backward: bool = False


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """Makes torch.compile break its graph at `function`, whose native calls it can't trace.

    It is one collective to its caller, so an interruption anywhere in it breaks its group.
    """
    hidden: Callable[P, R] = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            # `hidden` would import the compiler, which takes seconds.
            return (hidden if "torch._dynamo" in sys.modules else function)(*args, **kwargs)
        except BaseException as error:
            if isinstance(group := args[0] if args else kwargs.get("group"), Group):
                group._break_if_interrupted(f"coterie.torch.{function.__name__}", error)
            raise

    return call


def record(call: Differentiable, *inputs: Tensor) -> Any:
    """The result of `call.forward(*inputs)`, in the graph on all ranks or on none."""
    if not torch.is_grad_enabled():
        return _Collective.apply(call, 0, None, *inputs)
    group = call.group
    needs = any(x.requires_grad for x in inputs)
    words = f"coterie.torch.{call.name} with grad mode on"
    wanted = _largest(group, words, needs, timeout=call.timeout)[0] > 0
    _recorded[group] = number = _recorded.get(group, 0) + 1
    return _Collective.apply(call, number, anchor(wanted and not needs), *inputs)


def anchor(wanted: bool) -> Tensor | None:
    """An input that does nothing but make the results require grad."""
    return torch.empty(0, device="cpu", requires_grad=True) if wanted else None


class _Collective(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, call: Differentiable, number: int, _: Tensor | None, *inputs: Tensor
    ) -> Any:
        result = call.forward(*inputs)
        ctx.call, ctx.number, ctx.input_count = call, number, len(inputs)
        if call.saves:
            ctx.save_for_backward(*inputs, result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # First, since checkpointing may repeat collectives to get them.
        if not ctx.call.local_backward:
            _check_backward(ctx.call, ctx.number)
        results = ctx.call.backward(*saved, *map(_dense, gradients))
        if isinstance(results, Tensor):
            results = [results]
        return None, None, None, *results[: ctx.input_count]


def _dense(gradient: Tensor | None) -> Tensor | None:
    """Some of torch's operations hand back a sparse gradient, or zeros that have no memory."""
    if gradient is None:
        return None
    if gradient._is_zerotensor():
        return torch.zeros(gradient.shape, dtype=gradient.dtype, device="cpu")
    return gradient if gradient.layout == torch.strided else gradient.to_dense()


def _check_backward(call: Differentiable, number: int) -> None:
    name = f"coterie.torch.{call.name}"
    try:
        words = f"the backward pass of {name}, create_graph={torch.is_grad_enabled()}"
        highest, negated_lowest = _largest(call.group, words, number, timeout=call.timeout)
    except Exception as error:
        error.add_note(f"This was in the backward pass of {name}. {_ADVICE}")
        raise
    if highest == -negated_lowest:
        return
    numbers = call.group.all_gather(number, timeout=call.timeout).tolist()
    calls = {rank: f"{name}, differentiable call {n}" for rank, n in enumerate(numbers)}
    lines = [
        f"  {name_ranks([rank for rank in calls if calls[rank] == text])}: {text}"
        for text in dict.fromkeys(calls.values())
    ]
    head = f"ranks of group {call.group._name!r} are in the backward passes of different calls"
    raise MismatchError("\n".join([head, *lines, _ADVICE]), calls)


def _largest(group: Group, words: str, value: int, timeout: float | None) -> Sequence[int]:
    """The largest of the ranks' values, and the largest of their negatives."""
    both: list[int] = _check(group, np.array([value, -value]), words, timeout=timeout).tolist()
    return both


@_python_collective
def _check(group: Group, values: NDArray, words: str, *, timeout: float | None) -> Prepared:
    """An all_reduce with `words` for a signature, so that it matches no other call."""
    return prepare(
        group._planner, "all_reduce", x=values, op="max", words=Words("all_reduce", words)
    )


@contextlib.contextmanager
def checking(group: object, name: str) -> Iterator[None]:
    """Makes a call whose arguments are refused use up its place, as those of Group do."""
    if not isinstance(group, Group):
        raise TypeError(f"the first argument must be a coterie.Group, not {type(group).__name__}")
    try:
        yield
    except (TypeError, ValueError) as error:
        group._refuse_for(f"coterie.torch.{name}", error)
        raise


def tensor(value: object, name: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch tensor, not {type(value).__name__}")
    return value
