"""The join listener: during `grow`, rank 0 accepts newcomers and gives each a ticket.

The handshake is that of the rendezvous, up to its Welcome, so a newcomer proves the token as any
rank does. The listener is open only during `grow`, so no state is lost with a rank 0.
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
from coterie._bootstrap.network_options import NetworkOptions
from coterie._bootstrap.rank_info import Address, LocalAddress, RankInfo, TcpAddress
from coterie._bootstrap.server import Peer, RendezvousServer
from coterie._errors import AuthError, CoterieError, DeadlineError, MismatchError, PeerLostError

RENDEZVOUS_TIME = 10.0
"""The timeout of the next world's rendezvous.

It is short, since all ranks are known to be there.
"""

_JOB = "newcomers"
_RETRY_PAUSE = 0.02
_ACCEPT_TIME = 5 * _RETRY_PAUSE
_HANDSHAKE_TIME = 1.0


@dataclasses.dataclass(frozen=True)
class CandidateAddresses:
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


def accepts_newcomers(info: RankInfo | None) -> bool:
    """Other addresses belong to a launcher, which knows only the ranks that it started."""
    if info is None or info.address == LocalAddress(""):
        return False
    return isinstance(info.address, LocalAddress | TcpAddress | CandidateAddresses)


class Ticket(msgspec.Struct):
    """Describes the next world. Its rendezvous is at `host` and `port`, or local if `port` is 0."""

    job: str
    host: str
    port: int
    numbers: list[int]
    generation: int
    name: str
    network: NetworkOptions
    first_size: int

    def rank_info(
        self, rank: int, listener: socket.socket | None, watch: Callable[[], None] | None = None
    ) -> RankInfo:
        place = TcpAddress(self.host, self.port) if self.port else LocalAddress(self.job)
        address = _NextRendezvous(place, listener)
        return RankInfo(
            rank, len(self.numbers), address, self.job, patience=RENDEZVOUS_TIME, watch=watch
        )


@dataclasses.dataclass(frozen=True)
class _NextRendezvous:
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
            raise PeerLostError("rank 0 has left the rendezvous of the next world", [0]) from None

    def __str__(self) -> str:
        return "the growing job"


class JoinListener(RendezvousServer):
    """Rank 0's side."""

    def __init__(self, address: Address, secret: bytes) -> None:
        super().__init__(RankInfo(0, 1, address, _JOB), secret, math.inf)
        self._warn_at = math.inf
        self._arrivals = itertools.count()

    def accept_waiting(self) -> None:
        """Accept for long enough that every waiting newcomer gets to connect."""
        began = time.monotonic()
        while (open_for := time.monotonic() - began) < _ACCEPT_TIME or (
            self._pending and open_for < _HANDSHAKE_TIME
        ):
            self._serve(_RETRY_PAUSE)

    def requested_numbers(self) -> list[int]:
        """The entry in `Group.ranks` that each connected newcomer asks for, or -1."""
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

    def check_connected(self) -> None:
        """Raise if a newcomer has hung up. They send nothing more, so readable means closed."""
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


class JoinClient(RendezvousClient):
    """A newcomer's side. `requested` is the entry in `Group.ranks` that it asks for, or -1."""

    def __init__(self, address: Address, requested: int, secret: bytes, timeout: float) -> None:
        super().__init__(RankInfo(requested, 1, address, _JOB), secret, timeout)
        self._warn_at = math.inf if timeout == math.inf else self._warn_at

    def ticket(self) -> tuple[int, Ticket]:
        """This process's rank in the next world, and where that meets."""
        self._hang_up()
        while self.time_left() > 0:
            try:
                answer = self._await(self._join().receive, self.deadline)
            except (EOFError, OSError):  # The listener has closed, or the time is up.
                answer = None
            if isinstance(answer, protocol.Share):
                return msgspec.msgpack.decode(answer.value, type=tuple[int, Ticket])
            self._hang_up()
        raise DeadlineError(
            f"no group at {self.info.address} took this process in within {self.timeout:g} s. The "
            "job may have ended, or its rank 0 be on another host, or its ranks not call grow."
        )

    def pause(self, most: float = math.inf) -> list[selectors.SelectorKey]:
        return super().pause(min(most, _RETRY_PAUSE))

    def _awaited(self) -> str:
        return f"the group at {self.info.address} to call grow"

    def _handshake(self, connection: protocol.Connection, deadline: float) -> bool:
        try:
            return super()._handshake(connection, deadline)
        except AuthError:
            where = self.info.address
            raise AuthError(f"the job at {where} has another token. {token.ADVICE}") from None
        except MismatchError:
            raise
        except CoterieError as error:  # The job's first ranks may still be meeting there.
            raise ConnectionError(str(error)) from None
