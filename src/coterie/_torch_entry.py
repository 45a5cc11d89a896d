"""Tells torch.distributed of the backend "coterie".

Every `import torch` calls `register`, while torch is still being imported. So this module is small,
imports nothing at its top, and leaves the backend itself until a process group is made.
"""

from collections.abc import Iterator
from typing import Any

NAME = "coterie"


def register() -> None:
    try:
        import torch.distributed as dist

        if dist.is_available() and NAME not in dist.Backend.backend_list:
            dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
            dist.Backend.backend_capability[NAME] = _Devices(["cpu"])
            dist.Backend._plugins = _Plugins(dist.Backend._plugins)
    except Exception as error:  # It would make `import torch` fail.
        import logging

        logging.getLogger("coterie").warning("torch refused the backend %r: %r", NAME, error)


def _create(options: Any, _: object) -> Any:
    from coterie.torch._backend import create

    return create(options)


class _Devices(list[str]):
    """It has "cuda" too if there is a GPU, which takes too long to find out at import.

    Were that always there, torch would put tensors on a GPU that isn't, as in ShardedTensor.gather.
    """

    def __iter__(self) -> Iterator[str]:
        import torch

        return iter(["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"])

    def __contains__(self, device: object) -> bool:
        return any(device == each for each in self)


class _Plugins(dict[str, Any]):
    """torch's table of plugins, in which this one can be looked up but isn't listed.

    Once any is listed, torch leaves a "cpu:gloo" group with no default backend, and so with no name
    and no sequence numbers. Merely installing Coterie must not do that to a program.
    """

    def keys(self) -> Any:
        return {name: None for name in self if name != NAME.upper()}.keys()
