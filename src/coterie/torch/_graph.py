"""Gives an operator its derivatives, and keeps the ranks' backward passes in step.

Each rank has a graph of its own, and may skip a node that the others run. Their backward collective
would then meet its next one of the same shape, and all would get wrong gradients. So a small check
goes first each way. Forward, the ranks learn whether any of them needs a gradient, and then all get
a node. Backward, they compare the numbers of their nodes, which a *stamp* carries there.

A compiled rank makes the same calls as an eager one, so the two can be mixed.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.forward_ad import _set_fwd_grad_enabled

from coterie._arrays.inputs import NDArray
from coterie._calls.prepared import Prepared, Words, prepare
from coterie._errors import MismatchError, name_ranks
from coterie._group import Group, _python_collective
from coterie.torch._library import LIBRARY, define, group_with
from coterie.torch._tracing import is_eager

_ADVICE = (
    "Every rank must run the backward pass of a collective if any does, with the same "
    "create_graph. A rank whose loss does not use the result y can add y.flatten()[:0].sum() to it."
)
# A stamp is its number times this. No two calls get the same, and yet tools that compare the
# results of two runs, such as opcheck, should see no difference.
_STAMP_UNIT = 2.0**-100

_recorded: weakref.WeakKeyDictionary[Group, int] = weakref.WeakKeyDictionary()


class Derivatives(NamedTuple):
    """Those of one call. The functions hold no tensor, and use only differentiable calls.

    Both take the `saved` tensors, and then a gradient for each result or a tangent for each input.
    """

    backward: Callable[..., Any]
    jvp: Callable[..., Any]
    saved: tuple[Tensor, ...] = ()
    has_local_backward: bool = False
    has_local_jvp: bool = False


def differentiate(operator: Any, derivatives: Callable[..., Derivatives]) -> Callable[..., Any]:
    """For an operator of (x or a list of them, stamp, group, timeout, ...).

    `derivatives` takes the Group, the timeout, x, the result, and the other arguments. This gives a
    function of (forward, the operator's arguments) that does the same with another forward pass.
    """
    name = operator._opname
    is_listed = isinstance(operator._schema.arguments[0].type, torch.ListType)

    # Unlike torch.library's own, such a function has a forward mode, and works under torch.func.
    class Function(torch.autograd.function._SingleLevelFunction):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, run: Any, rest: tuple[Any, ...], stamp: Any, *inputs: Any) -> Any:
            key, timeout, *options = rest
            x = list(inputs) if is_listed else inputs[0]
            result = run(x, stamp, *rest)
            rules = derivatives(group_with(key), timeout, x, result, *options)
            ctx.save_for_backward(*rules.saved)
            ctx.save_for_forward(*rules.saved)
            ctx.rules, ctx.key, ctx.timeout = rules._replace(saved=()), key, timeout
            ctx.stamp, ctx.given = stamp, [each is not None for each in inputs]
            return tuple(result) if is_listed else result

        @staticmethod
        def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
            saved = ctx.saved_tensors  # First, since checkpointing may repeat collectives for them.
            if not ctx.rules.has_local_backward:
                words = f"the backward pass of coterie.torch.{name}"
                _meet(ctx, f"{words}, create_graph={torch.is_grad_enabled()}", name)
            results = ctx.rules.backward(*saved, *map(_dense, gradients))
            results = results if is_listed else [results]
            return (
                None,
                None,
                None,
                *(r if g else None for r, g in zip(results, ctx.given, strict=True)),
            )

        @staticmethod
        def jvp(ctx: Any, _run: None, _rest: None, _stamp: Any, *tangents: Tensor) -> Any:
            if not ctx.rules.has_local_jvp:
                _meet(ctx, f"the forward derivative of coterie.torch.{name}", name)
            # An enclosing jvp has to see these operations, and this one must not.
            with _set_fwd_grad_enabled(True):
                saved = [torch._unpack_dual(each, 0)[0] for each in ctx.saved_tensors]
                return ctx.rules.jvp(*saved, *map(_dense, tangents))

    Function.__name__ = Function.__qualname__ = f"coterie_{name}"

    def record(run: Callable[..., Any], x: Any, stamp: Tensor | None, *rest: Any) -> Any:
        with enable_single_level_autograd_function():
            result = Function.apply(run, rest, stamp, *(x if is_listed else [x]))
        return list(result) if is_listed else result

    def with_autograd(keys: Any, *args: Any) -> Any:
        modes = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

        # The transforms of torch.func that enclose this one need the modes as they were.
        def run(*given: Any) -> Any:
            with (
                torch.set_grad_enabled(modes[0]),
                _set_fwd_grad_enabled(modes[1]),
                torch._C._AutoDispatchBelowAutograd(),
            ):
                return operator.redispatch(keys & torch._C._after_autograd_keyset, *given)

        return record(run, *args)

    LIBRARY.impl(name, with_autograd, "Autograd", with_keyset=True)
    return record


def _dense(gradient: Tensor | None) -> Tensor | None:
    """Some of torch's operations hand back a sparse gradient, or zeros that have no memory."""
    if gradient is None:
        return None
    if gradient._is_zerotensor():
        return torch.zeros(gradient.shape, dtype=gradient.dtype, device="cpu")
    return gradient if gradient.layout == torch.strided else gradient.to_dense()


def stamp_for(group: Group, name: str, timeout: float | None, *inputs: Tensor) -> Tensor | None:
    """The stamp of a differentiable call. It requires grad if only other ranks' inputs do."""
    if not torch.is_grad_enabled():
        return None
    needs = any(x.requires_grad for x in inputs)
    if not is_eager():
        return _stamp(group._key, timeout, name, needs)
    stamp, wanted = _agree(group, timeout, name, needs, is_fixed=False)
    return stamp.requires_grad_(wanted and not needs)


def _agree(
    group: Group, timeout: float | None, name: str, needs: bool, is_fixed: bool
) -> tuple[Tensor, bool]:
    """A stamp, and whether any rank needs a gradient. If `is_fixed`, this one can't come to."""
    words = f"coterie.torch.{name} with grad mode on"
    wanted, refused = _largest(group, words, [needs, is_fixed and not needs], timeout)
    if wanted and refused:
        raise gradients_differ(group, name, needs, timeout)
    _recorded[group] = number = _recorded.get(group, 0) + 1
    return torch.tensor(number * _STAMP_UNIT, dtype=torch.float64, device="cpu"), bool(wanted)


def gradients_differ(group: Group, name: str, needs: bool, timeout: float | None) -> MismatchError:
    everyone = group.all_gather(needs, timeout=timeout).tolist()
    return MismatchError(
        f"the input of coterie.torch.{name} requires grad only on "
        f"{name_ranks(rank for rank, each in enumerate(everyone) if each)} of group "
        f"{group._name!r}. In a graph, and under torch.func, it must on all ranks or on none.",
        {rank: f"coterie.torch.{name}(requires_grad={each})" for rank, each in enumerate(everyone)},
    )


_stamp = define(
    "stamp(str group, float? timeout, str name, bool needs_gradient) -> Tensor",
    lambda group, timeout, name, needs: _agree(group, timeout, name, needs, is_fixed=True)[0],
    lambda *_: torch.empty((), dtype=torch.float64, device="cpu"),
)


def _meet(ctx: Any, words: str, name: str) -> None:
    if is_eager():
        _compare(ctx.stamp, group_with(ctx.key), ctx.timeout, words, name)
    else:
        stamp = None if ctx.stamp is None else ctx.stamp.detach()
        _compare_stamps(stamp, ctx.key, ctx.timeout, words, name)


def _compare(
    stamp: Tensor | None, group: Group, timeout: float | None, words: str, name: str
) -> None:
    number = 0 if stamp is None else round(stamp.item() / _STAMP_UNIT)
    try:
        highest, negated_lowest = _largest(group, words, [number, -number], timeout)
    except Exception as error:
        error.add_note(f"This was in {words.partition(',')[0]}. {_ADVICE}")
        raise
    if highest == -negated_lowest:
        return
    numbers = group.all_gather(number, timeout=timeout).tolist()
    calls = {r: f"coterie.torch.{name}, differentiable call {n}" for r, n in enumerate(numbers)}
    lines = [
        f"  {name_ranks([rank for rank in calls if calls[rank] == text])}: {text}"
        for text in dict.fromkeys(calls.values())
    ]
    head = f"ranks of group {group._name!r} are in the backward passes of different calls"
    raise MismatchError("\n".join([head, *lines, _ADVICE]), calls)


_compare_stamps = define(
    "compare_stamps(Tensor? stamp, str group, float? timeout, str words, str name) -> ()",
    _compare,
    lambda *_: None,
)


def _largest(group: Group, words: str, values: Sequence[int], timeout: float | None) -> list[int]:
    largest: list[int] = _check(group, np.array(values, np.int64), words, timeout=timeout).tolist()
    return largest


@_python_collective
def _check(group: Group, values: NDArray, words: str, *, timeout: float | None) -> Prepared:
    """An all_reduce with `words` for a signature, so that it matches no other call."""
    return prepare(
        group._planner, "all_reduce", x=values, op="max", words=Words("all_reduce", words)
    )
