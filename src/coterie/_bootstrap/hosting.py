"""Rank 0's side of the rendezvous."""

from __future__ import annotations

import contextlib
import errno
import hmac
import secrets
import selectors
import time
from dataclasses import dataclass

import msgspec

from coterie._bootstrap import protocol, sockets, token
from coterie._bootstrap.rendezvous import Rendezvous
from coterie._bootstrap.venue import Seat
from coterie._errors import CoterieError, DeadlineError, MismatchError, PeerLostError, name_ranks
from coterie._log import logger
from coterie._system import network

# A rank that is dropped by either limit connects again.
_MOST_STRANGERS = 256
_STRANGER_PATIENCE = 10.0
# After a mismatch, ranks that are a little late still get to hear why.
_LINGER = 1.0
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


@dataclass(eq=False)
class Guest:
    channel: protocol.Channel
    greeting: bytes
    since: float
    proven: bool = False
    join: protocol.Join | None = None


class Host(Rendezvous):
    def __init__(self, seat: Seat, secret: bytes, timeout: float) -> None:
        super().__init__(seat, secret, timeout)
        try:
            self._listener = seat.venue.listen()
        except BaseException:
            super().close()
            raise
        own = self._listener.getsockname()
        self._is_on_loopback = isinstance(own, tuple) and sockets.is_loopback(own[0])
        self._listener.setblocking(False)
        self.selector.register(self._listener, selectors.EVENT_READ)
        self._strangers: dict[Guest, None] = {}
        self._members: dict[int, Guest] = {}
        self._values: dict[int, msgspec.Raw] = {}
        self._denied = False
        self._failure: protocol.Failed | None = None
        self._told: set[tuple[int, str]] = set()

    def own_address(self) -> str:
        # A rank on this machine may have come through an address that no other machine reaches.
        links = [guest.channel.sock for guest in self._members.values()]
        return sockets.local_address(min(links, key=sockets.stays_here))

    def close(self) -> None:
        self._stop_listening()
        for guest in self._members.values():
            guest.channel.sock.close()
        super().close()

    def _swap(self, value: msgspec.Raw) -> msgspec.Raw:
        self._values[0] = value
        try:
            while len(self._values) < self.seat.size:
                if self.time_left() <= 0:
                    raise self._overdue(self.timeout)
                self._serve(self.time_left())
                self.check_launcher()
        except CoterieError as error:
            self._call_off(error)
            raise
        # Before anyone can finish, and come back to the same place for another world.
        self._stop_listening()
        values = msgspec.Raw(
            msgspec.msgpack.encode([self._values[r] for r in range(self.seat.size)])
        )
        self._values = {}
        for guest in self._members.values():
            guest.channel.send(protocol.Share(values))
        return values

    def _serve(self, most: float) -> None:
        for key in self.pause(most):
            if key.data is None:
                self._accept()
            elif key.data.join is not None or key.data in self._strangers:
                self._hear(key.data)
        for guest in list(self._strangers):
            if guest.since + _STRANGER_PATIENCE > time.monotonic():
                break
            self._drop(guest)

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except OSError as error:
            if error.errno not in _SHORTAGES:  # Any other error is that one connection's.
                return
            if not self._strangers:
                advice = "Raise its limit on open files (ulimit -n)."
                raise CoterieError(f"rank 0 can't accept more ranks: {error}. {advice}") from None
            return self._drop(next(iter(self._strangers)))
        if not network.is_same_user(sock):
            return sock.close()
        if len(self._strangers) >= _MOST_STRANGERS + self.seat.size:
            self._drop(next(iter(self._strangers)))
        challenge = secrets.token_bytes(protocol.NONCE)
        greeting = protocol.greeting_of(self.seat.job) + challenge
        guest = Guest(protocol.Channel(sock), greeting, time.monotonic())
        self._strangers[guest] = None
        self.selector.register(sock, selectors.EVENT_READ, guest)
        guest.channel.write(greeting)

    def _hear(self, guest: Guest) -> None:
        try:
            if not guest.proven:
                return self._examine(guest)
            message = guest.channel.receive()
        except (EOFError, OSError) as error:
            if (join := guest.join) is None:
                return self._drop(guest)
            self.check_launcher()  # It knows who was first, and how it ended.
            what = f"rank {join.rank} ({join.where}) {protocol.fate(error)}"
            raise PeerLostError(
                f"{what} while the job was starting", [join.rank], join.host, join.pid
            ) from None
        if guest.join is None:
            if isinstance(message, protocol.Join):
                self._admit(guest, message)
        elif isinstance(message, protocol.Share):
            self._values[guest.join.rank] = message.value
        elif isinstance(message, protocol.Impatient):
            missing = self._missing()
            # If this round lacks its value, the complaint crossed the answer to the last one.
            if missing and guest.join.rank not in missing:
                raise self._overdue(message.timeout)

    def _examine(self, guest: Guest) -> None:
        if (answer := guest.channel.reader.poll()) is None:
            return
        challenge, claim = answer[: protocol.NONCE], answer[protocol.NONCE :]
        expected = protocol.proof(self.secret, b"join", guest.greeting, challenge)
        if not hmac.compare_digest(claim, expected):
            if not self._denied:
                self._denied = True
                logger().warning(
                    "turned away a process with the wrong token at %s", self.seat.venue
                )
            guest.channel.write(protocol.DENIED)
            return self._drop(guest)
        guest.proven = True
        guest.channel.trust()
        guest.channel.write(protocol.proof(self.secret, b"host", guest.greeting, challenge))

    def _admit(self, guest: Guest, join: protocol.Join) -> None:
        if self._failure is not None:
            # One that has heard already is making a new start, which the next listener will get.
            if (join.rank, join.where) not in self._told:
                self._tell(guest, join, self._failure)
            return self._drop(guest)
        if not 0 < join.rank < join.size:  # No `init` sends this.
            return self._drop(guest)
        if error := self._objection(join):
            self._tell(guest, join, protocol.Failed.of(error))
            raise error
        guest.channel.send(protocol.Welcome())
        logger().debug("rank %d (%s) has joined %s", join.rank, join.where, self.seat.venue)
        guest.join = join
        del self._strangers[guest]
        self._members[join.rank] = guest

    def _tell(self, guest: Guest, join: protocol.Join, failure: protocol.Failed) -> None:
        self._told.add((join.rank, join.where))
        guest.channel.send(failure)

    def _objection(self, join: protocol.Join) -> MismatchError | None:
        own = self.introduction
        if join.version != own.version:
            problem = "run different versions of Coterie; install the same one everywhere"
            words = [f"protocol version {each.version}" for each in (own, join)]
        elif join.size != own.size:
            problem = "disagree about the job's size"
            words = [f"size={each.size}" for each in (own, join)]
        elif (twin := self._members.get(join.rank)) and twin.join:
            return MismatchError(
                f"two processes claim to be rank {join.rank}: {twin.join.where}, and {join.where}",
                {join.rank: f"init(rank={join.rank})"},
            )
        else:
            return None
        return MismatchError(
            f"the ranks {problem}\n  rank 0 ({own.where}): {words[0]}\n"
            f"  rank {join.rank} ({join.where}): {words[1]}",
            {0: words[0], join.rank: words[1]},
        )

    def _missing(self) -> list[int]:
        return [rank for rank in range(self.seat.size) if rank not in self._values]

    def _awaited(self) -> str:
        return f"{name_ranks(self._missing())} to join {self.seat.venue}"

    def _overdue(self, timeout: float) -> DeadlineError:
        missing = self._missing()
        if self.met:
            return DeadlineError(
                f"{name_ranks(missing)} joined, then stopped answering, and may be frozen", missing
            )
        advice = "Check that all ranks were started with this address, or raise the timeout."
        if not self._members:
            advice += f" No other process may be rank 0; this one is {self.introduction.where}."
        if self._is_on_loopback:
            advice += " Rank 0 listens on the loopback alone, which no other host can reach."
        if self._denied:
            advice = f"A process with the wrong token was turned away. {token.ADVICE}"
        what = f"{name_ranks(missing)} had not joined {self.seat.venue} after {timeout:g} s"
        return DeadlineError(f"{what}. {advice}", missing)

    def _call_off(self, error: CoterieError) -> None:
        self._failure = protocol.Failed.of(error)
        for guest in self._members.values():
            assert guest.join is not None
            self._tell(guest, guest.join, self._failure)
            self.selector.unregister(guest.channel.sock)
        until = time.monotonic() + _LINGER * isinstance(error, MismatchError)
        while time.monotonic() < until:
            with contextlib.suppress(CoterieError):
                self._serve(until - time.monotonic())

    def _drop(self, guest: Guest) -> None:
        del self._strangers[guest]
        self.selector.unregister(guest.channel.sock)
        guest.channel.sock.close()

    def _stop_listening(self) -> None:
        if self._listener.fileno() >= 0:
            self.selector.unregister(self._listener)
            self._listener.close()
        for guest in list(self._strangers):
            self._drop(guest)
