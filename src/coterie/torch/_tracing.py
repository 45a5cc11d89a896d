"""Which of torch's tracers is at work, and what that allows a call.

A graph needs the shape of each result before it runs. Where that depends on other ranks, a call
takes their lengths for equal, and checks them when it runs. torch.compile can instead break its
graph and run the call as it is, and so it does unless it has been told not to.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from coterie._group import Group

P = ParamSpec("P")
R = TypeVar("R")

_MODES = torch._C._TorchDispatchModeKey


def is_recorded() -> bool:
    """Whether calls are going into a graph."""
    return bool(torch.compiler.is_dynamo_compiling() or torch._C._is_tracing() or _is_in_make_fx())


def needs_shapes() -> bool:
    """Whether results must have shapes that follow from this rank's arguments alone."""
    return bool(torch.compiler.is_dynamo_compiling() or _is_in_make_fx() or is_fake())


def is_fake() -> bool:
    return torch._C._get_dispatch_mode(_MODES.FAKE) is not None


def is_transformed() -> bool:
    """Whether this is within a function of torch.func."""
    return bool(torch._C._are_functorch_transforms_active())


def is_eager() -> bool:
    """Whether Python may read the values of tensors."""
    return not (is_recorded() or is_fake() or is_transformed())


def _is_in_make_fx() -> bool:
    return (
        torch._C._get_dispatch_mode(_MODES.PROXY) is not None
        or torch._ops._get_dispatch_mode_pre_dispatch(_MODES.PROXY) is not None
    )


def must_not_break() -> bool:
    """Whether torch.compile, which is at work, has to make one graph."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return bool(tracer.one_graph or tracer.export or getattr(tracer, "error_on_graph_break", False))


# As torch.compiler.assume_constant_result, which would import the compiler. That takes seconds.
must_not_break._dynamo_marked_constant = True  # type: ignore[attr-defined]


def only_inlined(function: Callable[P, R]) -> Callable[P, R]:
    """Where torch.compile breaks its graph at `function`, it leaves that and all below alone."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)
    return function


def can_stand_alone(x: object) -> bool:
    """Whether a graph can hold a differentiable call on `x`, whatever the other ranks pass.

    If this rank needs no gradient, only they can tell whether the result does.
    """
    return isinstance(x, Tensor) and x.is_cpu and (x.requires_grad or not torch.is_grad_enabled())


def collective(
    fits_any_graph: Callable[..., bool] = lambda group, x, *_, **__: can_stand_alone(x),
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """For a function of coterie.torch. Unless its arguments fit, torch.compile breaks its graph.

    It is one collective to its caller, so an interruption anywhere in it breaks its group.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        hidden: Callable[P, R] = torch._disable_dynamo(function)

        @only_inlined
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if torch.compiler.is_dynamo_compiling():
                fits = must_not_break() or fits_any_graph(*args, **kwargs)
                return (function if fits else hidden)(*args, **kwargs)
            try:
                return (hidden if "torch._dynamo" in sys.modules else function)(*args, **kwargs)
            except BaseException as error:
                if isinstance(group := args[0] if args else kwargs.get("group"), Group):
                    group._break_if_interrupted(f"coterie.torch.{function.__name__}", error)
                raise

        return call

    return decorate


class Checking:
    """A block in which a call whose arguments are refused uses up its place, as a Group's does."""

    def __init__(self, group: Any, name: str) -> None:
        if not isinstance(group, Group):
            raise TypeError(
                f"the first argument must be a coterie.Group, not {type(group).__name__}"
            )
        self._group, self._name = group, name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, (TypeError, ValueError)) and not needs_shapes():
            self._group._refuse_for(f"coterie.torch.{self._name}", error)


def tensor(value: object, name: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch tensor, not {type(value).__name__}")
    return value
