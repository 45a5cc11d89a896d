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
