"""MPI.pickle. An object travels as its pickle, which a program may also send or take as bytes."""

from __future__ import annotations

import hmac
import os
import pickle as standard
from collections.abc import Callable, Iterable
from typing import Any

from coterie.mpi import _constants as c
from coterie.mpi._errors import MpiError
from coterie.mpi._memory import buffer

_THRESHOLD = 256 << 10
_SIGNATURE_BYTES = 32


class Pickle:
    """Calling `__init__` again on MPI.pickle changes how all communicators pickle."""

    __module__ = "coterie.mpi.MPI"

    def __init__(
        self,
        dumps: Callable[..., bytes] | None = None,
        loads: Callable[..., Any] | None = None,
        protocol: int | None = None,
        threshold: int | None = None,
    ) -> None:
        self._dumps: Callable[..., bytes] = dumps or standard.dumps
        self._loads: Callable[..., Any] = loads or standard.loads
        self.PROTOCOL, self.THRESHOLD = protocol, threshold

    @property
    def PROTOCOL(self) -> int | None:
        return self._protocol

    @PROTOCOL.setter
    def PROTOCOL(self, protocol: int | None) -> None:
        is_default = protocol is None and self._dumps is standard.dumps
        self._protocol = standard.HIGHEST_PROTOCOL if is_default else protocol

    @property
    def THRESHOLD(self) -> int | None:
        """The size from which `dumps_oob` keeps a buffer out of band."""
        return self._threshold

    @THRESHOLD.setter
    def THRESHOLD(self, threshold: int | None) -> None:
        self._threshold = _THRESHOLD if threshold is None else threshold

    def dumps(self, obj: Any) -> bytes:
        return self._dumps(obj) if self._protocol is None else self._dumps(obj, self._protocol)

    def loads(self, data: Any) -> Any:
        # Other libraries' functions may take nothing but bytes.
        return self._loads(data if self._loads is standard.loads else bytes(data))

    def dumps_oob(self, obj: Any) -> tuple[bytes, list[buffer]]:
        buffers: list[buffer] = []

        def stays_in_band(each: standard.PickleBuffer) -> bool:
            if each.raw().nbytes < self._threshold:
                return True
            buffers.append(buffer(each.raw()))
            return False

        protocol = max(self._protocol or 0, 5)
        return self._dumps(obj, protocol, buffer_callback=stays_in_band), buffers

    def loads_oob(self, data: Any, buffers: Iterable[Any]) -> Any:
        return self._loads(data, buffers=buffers)


def _setting(name: str) -> int | None:
    text = os.environ.get(f"MPI4PY_PICKLE_{name}")
    return int(text) if text else None


pickle = Pickle(protocol=_setting("PROTOCOL"), threshold=_setting("THRESHOLD"))


class SignedPickle:
    """For messages that may cross a network in the clear, as Coterie's own objects are signed."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def dumps(self, obj: Any) -> bytes:
        data = bytes(pickle.dumps(obj))
        return data + hmac.digest(self._key, data, "sha256")

    def loads(self, signed: Any) -> Any:
        whole = memoryview(signed).cast("B")
        data, signature = whole[:-_SIGNATURE_BYTES], whole[-_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, hmac.digest(self._key, data, "sha256")):
            raise MpiError(
                c.ERR_OTHER,
                "a message was altered on the way, or was not sent by a lower-case call, so it was "
                "not unpickled. On a trusted network, objects are signed with the job's token.",
            )
        return pickle.loads(data)
