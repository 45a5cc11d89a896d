"""What becomes of a Group's call while torch or JAX records a program instead of running it.

The binding calls these functions. Nothing here imports a library before the program has.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from coterie._errors import CoterieError

Probe = tuple[Callable[[], object], object]
"""A quick function, and what it gives while there is surely nothing to do."""


def probes() -> tuple[Probe, ...]:
    """Asked again whenever a module has been imported. A library may be half imported."""
    found: list[Probe] = []

    def watch(owner: object, name: str, usual: object) -> None:
        if hasattr(owner, name):
            found.append((functools.partial(getattr, owner, name), usual))

    watch(sys.modules.get("torch.utils._python_dispatch"), "_is_in_torch_dispatch_mode", False)
    if is_tracing := getattr(sys.modules.get("torch._C"), "_is_tracing", None):
        found.append((is_tracing, False))
    core = sys.modules.get("jax._src.core")
    watch(getattr(core, "trace_ctx", None), "trace", getattr(core, "eval_trace", None))
    if "coterie.jax" in sys.modules:
        dispatch = sys.modules.get("jax._src.dispatch")
        watch(getattr(dispatch, "runtime_tokens", None), "current_tokens", {})
    return tuple(found)


def intercept(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The result of a Group's method if torch records it, or NotImplemented if it is to run."""
    _heed_jax(f"Group.{name}", [*args, *kwargs.values()])
    if "torch" not in sys.modules:
        return NotImplemented
    from coterie.torch import _captured

    return _captured.intercept(name, args, kwargs)


def refuse(call: str | None) -> None:
    """For a call that no graph can hold. Without one, it only lets JAX's own calls go first."""
    _heed_jax(call, [])
    if call is not None and "torch" in sys.modules:
        from coterie.torch import _captured

        _captured.refuse_if_recorded(call)


def bind(method: Any, group: Any, owner: type | None = None) -> Any:
    """How torch.compile binds a native method. It follows this function, and nothing runs it."""
    if group is None:
        return method
    from coterie.torch import _captured

    return functools.partial(_captured.in_dynamo, method, group)


def _heed_jax(call: str | None, arguments: list[Any]) -> None:
    core = sys.modules.get("jax._src.core")
    if not hasattr(core, "Tracer"):
        return
    assert core is not None
    listed = [each for given in arguments if type(given) in (list, tuple) for each in given]
    is_given_one = any(isinstance(each, core.Tracer) for each in arguments + listed)
    # Under grad or vmap alone, Python runs anew each time, and a call on plain values is right.
    if call is not None and (is_given_one or core.unsafe_am_i_under_a_jit()):
        raise CoterieError(
            f"{call} was called while JAX traces a function, so it would not run when the function "
            "does. Use the collectives of coterie.jax there, or make the call outside."
        )
    if "coterie.jax" in sys.modules:
        from coterie.jax import _runtime

        _runtime.finish_calls()
