"""Lets a process import the modules that its parent loaded from files outside `sys.path`.

Functions are pickled as a module's name, and test runners and plug-in systems load modules that
no import statement would find.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


def module_files() -> dict[str, str]:
    """The source file of each module that this process has loaded."""
    files = {}
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), ModuleType) and name != "__main__":
            # Plain attribute access would wake a lazy module.
            file = object.__getattribute__(module, "__dict__").get("__file__")
            if isinstance(file, str) and file.endswith(".py"):
                files[name] = file
    return files


def fall_back_on(files: dict[str, str]) -> None:
    """Import from another process's `module_files` whatever can't be found in the usual ways."""
    sys.meta_path.append(_Finder(files))


class _Finder:
    """That process may be on another host, so its files may not be here."""

    def __init__(self, files: dict[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name in self._files and os.path.exists(self._files[name]):
            return importlib.util.spec_from_file_location(name, self._files[name])
        inside = (file for other, file in self._files.items() if other.startswith(f"{name}."))
        if any(map(os.path.exists, inside)):
            return ModuleSpec(name, None, is_package=True)
        return None
