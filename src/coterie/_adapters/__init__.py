"""The adapters in native/torch and native/xla, compiled against the user's own framework."""

from __future__ import annotations

import importlib.util
from types import ModuleType

from coterie._adapters import cache
from coterie._adapters.frameworks import ADAPTERS, TORCH, XLA, Adapter
from coterie._errors import CoterieError

__all__ = ["ADAPTERS", "TORCH", "XLA", "Adapter", "cache", "load"]


def load(adapter: Adapter) -> ModuleType:
    """Its extension module, which is built first if the cache lacks it."""
    library = cache.ensure(adapter)
    spec = importlib.util.spec_from_file_location(adapter.module, library)
    assert spec is not None
    try:
        return importlib.util.module_from_spec(spec)
    except (ImportError, RuntimeError) as error:
        raise CoterieError(
            f"{adapter.title} can't be loaded: {error}\nDelete {library} to have it built again."
        ) from None
