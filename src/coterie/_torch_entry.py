"""Tells torch.distributed of the backend "coterie".

Every `import torch` calls `register`, while torch is still being imported. So this module is small,
imports nothing at its top, and leaves the backend itself until a process group is made.
"""

from typing import Any

NAME = "coterie"


def register() -> None:
    try:
        import torch.distributed as dist

        if dist.is_available() and NAME not in dist.Backend.backend_list:
            dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
            dist.Backend._plugins = _Plugins(dist.Backend._plugins)
    except Exception as error:  # It would make `import torch` fail.
        import logging

        logging.getLogger("coterie").warning("torch refused the backend %r: %r", NAME, error)


def _create(options: Any, _: object) -> Any:
    from coterie.torch._backend import create

    return create(options)


class _Plugins(dict[str, Any]):
    """torch's table of plugins, in which this one can be looked up but isn't listed.

    Once any is listed, torch leaves a "cpu:gloo" group with no default backend, and so with no name
    and no sequence numbers. Merely installing Coterie must not do that to a program.
    """

    def keys(self) -> Any:
        return {name: None for name in self if name != NAME.upper()}.keys()
