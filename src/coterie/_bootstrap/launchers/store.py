"""Multi-host rendezvous: rank 0 binds a free port and publishes it in the launcher's store."""

from __future__ import annotations

import contextlib
import socket
import time
from typing import Protocol

from coterie._bootstrap import sockets
from coterie._bootstrap.background import BackgroundCall
from coterie._bootstrap.launchers import probing
from coterie._errors import CoterieError
from coterie._system import network

REQUEST_TIMEOUT = 60.0
"""How long a launcher gets to answer one request."""

EXIT_TIMEOUT = 5.0
"""The same, once this process is exiting."""

_MOST_ADDRESSES = 8  # PMI's values are short.


class Store(Protocol):
    """One string that a launcher keeps for a job. Its `str` names it in errors.

    Launchers' clients have no timeout and ignore Ctrl-C, so both calls run on background threads.
    """

    def post(self, value: str) -> None:
        """Replace the string."""

    def read(self, stale: str, seconds: float) -> str | None:
        """The string, or None.

        Where polling is costly, wait `seconds` for one other than `stale`.
        """


class StoreAddress:
    """`host` is rank 0's, if the launcher says. Otherwise rank 0 posts its addresses too.

    The value may be left from an earlier world or restart. Then no rank 0 answers there, and the
    next attempt reads the store again.
    """

    def __init__(self, store: Store, job: str, host: str | None = None) -> None:
        self._store = store
        self._job = job
        self._host = host
        self._tried = ""

    def listen(self) -> socket.socket:
        # Rank 0 may be the only one that calls its host "localhost".
        address = None if self._host == "localhost" else probing.bound_to(self._host)
        with contextlib.ExitStack() as on_failure:
            listener = on_failure.enter_context(sockets.listen_tcp(address, 0))
            addresses = [] if self._host else _own_addresses()
            self._post(",".join([str(listener.getsockname()[1]), *addresses]))
            on_failure.pop_all()
        return listener

    def connect(self, timeout: float) -> socket.socket:
        try:
            value = self._store.read(self._tried, 0.8 * timeout)
        except Exception as error:
            raise self._broken(error) from error
        if value is None:
            raise ConnectionError("it has published no address")
        self._tried = value
        port, *addresses = value.split(",")
        addresses = sockets.resolve(self._host) if self._host else addresses
        return probing.connect_to_rank_0(
            [(address, int(port)) for address in addresses], self._job, timeout
        )

    def __str__(self) -> str:
        return f"this job (through {self._store})"

    def _post(self, value: str) -> None:
        call = BackgroundCall("coterie-post", lambda: self._store.post(value))
        if not call.run(time.monotonic() + REQUEST_TIMEOUT):
            raise self._broken(f"it gave no answer in {REQUEST_TIMEOUT:g} s")
        if (error := call.outcome.exception()) is not None:
            raise self._broken(error) from error

    def _broken(self, reason: object) -> CoterieError:
        return CoterieError(f"the ranks can't meet through {self._store}: {reason}")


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
