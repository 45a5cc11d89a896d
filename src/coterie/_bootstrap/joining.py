"""The other ranks' side of the rendezvous."""

from __future__ import annotations

import hmac
import secrets
import selectors
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import msgspec

from coterie._bootstrap import protocol, sockets, token
from coterie._bootstrap.errand import Errand
from coterie._bootstrap.rendezvous import Rendezvous
from coterie._errors import AuthError, CoterieError, DeadlineError, PeerLostError
from coterie._log import logger
from coterie._wire import FrameTooLongError

T = TypeVar("T")

_SHORTEST_ATTEMPT = 0.25
_LONGEST_ATTEMPT = 3.0
_LONGEST_PAUSE = 0.25
# How long rank 0 gets, after this rank's deadline, to say who is missing.
_LAST_WORD = 1.0


class Joiner(Rendezvous):
    _channel: protocol.Channel | None = None
    _admitted = False
    _obstacle = "looking up its name, or connecting to it, got no answer"

    def own_address(self) -> str:
        assert self._channel is not None
        return sockets.local_address(self._channel.sock)

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _swap(self, value: msgspec.Raw) -> msgspec.Raw:
        channel = self._channel or self._join()
        channel.send(protocol.Share(value))
        try:
            message = self._await(channel.receive, self.deadline)
            if message is None:
                channel.send(protocol.Impatient(self.timeout))
                message = self._await(channel.receive, time.monotonic() + _LAST_WORD)
        except (EOFError, OSError) as error:
            self.check_launcher()
            what = f"rank 0 of {self.seat.venue} {protocol.fate(error)}"
            raise PeerLostError(f"{what} while the job was starting", [0]) from None
        if message is None:
            what = f"rank 0 of {self.seat.venue} stopped answering while the job was starting"
            raise DeadlineError(f"{what}, and may be frozen", [0])
        if isinstance(message, protocol.Failed):
            raise message.exception()
        if not isinstance(message, protocol.Share):
            raise self._garbled(f"a {type(message).__name__} came out of turn")
        return message.value

    def _awaited(self) -> str:
        if self._admitted:
            return f"other ranks to join {self.seat.venue}; rank 0's log names them"
        return f"rank 0 of {self.seat.venue}: {self._obstacle}"

    def _join(self) -> protocol.Channel:
        """Connect until it works, since rank 0 may start last."""
        seat, pause = self.seat, 0.001
        while True:
            try:
                if (channel := self._try_to_join()) is not None:
                    self._admitted = True
                    logger().debug("rank %d has reached rank 0 of %s", seat.rank, seat.venue)
                    return channel
            except CoterieError:  # A DeadlineError is an OSError too.
                raise
            except (EOFError, OSError) as error:
                self._obstacle = str(error)
            self._hang_up()
            self.check_launcher()
            if self.time_left() <= 0:
                raise DeadlineError(
                    f"rank 0 of {seat.venue} was not there after {self.timeout:g} s: "
                    f"{self._obstacle}. Check that it was started with this address, or raise the "
                    "timeout.",
                    [0],
                )
            self.pause(min(pause, self.time_left()))
            pause = min(pause * 1.3, _LONGEST_PAUSE)

    def _try_to_join(self) -> protocol.Channel | None:
        """None if the time ran out."""
        deadline = max(self.deadline, time.monotonic() + _SHORTEST_ATTEMPT)
        if (sock := self._connect(deadline)) is None:
            return None
        self._channel = channel = protocol.Channel(sock)
        self.selector.register(channel, selectors.EVENT_READ)
        self._obstacle = (
            "what listens there doesn't answer, so it is frozen or the port may be taken"
        )
        if not self._shake_hands(channel, deadline):
            return None
        channel.send(self.introduction)
        answer = self._await(channel.receive, deadline)
        if isinstance(answer, protocol.Failed):
            raise answer.exception()
        return None if answer is None else channel

    def _connect(self, deadline: float) -> socket.socket | None:
        """On another thread, since looking up a name can be neither interrupted nor timed out."""
        timeout = min(max(self.time_left(), _SHORTEST_ATTEMPT), _LONGEST_ATTEMPT)
        errand = Errand("coterie-dial", lambda: self.seat.venue.connect(timeout))
        sock = None
        try:
            if errand.run(deadline, self.warn_if_slow):
                sock = errand.outcome.result()
            return sock
        finally:
            if sock is None:
                errand.outcome.add_done_callback(_discard)

    def _shake_hands(self, channel: protocol.Channel, deadline: float) -> bool:
        """False if the time ran out."""
        venue = self.seat.venue
        try:
            if (greeting := self._await(channel.reader.poll, deadline)) is None:
                return False
        except FrameTooLongError:
            greeting = b""
        if not greeting.startswith(protocol.greeting_of(self.seat.job)):
            ours = greeting.startswith(protocol.GREETING)
            who = "rank 0 of another job" if ours else "another program"
            raise CoterieError(f"the port is taken: {who} listens at {venue}. Choose another port.")
        challenge = secrets.token_bytes(protocol.NONCE)
        channel.write(challenge + protocol.proof(self.secret, b"join", greeting, challenge))
        if (answer := self._await(channel.reader.poll, deadline)) is None:
            return False
        expected = protocol.proof(self.secret, b"host", greeting, challenge)
        if not hmac.compare_digest(answer, expected):
            raise AuthError(
                f"rank {self.seat.rank} and rank 0 of {venue} have different tokens. {token.ADVICE}"
            )
        channel.trust()
        return True

    def _await(self, poll: Callable[[], T | None], deadline: float) -> T | None:
        # The launcher is not asked here: rank 0 hears of an exit too, and tells all ranks alike.
        while (result := poll()) is None and time.monotonic() < deadline:
            self.pause(deadline - time.monotonic())
        return result

    def _hang_up(self) -> None:
        if self._channel is not None:
            if self._channel in self.selector.get_map():
                self.selector.unregister(self._channel)
            self._channel.sock.close()
            self._channel = None


def _discard(outcome: Future[socket.socket]) -> None:
    if outcome.exception() is None:
        outcome.result().close()
