"""Packages that load their modules on first use."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection
from types import ModuleType


def modules_of(package: str, names: Collection[str]) -> Callable[[str], ModuleType]:
    """The package's `__getattr__`."""

    def load(name: str) -> ModuleType:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    return load
