"""Coterie for PyTorch: a backend, differentiable collectives, and tensor parallelism."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "coterie.torch needs PyTorch. Install it with: pip install torch", name="torch"
    )

from coterie import _torch_entry
from coterie.torch._backend import group_of
from coterie.torch._loss import vocab_parallel_cross_entropy
from coterie.torch._moves import all_to_all, broadcast, exchange
from coterie.torch._reductions import all_gather, all_reduce, copy_to, reduce_from, reduce_scatter

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "copy_to",
    "exchange",
    "group_of",
    "reduce_from",
    "reduce_scatter",
    "vocab_parallel_cross_entropy",
]

_torch_entry.register()  # torch has done so already, unless it was told to load no plugins.
