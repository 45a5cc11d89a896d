"""The calls of coterie.mpi that programs make in their inner loops."""

from typing import Any

def for_mpi(method: Any, name: str, /) -> Any:
    """Has a native method make the call of this name itself, given ordinary arguments."""
