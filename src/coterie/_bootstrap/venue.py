"""Where a job's ranks meet rank 0."""

from __future__ import annotations

import errno
import hashlib
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from coterie._bootstrap import sockets
from coterie._errors import CoterieError
from coterie._system import network


class Venue(Protocol):
    """Its `str` says where it is, for messages."""

    def listen(self) -> socket.socket:
        """Rank 0's listener."""

    def connect(self, timeout: float) -> socket.socket:
        """One attempt to reach it. After an OSError the caller tries again."""


@dataclass(frozen=True)
class Seat:
    """A process's place in a job. The handshake is bound to `job`, which all ranks spell alike."""

    rank: int
    size: int
    venue: Venue
    job: str
    launcher: str = "none"
    newcomer: bool = False  # It waits for a running job's `grow`, which gives it another rank.
    patience: float | None = None  # For the ranks to meet, if that is not the group's timeout.
    watch: Callable[[], None] | None = None  # Raises once they can't all come.


@dataclass(frozen=True)
class LocalVenue:
    """An abstract Unix socket named after the job, for one that is known to be on one host."""

    job: str

    def listen(self) -> socket.socket:
        try:
            return sockets.listen_unix(self._name)[0]
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            raise CoterieError(f"another process is already rank 0 of {self}") from None

    def connect(self, timeout: float) -> socket.socket:
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.settimeout(timeout)
            sock.connect(f"\0{self._name}")
            if not network.is_same_user(sock):
                raise PermissionError("another user listens there")
        except BaseException:
            sock.close()
            raise
        return sock

    @property
    def _name(self) -> str:
        return f"coterie-{os.geteuid()}-{hashlib.sha256(os.fsencode(self.job)).hexdigest()[:32]}"

    def __str__(self) -> str:
        return "this job on this host"


def lone_seat(rank: int, launcher: str) -> Seat:
    """In a job of one, which meets nowhere. `init` checks that `rank` is 0."""
    return Seat(rank, 1, LocalVenue(""), "", launcher)


@dataclass(frozen=True)
class TcpVenue:
    host: str
    port: int
    everywhere: bool = False  # Rank 0 listens on all its addresses, whatever `host` is.

    def listen(self) -> socket.socket:
        try:
            try:
                return sockets.listen_tcp(self._own_address(), self.port)
            except OSError as error:
                if error.errno != errno.EADDRNOTAVAIL:
                    raise
                return sockets.listen_tcp(None, self.port)  # It is forwarded to this host.
        except OSError as error:
            advice = ""
            if error.errno == errno.EADDRINUSE:
                advice = ". The port is taken: by another job, or by a second rank 0 of this one"
            reason = os.strerror(error.errno or 0)
            raise CoterieError(f"rank 0 can't listen on {self}: {reason}{advice}") from None

    def connect(self, timeout: float) -> socket.socket:
        failure = OSError(f"{self.host} has no address")
        for address in sockets.resolve(self.host):
            try:
                sock = socket.create_connection((address, self.port), timeout)
            except OSError as error:
                failure = error
                continue
            # With nothing listening, the kernel can pick this very port and join it to itself.
            if sock.getsockname() != sock.getpeername():
                return sock
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes([1, 0, 0, 0, 0, 0, 0, 0]))
            sock.close()
            failure = ConnectionRefusedError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
        raise failure

    def _own_address(self) -> str | None:
        """None, for all, if it is a name: other hosts may resolve that differently."""
        if not self.everywhere and (self.host == "localhost" or sockets.is_numeric(self.host)):
            return sockets.resolve(self.host)[0]
        return None

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
