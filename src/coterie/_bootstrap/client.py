"""The other ranks' side of the rendezvous."""

from __future__ import annotations

import selectors
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import msgspec

from coterie._bootstrap import protocol, sockets, token
from coterie._bootstrap.background import BackgroundCall
from coterie._bootstrap.rendezvous import Rendezvous
from coterie._errors import AuthError, CoterieError, DeadlineError, MismatchError, PeerLostError
from coterie._native import tls
from coterie._system.log import logger
from coterie._system.wire import FrameReader, FrameTooLongError

T = TypeVar("T")

_SHORTEST_ATTEMPT = 0.25
_LONGEST_ATTEMPT = 3.0
_LONGEST_PAUSE = 0.25
# How long rank 0 gets, after this rank's deadline, to say who is missing.
_LAST_WORD = 1.0


class RendezvousClient(Rendezvous):
    _connection: protocol.Connection | None = None
    _admitted = False
    _obstacle = "looking up its name, or connecting to it, got no answer"

    def own_address(self) -> str:
        assert self._connection is not None
        return sockets.local_address(self._connection.sock)

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _all_gather(self, value: msgspec.Raw) -> msgspec.Raw:
        connection = self._connection or self._join()
        connection.send(protocol.Share(value))
        try:
            message = self._await(connection.receive, self.deadline)
            if message is None:
                connection.send(protocol.Impatient(self.timeout))
                message = self._await(connection.receive, time.monotonic() + _LAST_WORD)
        except (EOFError, OSError) as error:
            self.check_launcher()
            what = f"rank 0 of {self.info.address} {protocol.fate(error)}"
            raise PeerLostError(f"{what} while the job was starting", [0]) from None
        if message is None:
            what = f"rank 0 of {self.info.address} stopped answering while the job was starting"
            raise DeadlineError(f"{what}, and may be frozen", [0])
        if isinstance(message, protocol.Failed):
            raise message.exception()
        if not isinstance(message, protocol.Share):
            raise self._garbled(f"a {type(message).__name__} came out of turn")
        return message.value

    def _awaited(self) -> str:
        if self._admitted:
            return f"other ranks to join {self.info.address}; rank 0's log names them"
        return f"rank 0 of {self.info.address}: {self._obstacle}"

    def _join(self) -> protocol.Connection:
        """Connect until it works, since rank 0 may start last."""
        info, pause = self.info, 0.001
        while True:
            try:
                if (connection := self._try_to_join()) is not None:
                    self._admitted = True
                    logger().debug("rank %d has reached rank 0 of %s", info.rank, info.address)
                    return connection
            except CoterieError:  # A DeadlineError is an OSError too.
                raise
            except (EOFError, OSError) as error:
                self._obstacle = str(error)
            self._hang_up()
            self.check_launcher()
            if self.time_left() <= 0:
                raise DeadlineError(
                    f"rank 0 of {info.address} was not there after {self.timeout:g} s: "
                    f"{self._obstacle}. Check that it was started with this address, or raise the "
                    "timeout.",
                    [0],
                )
            self.pause(min(pause, self.time_left()))
            pause = min(pause * 1.3, _LONGEST_PAUSE)

    def _try_to_join(self) -> protocol.Connection | None:
        """None if the time ran out."""
        deadline = max(self.deadline, time.monotonic() + _SHORTEST_ATTEMPT)
        if (sock := self._connect(deadline)) is None:
            return None
        self._connection = connection = protocol.Connection(sock, self.key, is_client=True)
        self.selector.register(connection, selectors.EVENT_READ)
        self._obstacle = (
            "what listens there doesn't answer, so it is frozen or the port may be taken"
        )
        if not self._handshake(connection, deadline):
            return None
        connection.send(self.introduction)
        answer = self._await(connection.receive, deadline)
        if isinstance(answer, protocol.Failed):
            raise answer.exception()
        return None if answer is None else connection

    def _connect(self, deadline: float) -> socket.socket | None:
        """On another thread, since looking up a name can be neither interrupted nor timed out."""
        timeout = min(max(self.time_left(), _SHORTEST_ATTEMPT), _LONGEST_ATTEMPT)
        dial = BackgroundCall("coterie-dial", lambda: self.info.address.connect(timeout))
        sock = None
        try:
            if dial.run(deadline, self.warn_if_slow):
                sock = dial.outcome.result()
            return sock
        finally:
            if sock is None:
                dial.outcome.add_done_callback(_discard)

    def _handshake(self, connection: protocol.Connection, deadline: float) -> bool:
        """False if the time ran out."""
        address = self.info.address
        in_the_clear = FrameReader(connection.sock, protocol.LONGEST_GREETING)
        try:
            if (greeting := self._await(in_the_clear.poll, deadline)) is None:
                return False
        except FrameTooLongError:
            greeting = b""
        if not greeting.startswith(protocol.greeting_of(self.info.job)):
            ours = greeting.startswith(protocol.GREETING)
            who = "rank 0 of another job" if ours else "another program"
            raise CoterieError(
                f"the port is taken: {who} listens at {address}. Choose another port."
            )
        if greeting != protocol.greeting_of(self.info.job) + protocol.SPEAKS_TLS:
            raise MismatchError(
                f"rank {self.info.rank} and rank 0 of {address} {protocol.DIFFERENT_VERSIONS}",
                {0: "protocol version 2 or before"},
            )
        try:
            return bool(self._await(lambda: connection.secure.shake_hands() or None, deadline))
        except tls.DeniedError:
            raise AuthError(
                f"rank {self.info.rank} and rank 0 of {address} have different tokens. "
                f"{token.ADVICE}"
            ) from None

    def _await(self, poll: Callable[[], T | None], deadline: float) -> T | None:
        # The launcher is not asked here: rank 0 hears of an exit too, and tells all ranks alike.
        while (result := poll()) is None and time.monotonic() < deadline:
            self.pause(deadline - time.monotonic())
        return result

    def _hang_up(self) -> None:
        if self._connection is not None:
            if self._connection in self.selector.get_map():
                self.selector.unregister(self._connection)
            self._connection.sock.close()
            self._connection = None


def _discard(outcome: Future[socket.socket]) -> None:
    if outcome.exception() is None:
        outcome.result().close()
