"""The native methods' own way to read plain torch tensors."""

from collections.abc import Callable
from typing import Any

class TensorHold:
    """Keeps the memory that a tensor had, whatever becomes of the tensor and its storage."""

    tensor: Any
    storage: Any
    dtype: Any
    start: int
    """Where the storage's memory was."""
    address: int
    """Where the tensor's first element was."""

    def has_moved(self) -> bool:
        """Whether the tensor is no longer at `address`."""

def hold_tensor(tensor: Any, /) -> TensorHold: ...
def hold_memory(array: Any, /) -> object:
    """While the result lives, no resizing or closing of the array's owner frees its memory."""

def introduce(
    tensor: type,
    parameter: type,
    exchange_api: object,
    is_grad_enabled: Callable[[], bool],
    increment_version: Callable[[tuple[Any]], None],
    from_numpy: Callable[..., Any],
    /,
) -> None:
    """From now on the binding reads these two types, if DLPack's table is one it knows."""
