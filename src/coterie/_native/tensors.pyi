"""The native methods' own way to read plain torch tensors."""

from collections.abc import Callable
from typing import Any

def introduce(
    tensor: type,
    parameter: type,
    exchange_api: object,
    is_grad_enabled: Callable[[], bool],
    increment_version: Callable[[tuple[Any]], None],
    owner: Callable[..., Any],
    wrapper: type,
    /,
) -> None:
    """From now on calls with these two types are remembered, if DLPack's table is one it knows."""

def ignore_autograd(method: Any, /) -> Any:
    """Have a native method repeat its calls whether or not tensors require grad, and unrecorded."""

def read_blocking_op(options: Any, /) -> int | None:
    """From the memory of torch's AllreduceOptions: the op, if they block and have no timeout."""

def explain_binding(function: Callable[..., Any], /) -> None:
    """Show `function` as the native methods' `__get__`."""
