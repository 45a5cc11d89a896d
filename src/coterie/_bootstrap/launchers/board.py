"""A venue for jobs on several hosts: rank 0 takes a free port, and tells the launcher which."""

from __future__ import annotations

import contextlib
import socket
import time
from typing import Protocol

from coterie._bootstrap import sockets
from coterie._bootstrap.errand import Errand
from coterie._bootstrap.launchers import doors
from coterie._errors import CoterieError
from coterie._system import network

PATIENCE = 60.0
"""How long a launcher gets to answer one request."""

FAREWELL_SECONDS = 5.0
"""The same, once this process is exiting."""

_MOST_ADDRESSES = 8  # PMI's values are short.


class Board(Protocol):
    """One string that a launcher keeps for a job. Its `str` names it, for messages.

    A launcher's client heeds no deadline and no Ctrl-C, so both calls are made on spare threads.
    """

    def post(self, notice: str) -> None:
        """Replace the string."""

    def read(self, stale: str, seconds: float) -> str | None:
        """The string, or None. Where asking is costly, it waits a while for a fresh one."""


class BoardVenue:
    """`host` is rank 0's, if the launcher says. Otherwise rank 0 posts its addresses too.

    A notice may be left from an earlier world or restart. Then no rank 0 answers there, and the
    next attempt reads the board again.
    """

    def __init__(self, board: Board, job: str, host: str | None = None) -> None:
        self._board = board
        self._job = job
        self._host = host
        self._tried = ""

    def listen(self) -> socket.socket:
        # Rank 0 may be the only one that calls its host "localhost".
        address = None if self._host == "localhost" else doors.bound_to(self._host)
        with contextlib.ExitStack() as on_failure:
            listener = on_failure.enter_context(sockets.listen_tcp(address, 0))
            addresses = [] if self._host else _own_addresses()
            self._post(",".join([str(listener.getsockname()[1]), *addresses]))
            on_failure.pop_all()
        return listener

    def connect(self, timeout: float) -> socket.socket:
        try:
            notice = self._board.read(self._tried, 0.8 * timeout)
        except Exception as error:
            raise self._broken(error) from error
        if notice is None:
            raise ConnectionError("it has published no address")
        self._tried = notice
        port, *addresses = notice.split(",")
        addresses = sockets.resolve(self._host) if self._host else addresses
        return doors.knock([(address, int(port)) for address in addresses], self._job, timeout)

    def __str__(self) -> str:
        return f"this job (through {self._board})"

    def _post(self, notice: str) -> None:
        errand = Errand("coterie-post", lambda: self._board.post(notice))
        if not errand.run(time.monotonic() + PATIENCE):
            raise self._broken(f"it gave no answer in {PATIENCE:g} s")
        if (error := errand.outcome.exception()) is not None:
            raise self._broken(error) from error

    def _broken(self, reason: object) -> CoterieError:
        return CoterieError(f"the ranks can't meet through {self._board}: {reason}")


def _own_addresses() -> list[str]:
    """Where others might reach this host, in the order to try.

    The loopback leads, or a rank on this host might get in by a bridge that no other host reaches,
    and advertise that address as its own.
    """
    addresses = ["127.0.0.1"]
    if chosen := sockets.chosen_address():
        return [*addresses, chosen]
    addresses += [found[0] for found in network.interfaces().values()]
    return list(dict.fromkeys(addresses))[:_MOST_ADDRESSES]
