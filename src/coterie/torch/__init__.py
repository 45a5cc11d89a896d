"""Coterie for PyTorch: differentiable collectives, and the pieces of tensor parallelism."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "coterie.torch needs PyTorch. Install it with: pip install 'coterie[torch]'", name="torch"
    )
