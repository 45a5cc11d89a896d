"""Finds a job's rank 0 among several addresses, at most of which something else may listen."""

from __future__ import annotations

import collections
import contextlib
import os
import selectors
import socket
import time
from collections.abc import Iterable

from coterie._bootstrap import protocol, sockets
from coterie._system.wire import PREFIX_BYTES

Endpoint = tuple[str, int]

_HEAD_START = 0.25  # Of each endpoint over the next, so that ranks tend to pick the same one.


def bound_to(host: str | None) -> str | None:
    """The address to listen on so as to be reached at `host`, or None for all."""
    if host == "localhost" or (host and sockets.is_numeric(host) and sockets.is_loopback(host)):
        return sockets.resolve(host)[0]
    return None


def connect_to_rank_0(endpoints: Iterable[Endpoint], job: str, timeout: float) -> socket.socket:
    """Connect to the first endpoint that greets as `job`'s rank 0.

    The greeting is left unread, and nothing is sent. Raises ConnectionError if none does.
    """
    greeting = protocol.greeting_of(job)
    untried = collections.deque(enumerate(endpoints))
    outcomes: dict[Endpoint, str] = {}
    deadline = time.monotonic() + timeout
    patience = min(_HEAD_START, timeout / (len(untried) + 1))
    with selectors.DefaultSelector() as selector:
        try:
            while (untried or selector.get_map()) and time.monotonic() < deadline:
                if untried:
                    order, endpoint = untried.popleft()
                    outcomes[endpoint] = "no answer"
                    try:
                        selector.register(_dial(endpoint), selectors.EVENT_READ, (order, endpoint))
                    except OSError as error:
                        outcomes[endpoint] = error.strerror or str(error)
                        continue
                ready = [key for key, _ in selector.select(patience)]
                for key in sorted(ready, key=lambda key: key.data):
                    sock = selector.unregister(key.fileobj).fileobj
                    assert isinstance(sock, socket.socket)
                    if (obstacle := _obstacle(sock, greeting)) is None:
                        return sock
                    outcomes[key.data[1]] = obstacle
                    sock.close()
        finally:
            for key in selector.get_map().values():
                assert isinstance(key.fileobj, socket.socket)
                key.fileobj.close()
    raise ConnectionError(_summary(outcomes))


def _dial(endpoint: Endpoint) -> socket.socket:
    sock = socket.socket(sockets.family_of(endpoint[0]))
    try:
        sock.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            sock.connect(endpoint)
    except BaseException:
        sock.close()
        raise
    return sock


def _obstacle(sock: socket.socket, greeting: bytes) -> str | None:
    try:
        # Rank 0 writes its greeting at once, and it fits any packet.
        head = sock.recv(PREFIX_BYTES + len(greeting), socket.MSG_PEEK)
    except OSError as error:
        return os.strerror(error.errno or 0)
    return None if head[PREFIX_BYTES:] == greeting else "something else listens there"


def _summary(outcomes: dict[Endpoint, str]) -> str:
    places: dict[str, list[str]] = {}
    for (address, port), outcome in outcomes.items():
        places.setdefault(outcome, []).append(f"{address} port {port}")
    return "; ".join(f"{outcome} ({', '.join(where)})" for outcome, where in places.items())
