"""The other ranks' side of the rendezvous."""

from __future__ import annotations

import hmac
import secrets
import selectors
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec

from coterie._bootstrap import protocol, sockets, token
from coterie._bootstrap.rendezvous import Rendezvous
from coterie._errors import AuthError, CoterieError, DeadlineError, PeerLostError
from coterie._wire import FrameTooLongError

T = TypeVar("T")

_CONNECT_TIMEOUT = 3.0
_LONGEST_PAUSE = 0.25
# How long rank 0 gets, after this rank's deadline, to say who is missing.
_LAST_WORD = 1.0


class Joiner(Rendezvous):
    _channel: protocol.Channel | None = None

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
            try:
                message = self._await(channel.receive, self.deadline)
            except TimeoutError:
                channel.send(protocol.Impatient(self.timeout))
                message = self._await(channel.receive, time.monotonic() + _LAST_WORD)
        except TimeoutError:
            raise self._overdue("it stopped answering") from None
        except (EOFError, OSError):
            self.check_launcher()
            raise PeerLostError("rank 0 left while the job was starting", [0]) from None
        if isinstance(message, protocol.Failed):
            raise message.exception()
        assert isinstance(message, protocol.Share)
        return message.value

    def _join(self) -> protocol.Channel:
        """Connect until it works, since rank 0 may start last."""
        pause = 0.001
        while True:
            try:
                sock = self.seat.venue.connect(min(max(self.time_left(), 0.1), _CONNECT_TIMEOUT))
                self._channel = channel = protocol.Channel(sock)
                self.selector.register(channel, selectors.EVENT_READ)
                self._shake_hands(channel)
            except (EOFError, OSError) as error:
                self._hang_up()
                if self.time_left() <= 0:
                    raise self._overdue(str(error)) from None
            else:
                channel.send(self.introduction)
                return channel
            self.check_launcher()
            self.pause(min(pause, self.time_left()))
            pause = min(pause * 1.3, _LONGEST_PAUSE)

    def _shake_hands(self, channel: protocol.Channel) -> None:
        venue = self.seat.venue
        try:
            greeting = self._await(channel.reader.poll, self.deadline)
        except FrameTooLongError:
            greeting = b""
        if not greeting.startswith(protocol.GREETING):
            raise CoterieError(
                f"the port is taken: what listens at {venue} is not Coterie's rank 0"
            )
        if not greeting.startswith(protocol.GREETING + protocol.job_hash(self.seat.job)):
            raise CoterieError(f"the port is taken: rank 0 of another job listens at {venue}")
        challenge = secrets.token_bytes(protocol.NONCE)
        channel.write(challenge + protocol.proof(self.secret, b"join", greeting, challenge))
        answer = self._await(channel.reader.poll, self.deadline)
        if not hmac.compare_digest(
            answer, protocol.proof(self.secret, b"host", greeting, challenge)
        ):
            raise AuthError(
                f"rank {self.seat.rank} and rank 0 of {venue} have different tokens. {token.ADVICE}"
            )
        channel.trust()

    def _await(self, poll: Callable[[], T | None], deadline: float) -> T:
        while (result := poll()) is None:
            if time.monotonic() >= deadline:
                raise TimeoutError("something listens there, but doesn't answer")
            # Rank 0 hears of an exit too, and knows best which came first.
            self.pause(deadline - time.monotonic())
        return result

    def _overdue(self, reason: str) -> DeadlineError:
        where = f"rank 0 of {self.seat.venue}"
        return DeadlineError(f"{where} was not there after {self.timeout:g} s: {reason}", [0])

    def _hang_up(self) -> None:
        if self._channel is not None:
            self.selector.unregister(self._channel)
            self._channel.sock.close()
            self._channel = None
