"""Coterie for JAX: collectives that work under jit, grad and vmap."""

import importlib.util

from coterie import _adapters

if importlib.util.find_spec("jax") is None:
    raise ModuleNotFoundError("coterie.jax needs JAX. Install it with: pip install jax", name="jax")
_adapters.XLA.release()  # An older JAX lacks some of what is imported below.

from coterie.jax._calls import (  # noqa: E402
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    recv,
    reduce_scatter,
    scan,
    send,
    shift,
)

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "recv",
    "reduce_scatter",
    "scan",
    "send",
    "shift",
]
