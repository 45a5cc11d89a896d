"""Frames, each a length and that many bytes: how Python code in different processes talks."""

from __future__ import annotations

import hashlib
import socket
import struct
from typing import Protocol

_LENGTH = struct.Struct("<Q")
PREFIX_BYTES = _LENGTH.size
_READ_BYTES = 1 << 20


class FrameTooLongError(ConnectionError):
    """The other end announced a frame longer than the reader accepts."""


def frame(payload: bytes) -> bytes:
    """The bytes to write so that a `FrameReader` gives `payload`."""
    return _LENGTH.pack(len(payload)) + payload


class Readable(Protocol):
    def recv(self, most: int, flags: int, /) -> bytes: ...


class FrameReader:
    """Cuts what arrives on a socket into frames, without ever blocking.

    `limit` bounds the length of a frame, and so what a stranger can make this process store.
    """

    def __init__(self, sock: Readable, limit: int | None = None) -> None:
        self.limit = limit
        self._sock = sock
        self._buffer = bytearray()

    def poll(self) -> bytes | None:
        """The next frame, or None if it is not all there yet. Raises EOFError after a hang-up.

        Nothing past that frame is read, so a selector still reports the socket if more waits.
        The socket must have no timeout set: blocking and non-blocking ones both work.
        """
        while missing := self._missing():
            try:
                data = self._sock.recv(min(missing, _READ_BYTES), socket.MSG_DONTWAIT)
            except BlockingIOError:
                return None
            except ConnectionResetError:
                data = b""
            if not data:
                raise EOFError("the other end hung up")
            self._buffer += data
        payload = bytes(memoryview(self._buffer)[PREFIX_BYTES:])
        self._buffer = bytearray()
        return payload

    def _missing(self) -> int:
        if len(self._buffer) < PREFIX_BYTES:
            return PREFIX_BYTES - len(self._buffer)
        length: int = _LENGTH.unpack_from(self._buffer)[0]
        if self.limit is not None and length > self.limit:
            raise FrameTooLongError(f"a frame of {length} bytes is over the limit of {self.limit}")
        return PREFIX_BYTES + length - len(self._buffer)


class Fields:
    """Reads numbers and frames that lie end to end, as native/control/frame.hpp writes them too."""

    def __init__(self, data: bytes) -> None:
        self.rest = memoryview(data)

    def number(self) -> int:
        return int(_LENGTH.unpack(self._take(PREFIX_BYTES))[0])

    def frame(self) -> bytes:
        return self._take(self.number())

    def _take(self, size: int) -> bytes:
        if size > len(self.rest):
            raise ValueError("it is cut short")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return bytes(taken)


def valid_text(text: str) -> str:
    """`text` without lone surrogates, which file names can hold and MessagePack can't."""
    return text.encode(errors="backslashreplace").decode()


def digest(text: str) -> int:
    """A hash of 64 bits that is the same in every process, and never zero."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) or 1
