"""A process's rank and size, and the rendezvous addresses at which ranks reach rank 0."""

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


class Address(Protocol):
    """Where rank 0 listens for the rendezvous. Its `str` is for error messages."""

    def listen(self) -> socket.socket:
        """Rank 0's listener."""

    def connect(self, timeout: float) -> socket.socket:
        """One attempt to reach it. After an OSError the caller tries again."""


@dataclass(frozen=True)
class RankInfo:
    """What a process needs to join a job.

    `job` is the same on all ranks, and binds the handshake.
    """

    rank: int
    size: int
    address: Address
    job: str
    launcher: str = "none"
    newcomer: bool = False  # It waits for a running job's `grow`, which gives it another rank.
    patience: float | None = None  # The rendezvous's timeout, if not the group's.
    watch: Callable[[], None] | None = None  # Polled; raises if the rendezvous can't succeed.


@dataclass(frozen=True)
class LocalAddress:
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


def single_rank_info(rank: int, launcher: str) -> RankInfo:
    """For a job of one rank, which needs no rendezvous. `init` checks that `rank` is 0."""
    return RankInfo(rank, 1, LocalAddress(""), "", launcher)


@dataclass(frozen=True)
class TcpAddress:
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
