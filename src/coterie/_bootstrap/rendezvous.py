"""The rendezvous: ranks connect to rank 0, and all-gather a few values through it."""

from __future__ import annotations

import abc
import math
import os
import selectors
import socket
import time
from typing import TypeVar

import msgspec

from coterie import _native
from coterie._bootstrap import launcher_socket, protocol
from coterie._bootstrap.rank_info import RankInfo
from coterie._errors import CoterieError, PeerLostError
from coterie._system.log import logger
from coterie._system.waiting import TICK

T = TypeVar("T")

# Once all ranks are there, the rest of start-up gets at least this long.
SETTLING_TIME = 30.0
WARN_AFTER = 60.0


class Rendezvous(abc.ABC):
    """One rank's side. Every wait ends at the deadline, or when the launcher reports an exit."""

    def __init__(self, info: RankInfo, secret: bytes, timeout: float) -> None:
        self.info = info
        self.key = protocol.key_of(secret, info.job)
        self.timeout = timeout
        self.deadline = time.monotonic() + timeout
        self.selector = selectors.DefaultSelector()
        self.met = False  # Whether the first round is over.
        self._warn_at = time.monotonic() + WARN_AFTER
        self._launcher_socket = launcher_socket.current() if info.launcher == "coterie" else None
        self.introduction = protocol.Join(
            _native.PROTOCOL_VERSION, info.rank, info.size, socket.gethostname(), os.getpid()
        )

    def all_gather(self, value: T, kind: type[T]) -> list[T]:
        """Every rank's value, in rank order. The first round waits for the ranks to come."""
        values = self._all_gather(msgspec.Raw(msgspec.msgpack.encode(value)))
        self.met = True
        self.deadline = max(self.deadline, time.monotonic() + SETTLING_TIME)
        try:
            found = msgspec.msgpack.decode(values, type=list[kind])  # type: ignore[valid-type]
        except protocol.UNREADABLE as error:
            raise self._garbled(str(error)) from None
        if len(found) != self.info.size:
            raise self._garbled(f"{len(found)} values came for {self.info.size} ranks")
        return found

    def _garbled(self, how: str) -> CoterieError:
        return CoterieError(
            f"the ranks at {self.info.address} don't understand each other: {how}. "
            "Install the same version of Coterie everywhere."
        )

    @abc.abstractmethod
    def _all_gather(self, value: msgspec.Raw) -> msgspec.Raw: ...

    @abc.abstractmethod
    def own_address(self) -> str:
        """The IP address through which this rank and rank 0 reached each other."""

    @abc.abstractmethod
    def _awaited(self) -> str:
        """Whom this rank is waiting for, in words."""

    def close(self) -> None:
        self.selector.close()

    def time_left(self) -> float:
        return self.deadline - time.monotonic()

    def pause(self, most: float = math.inf) -> list[selectors.SelectorKey]:
        """Wait for a tick at most, and return what is readable."""
        self.warn_if_slow()
        return [key for key, _ in self.selector.select(max(0.001, min(most, TICK)))]

    def warn_if_slow(self) -> None:
        if time.monotonic() >= self._warn_at:
            self._warn_at = math.inf
            words = "rank %d has waited %.0f s in init for %s"
            logger().warning(words, self.info.rank, WARN_AFTER, self._awaited())

    def check_launcher(self) -> None:
        if self.info.watch is not None:
            self.info.watch()
        if self._launcher_socket is not None and (gone := self._launcher_socket.departed()):
            first = next(iter(gone))
            raise PeerLostError(f"rank {first} {gone[first]} before the job had started", [first])
