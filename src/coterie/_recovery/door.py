"""Where newcomers meet a running job: rank 0 opens a door, and hands each a ticket.

Both sides are those of the rendezvous, up to its Welcome, so a newcomer proves the token as any
rank does. The door is open only during `grow`. A rank 0 that is lost thus takes nothing with it.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import selectors
import socket
import time
from collections.abc import Callable, Sequence

import msgspec

from coterie._bootstrap import protocol, sockets, token
from coterie._bootstrap.hosting import Guest, Host
from coterie._bootstrap.joining import Joiner
from coterie._bootstrap.venue import LocalVenue, Seat, TcpVenue, Venue
from coterie._errors import AuthError, CoterieError, DeadlineError, PeerLostError

MEETING_TIME = 10.0
"""For ranks that have their tickets to meet. They are all known to be there."""

_JOB = "newcomers"
_BETWEEN_KNOCKS = 0.02
_OPENING = 5 * _BETWEEN_KNOCKS
_HANDSHAKE_TIME = 1.0


@dataclasses.dataclass(frozen=True)
class Doors:
    """For a job that spans hosts: rank 0 listens at its `own`, which may be any of `known`."""

    own: TcpVenue
    known: Sequence[TcpVenue]

    def listen(self) -> socket.socket:
        return self.own.listen()

    def connect(self, timeout: float) -> socket.socket:
        *others, last = self.known
        for venue in others:
            try:
                return venue.connect(min(timeout, _HANDSHAKE_TIME))
            except OSError:
                continue
        return last.connect(timeout)

    def __str__(self) -> str:
        return " or ".join(map(str, self.known))


def has_door(seat: Seat | None) -> bool:
    """Other venues belong to a launcher, which knows only the ranks that it started."""
    if seat is None or seat.venue == LocalVenue(""):
        return False
    return isinstance(seat.venue, LocalVenue | TcpVenue | Doors)


class Ticket(msgspec.Struct):
    """All about the next world. Its ranks meet at `host` and `port`, or with no port locally."""

    job: str
    host: str
    port: int
    numbers: list[int]
    generation: int
    name: str
    transport: str
    first_size: int

    def seat(
        self, rank: int, listener: socket.socket | None, watch: Callable[[], None] | None = None
    ) -> Seat:
        place = TcpVenue(self.host, self.port) if self.port else LocalVenue(self.job)
        venue = _Meeting(place, listener)
        return Seat(rank, len(self.numbers), venue, self.job, patience=MEETING_TIME, watch=watch)


@dataclasses.dataclass(frozen=True)
class _Meeting:
    """Rank 0 listens before it hands out tickets, so a refusal means that it has given up."""

    place: Venue
    listener: socket.socket | None

    def listen(self) -> socket.socket:
        assert self.listener is not None
        return self.listener

    def connect(self, timeout: float) -> socket.socket:
        try:
            return self.place.connect(timeout)
        except ConnectionRefusedError:
            raise PeerLostError("rank 0 has left the meeting of the next world", [0]) from None

    def __str__(self) -> str:
        return "the growing job"


class Door(Host):
    """Rank 0's side."""

    def __init__(self, venue: Venue, secret: bytes) -> None:
        super().__init__(Seat(0, 1, venue, _JOB), secret, math.inf)
        self._warn_at = math.inf
        self._arrivals = itertools.count()

    def attend(self) -> None:
        """Stay open for long enough that all who are knocking get in."""
        began = time.monotonic()
        while (open_for := time.monotonic() - began) < _OPENING or (
            self._strangers and open_for < _HANDSHAKE_TIME
        ):
            self._serve(_BETWEEN_KNOCKS)

    def wishes(self) -> list[int]:
        """The number that each who waits would like, or -1."""
        return [guest.join.rank for guest in self._members.values() if guest.join]

    def addresses(self) -> list[str]:
        """This host's address, as each of them has reached it."""
        return [sockets.local_address(guest.channel.sock) for guest in self._members.values()]

    def hand_out(self, ticket: Ticket) -> None:
        self._stop_listening()
        first = len(ticket.numbers) - len(self._members)
        for rank, guest in enumerate(self._members.values(), first):
            own = msgspec.structs.replace(ticket, host=sockets.local_address(guest.channel.sock))
            guest.channel.send(protocol.Share(msgspec.Raw(msgspec.msgpack.encode((rank, own)))))

    def check_guests(self) -> None:
        """They say nothing more here, but stay connected until they are in."""
        if self.selector.select(0):
            raise PeerLostError("a newcomer left while the group was growing")

    def _admit(self, guest: Guest, join: protocol.Join) -> None:
        if error := self._objection(msgspec.structs.replace(join, rank=-1, size=1)):
            self._tell(guest, join, protocol.Failed.of(error))
            return self._drop(guest)
        guest.channel.send(protocol.Welcome())
        guest.join = join
        del self._strangers[guest]
        self._members[next(self._arrivals)] = guest

    def _hear(self, guest: Guest) -> None:
        if guest.join is None:
            return super()._hear(guest)
        self._members = {key: each for key, each in self._members.items() if each is not guest}
        self.selector.unregister(guest.channel.sock)
        guest.channel.sock.close()


class Knocker(Joiner):
    """A newcomer's side. `wish` is the number that it would like, or -1."""

    def __init__(self, venue: Venue, wish: int, secret: bytes, timeout: float) -> None:
        super().__init__(Seat(wish, 1, venue, _JOB), secret, timeout)
        self._warn_at = math.inf if timeout == math.inf else self._warn_at

    def ticket(self) -> tuple[int, Ticket]:
        """This process's rank in the next world, and where that meets."""
        self._hang_up()
        while self.time_left() > 0:
            try:
                answer = self._await(self._join().receive, self.deadline)
            except (EOFError, OSError):  # The door has shut, or the time is up.
                answer = None
            if isinstance(answer, protocol.Share):
                return msgspec.msgpack.decode(answer.value, type=tuple[int, Ticket])
            self._hang_up()
        raise DeadlineError(
            f"no group at {self.seat.venue} took this process in within {self.timeout:g} s. The "
            "job may have ended, or its rank 0 be on another host, or its ranks not call grow."
        )

    def pause(self, most: float = math.inf) -> list[selectors.SelectorKey]:
        return super().pause(min(most, _BETWEEN_KNOCKS))

    def _awaited(self) -> str:
        return f"the group at {self.seat.venue} to call grow"

    def _shake_hands(self, channel: protocol.Channel, deadline: float) -> bool:
        try:
            return super()._shake_hands(channel, deadline)
        except AuthError:
            where = self.seat.venue
            raise AuthError(f"the job at {where} has another token. {token.ADVICE}") from None
        except CoterieError as error:  # The job's first ranks may still be meeting there.
            raise ConnectionError(str(error)) from None
