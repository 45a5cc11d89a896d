"""Length-prefixed frames on a stream socket: how Python code in different processes talks."""

from __future__ import annotations

import socket
import struct

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 1 << 20


class FrameTooLongError(ConnectionError):
    """The other end announced a frame longer than the reader accepts."""


def frame(payload: bytes) -> bytes:
    """The bytes to write so that a `FrameReader` gives `payload`."""
    return _LENGTH.pack(len(payload)) + payload


class FrameReader:
    """Cuts what arrives on a socket into frames, without ever blocking.

    `limit` bounds the length of a frame, and so what a stranger can make this process store.
    """

    def __init__(self, sock: socket.socket, limit: int | None = None) -> None:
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
        payload = bytes(memoryview(self._buffer)[_LENGTH.size :])
        self._buffer = bytearray()
        return payload

    def _missing(self) -> int:
        if len(self._buffer) < _LENGTH.size:
            return _LENGTH.size - len(self._buffer)
        length: int = _LENGTH.unpack_from(self._buffer)[0]
        if self.limit is not None and length > self.limit:
            raise FrameTooLongError(f"a frame of {length} bytes is over the limit of {self.limit}")
        return _LENGTH.size + length - len(self._buffer)


def valid_text(text: str) -> str:
    """`text` without lone surrogates, which file names can hold and MessagePack can't."""
    return text.encode(errors="backslashreplace").decode()
