"""What compiled calls need to run: the handler, their groups, and one order with Python's."""

from __future__ import annotations

import atexit
import functools
import weakref
from types import ModuleType
from typing import Any

import jax
from jax._src import dispatch, effects

from coterie import _adapters, _native
from coterie._arrays.inputs import Kind
from coterie._group import Group
from coterie._runtime import ending
from coterie._system.log import logger

TARGET = "coterie"

# For each group that the handler knows, the weak reference that it has been lent.
_references: dict[int, weakref.ref[Group]] = {}


class _Calls(effects.Effect):  # type: ignore[misc]
    def __str__(self) -> str:
        return "Coterie"


class _OrderedCalls(_Calls):
    pass


EFFECT = _OrderedCalls()
"""One for all groups, since ranks that took two groups' calls in other orders would hang."""
# A function that is compiled ahead of time loses its token on its second run, unless it also has an
# effect that is not ordered.
EFFECTS = frozenset([EFFECT, _Calls()])

effects.ordered_effects.add_type(_OrderedCalls)
for _kinds in (
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
):
    _kinds.add_type(_Calls)


@functools.cache
def _adapter() -> ModuleType:
    module = _adapters.load(_adapters.XLA)
    jax.ffi.register_ffi_target(TARGET, module.handler(), platform="cpu")
    return module


def number_of(group: Group) -> int:
    """By which the handler finds it, for as long as it lives."""
    number, adapter = int(group._key.partition(":")[0]), _adapter()

    def forget(_: object) -> None:
        adapter.remove_group(number)
        del _references[number]

    reference = _references.setdefault(number, weakref.ref(group, forget))
    adapter.add_group(number, _native.communicator_of(group, Kind.JAX), reference, _describe)
    return number


def _describe(error: BaseException) -> str:
    # Arguments were checked when the call was traced, so this one is about what arrived.
    if isinstance(error, ValueError):
        return (
            f"MismatchError: {error}. In a graph, all ranks' shapes must be equal, unless counts= "
            "gives their lengths."
        )
    return f"{type(error).__name__}: {error}"


def finish_calls(raises: bool = False) -> None:
    """Wait for this thread's compiled calls, which JAX may still be running.

    After one has failed, JAX fails all later ones with its error. That ends here.
    """
    tokens: dict[Any, Any] = dispatch.runtime_tokens.current_tokens
    if (token := tokens.get(EFFECT)) is None:
        return
    try:
        token.block_until_ready()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        del tokens[EFFECT]
        dispatch.runtime_tokens.output_runtime_tokens.clear()
        if raises:
            raise
        logger().warning("a call in a compiled function has failed: %s", error)
    else:
        del tokens[EFFECT]


@atexit.register
def _finish_at_exit() -> None:
    """Before JAX's own handler, which would wait for a call that Ctrl-C has left behind."""
    ending.close_if_failing()
    finish_calls()
