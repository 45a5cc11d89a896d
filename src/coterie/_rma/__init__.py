"""Transfers with no matching call at the other end: values by name, and windows."""

from typing import TYPE_CHECKING

from coterie._system import lazy

__all__ = ["fetching", "values", "window"]

if TYPE_CHECKING:
    from coterie._rma import fetching, values, window
else:
    __getattr__ = lazy.modules_of(__name__, __all__)
