"""What rank 0 and a joining rank say to each other.

    rank 0   GREETING, a hash of the job's name, and SPEAKS_TLS
    both     a TLS handshake under a key from the token. All that follows is encrypted.
    joiner   Join
    rank 0   Welcome, or Failed

That much is the same in every protocol version from 3 on, so that ranks of different ones can say
so. Rounds of Share follow.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
from typing import Any

import msgspec

from coterie import _errors
from coterie._bootstrap import token
from coterie._bootstrap.secure_socket import SecureSocket
from coterie._system import network
from coterie._system.wire import FrameReader, frame

GREETING = b"coterie\0"
SPEAKS_TLS = b"TLS"
DIFFERENT_VERSIONS = "run different versions of Coterie; install the same one everywhere"
LONGEST_GREETING = 128
LONGEST_FRAME = 64 << 20
SEND_TIMEOUT = 10.0
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class Join(msgspec.Struct, tag=True):
    version: int
    rank: int
    size: int
    host: str
    pid: int

    @property
    def where(self) -> str:
        return f"pid {self.pid} on {self.host}"


class Welcome(msgspec.Struct, tag=True):
    """From rank 0: it counts this rank as present. Before that, a hang-up means "try again"."""


class Failed(msgspec.Struct, tag=True):
    """From rank 0: the job will not start."""

    error: str
    message: str
    details: dict[str, Any] = {}

    @classmethod
    def of(cls, error: _errors.CoterieError) -> Failed:
        return cls(type(error).__name__, str(error), vars(error))

    def exception(self) -> _errors.CoterieError:
        kinds = {kind.__name__: kind for kind in _errors.CoterieError.__subclasses__()}
        error = kinds.get(self.error, _errors.CoterieError)(self.message)
        vars(error).update(self.details)
        return error


class Share(msgspec.Struct, tag=True):
    """One rank's value in a round, to rank 0, or a list of them all, from it."""

    value: msgspec.Raw


class Impatient(msgspec.Struct, tag=True):
    """To rank 0: this rank's time is up, so say who is missing."""

    timeout: float


Message = Join | Welcome | Failed | Share | Impatient
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def fate(error: Exception) -> str:
    """Words for what happened to the peer of a connection that raised `error`."""
    return "left" if isinstance(error, EOFError) else f"became unreachable ({error})"


def greeting_of(job: str) -> bytes:
    """What the greeting of that job's rank 0 has before SPEAKS_TLS."""
    return GREETING + hashlib.sha256(os.fsencode(job)).digest()[:16]


def key_of(secret: bytes, job: str) -> bytes:
    return token.derive(secret, b"rendezvous", os.fsencode(job))


class Connection:
    """Frames under TLS. Reading never blocks, and writing not for long."""

    def __init__(self, sock: socket.socket, key: bytes, is_client: bool) -> None:
        sock.settimeout(None)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            network.keep_watch(sock)
        self.sock = sock
        self.secure = SecureSocket(sock, key, b"rendezvous" if is_client else None)
        self._reader = FrameReader(self.secure, LONGEST_FRAME)

    def fileno(self) -> int:
        return self.sock.fileno()

    def send(self, message: Message) -> None:
        """A failure is left for the next read to find."""
        try:
            self.secure.sendall(frame(msgspec.msgpack.encode(message)), SEND_TIMEOUT)
        except OSError:
            # Part of the frame may have gone, and whatever followed would be taken for the rest.
            with contextlib.suppress(OSError):
                self.sock.shutdown(socket.SHUT_RDWR)

    def receive(self) -> Message | None:
        """Raises EOFError or OSError if the connection is of no more use."""
        payload = self._reader.poll()
        try:
            return None if payload is None else _decoder.decode(payload)
        except UNREADABLE as error:
            raise ConnectionError(f"it sent a message that can't be read: {error}") from None
