"""A `Store` that is one key in a store of torch.distributed."""

from __future__ import annotations

import datetime
import functools
from collections.abc import Callable
from typing import Any

from coterie._bootstrap.launchers.store import REQUEST_TIMEOUT


class TorchStore:
    def __init__(self, open_store: Callable[[], Any], job: str, name: str) -> None:
        self._open = functools.cache(open_store)
        self._key = f"coterie/{job}"
        self._name = name

    def post(self, value: str) -> None:
        self._open().set(self._key, value)

    def read(self, stale: str, seconds: float) -> str | None:
        store = self._open()
        return store.get(self._key).decode() if store.check([self._key]) else None

    def __str__(self) -> str:
        return self._name


def agents_store(host: str, port: int) -> Any:
    from torch.distributed import TCPStore

    timeout = datetime.timedelta(seconds=REQUEST_TIMEOUT)
    return TCPStore(host, port, is_master=False, timeout=timeout, wait_for_workers=False)


def default_store() -> Any:
    from torch.distributed.distributed_c10d import _get_default_store

    return _get_default_store()
