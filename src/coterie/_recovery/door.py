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
from coterie._bootstrap.client import RendezvousClient
from coterie._bootstrap.rank_info import Address, LocalAddress, RankInfo, TcpAddress
from coterie._bootstrap.server import Peer, RendezvousServer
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

    own: TcpAddress
    known: Sequence[TcpAddress]

    def listen(self) -> socket.socket:
        return self.own.listen()

    def connect(self, timeout: float) -> socket.socket:
        *others, last = self.known
        for address in others:
            try:
                return address.connect(min(timeout, _HANDSHAKE_TIME))
            except OSError:
                continue
        return last.connect(timeout)

    def __str__(self) -> str:
        return " or ".join(map(str, self.known))


def has_door(info: RankInfo | None) -> bool:
    """Other addresses belong to a launcher, which knows only the ranks that it started."""
    if info is None or info.address == LocalAddress(""):
        return False
    return isinstance(info.address, LocalAddress | TcpAddress | Doors)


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

    def rank_info(
        self, rank: int, listener: socket.socket | None, watch: Callable[[], None] | None = None
    ) -> RankInfo:
        place = TcpAddress(self.host, self.port) if self.port else LocalAddress(self.job)
        address = _Meeting(place, listener)
        return RankInfo(
            rank, len(self.numbers), address, self.job, patience=MEETING_TIME, watch=watch
        )


@dataclasses.dataclass(frozen=True)
class _Meeting:
    """Rank 0 listens before it hands out tickets, so a refusal means that it has given up."""

    place: Address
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


class Door(RendezvousServer):
    """Rank 0's side."""

    def __init__(self, address: Address, secret: bytes) -> None:
        super().__init__(RankInfo(0, 1, address, _JOB), secret, math.inf)
        self._warn_at = math.inf
        self._arrivals = itertools.count()

    def attend(self) -> None:
        """Stay open for long enough that all who are knocking get in."""
        began = time.monotonic()
        while (open_for := time.monotonic() - began) < _OPENING or (
            self._pending and open_for < _HANDSHAKE_TIME
        ):
            self._serve(_BETWEEN_KNOCKS)

    def wishes(self) -> list[int]:
        """The number that each who waits would like, or -1."""
        return [peer.join.rank for peer in self._members.values() if peer.join]

    def addresses(self) -> list[str]:
        """This host's address, as each of them has reached it."""
        return [sockets.local_address(peer.connection.sock) for peer in self._members.values()]

    def hand_out(self, ticket: Ticket) -> None:
        self._stop_listening()
        first = len(ticket.numbers) - len(self._members)
        for rank, peer in enumerate(self._members.values(), first):
            own = msgspec.structs.replace(ticket, host=sockets.local_address(peer.connection.sock))
            peer.connection.send(protocol.Share(msgspec.Raw(msgspec.msgpack.encode((rank, own)))))

    def check_guests(self) -> None:
        """They say nothing more here, but stay connected until they are in."""
        if self.selector.select(0):
            raise PeerLostError("a newcomer left while the group was growing")

    def _admit(self, peer: Peer, join: protocol.Join) -> None:
        if error := self._mismatch(msgspec.structs.replace(join, rank=-1, size=1)):
            self._tell(peer, join, protocol.Failed.of(error))
            return self._drop(peer)
        peer.connection.send(protocol.Welcome())
        peer.join = join
        del self._pending[peer]
        self._members[next(self._arrivals)] = peer

    def _read_from(self, peer: Peer) -> None:
        if peer.join is None:
            return super()._read_from(peer)
        self._members = {key: each for key, each in self._members.items() if each is not peer}
        self.selector.unregister(peer.connection.sock)
        peer.connection.sock.close()


class Knocker(RendezvousClient):
    """A newcomer's side. `wish` is the number that it would like, or -1."""

    def __init__(self, address: Address, wish: int, secret: bytes, timeout: float) -> None:
        super().__init__(RankInfo(wish, 1, address, _JOB), secret, timeout)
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
            f"no group at {self.info.address} took this process in within {self.timeout:g} s. The "
            "job may have ended, or its rank 0 be on another host, or its ranks not call grow."
        )

    def pause(self, most: float = math.inf) -> list[selectors.SelectorKey]:
        return super().pause(min(most, _BETWEEN_KNOCKS))

    def _awaited(self) -> str:
        return f"the group at {self.info.address} to call grow"

    def _handshake(self, connection: protocol.Connection, deadline: float) -> bool:
        try:
            return super()._handshake(connection, deadline)
        except AuthError:
            where = self.info.address
            raise AuthError(f"the job at {where} has another token. {token.ADVICE}") from None
        except CoterieError as error:  # The job's first ranks may still be meeting there.
            raise ConnectionError(str(error)) from None
