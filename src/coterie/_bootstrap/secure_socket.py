"""A socket under TLS, for Python's own connections: the rendezvous and `coterie status`."""

from __future__ import annotations

import select
import socket
import time

from coterie._native import tls


class SecureSocket:
    """With an `identity` it is the client's end. Only `sendall` ever blocks."""

    def __init__(self, sock: socket.socket, key: bytes, identity: bytes | None) -> None:
        self._sock = sock
        self._session = tls.Session(key, identity)

    def shake_hands(self) -> bool:
        """Whether both ends have proved the key by now. Raises `tls.DeniedError` if they differ."""
        return self._session.shake_hands(self._sock.fileno())

    def recv(self, most: int, flags: int = 0, /) -> bytes:
        """As a non-blocking socket's, but a hang-up raises ConnectionResetError."""
        if not (data := self._session.receive(self._sock.fileno(), most)):
            raise BlockingIOError
        return data

    def sendall(self, data: bytes, timeout: float) -> None:
        deadline, sent, poller = time.monotonic() + timeout, 0, select.poll()
        poller.register(self._sock, select.POLLOUT)
        while (sent := sent + self._session.send(self._sock.fileno(), data, sent)) < len(data):
            if not poller.poll(max(deadline - time.monotonic(), 0) * 1000):
                raise TimeoutError("the other end takes no data")
