"""Rank 0's side of the rendezvous."""

from __future__ import annotations

import contextlib
import errno
import hmac
import selectors
import socket
import time
from dataclasses import dataclass

import msgspec

from coterie._bootstrap import protocol, sockets, token
from coterie._bootstrap.rank_info import RankInfo
from coterie._bootstrap.rendezvous import Rendezvous
from coterie._errors import CoterieError, DeadlineError, MismatchError, PeerLostError, name_ranks
from coterie._native import tls
from coterie._system import network
from coterie._system.log import logger
from coterie._system.wire import frame

# A rank that is dropped by either limit connects again.
_MAX_PENDING = 256
_PENDING_TIMEOUT = 10.0
# After a mismatch rank 0 listens for this long, to tell late ranks why the job failed.
_LINGER = 1.0
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


@dataclass(eq=False)
class Peer:
    """An accepted connection. It is pending until it has proved the token and sent `Join`."""

    connection: protocol.Connection
    since: float
    proven: bool = False
    join: protocol.Join | None = None


class RendezvousServer(Rendezvous):
    def __init__(self, info: RankInfo, secret: bytes, timeout: float) -> None:
        super().__init__(info, secret, timeout)
        try:
            self._listener = info.address.listen()
        except BaseException:
            super().close()
            raise
        own = self._listener.getsockname()
        self._is_on_loopback = isinstance(own, tuple) and sockets.is_loopback(own[0])
        self._listener.setblocking(False)
        self.selector.register(self._listener, selectors.EVENT_READ)
        self._pending: dict[Peer, None] = {}
        self._members: dict[int, Peer] = {}
        self._values: dict[int, msgspec.Raw] = {}
        self._secret = secret
        self._greeting = protocol.greeting_of(info.job) + protocol.SPEAKS_TLS
        self._denied = False
        self._failure: protocol.Failed | None = None
        self._told: set[tuple[int, str]] = set()

    def own_address(self) -> str:
        # A rank on this machine may have come through an address that no other machine reaches.
        links = [peer.connection.sock for peer in self._members.values()]
        return sockets.local_address(min(links, key=sockets.stays_here))

    def close(self) -> None:
        self._stop_listening()
        for peer in self._members.values():
            peer.connection.sock.close()
        super().close()

    def _all_gather(self, value: msgspec.Raw) -> msgspec.Raw:
        self._values[0] = value
        try:
            while len(self._values) < self.info.size:
                if self.time_left() <= 0:
                    raise self._overdue(self.timeout)
                self._serve(self.time_left())
                self.check_launcher()
        except CoterieError as error:
            self._abort(error)
            raise
        # Before anyone can finish, and come back to the same place for another world.
        self._stop_listening()
        values = msgspec.Raw(
            msgspec.msgpack.encode([self._values[r] for r in range(self.info.size)])
        )
        self._values = {}
        for peer in self._members.values():
            peer.connection.send(protocol.Share(values))
        return values

    def _serve(self, most: float) -> None:
        for key in self.pause(most):
            if key.data is None:
                self._accept()
            elif key.data.join is not None or key.data in self._pending:
                self._read_from(key.data)
        for peer in list(self._pending):
            if peer.since + _PENDING_TIMEOUT > time.monotonic():
                break
            self._drop(peer)

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except OSError as error:
            if error.errno not in _SHORTAGES:  # Any other error is that one connection's.
                return
            if not self._pending:
                advice = "Raise its limit on open files (ulimit -n)."
                raise CoterieError(f"rank 0 can't accept more ranks: {error}. {advice}") from None
            return self._drop(next(iter(self._pending)))
        if not network.is_same_user(sock):
            return sock.close()
        if len(self._pending) >= _MAX_PENDING + self.info.size:
            self._drop(next(iter(self._pending)))
        peer = Peer(protocol.Connection(sock, self.key, is_client=False), time.monotonic())
        self._pending[peer] = None
        self.selector.register(sock, selectors.EVENT_READ, peer)
        with contextlib.suppress(OSError):  # The next read will find it too.
            sock.send(frame(self._greeting), socket.MSG_NOSIGNAL)

    def _read_from(self, peer: Peer) -> None:
        try:
            if not peer.proven:
                return self._authenticate(peer)
            message = peer.connection.receive()
        except (EOFError, OSError) as error:
            if (join := peer.join) is None:
                return self._drop(peer)
            self.check_launcher()  # The launcher knows which rank exited first, and how.
            what = f"rank {join.rank} ({join.where}) {protocol.fate(error)}"
            raise PeerLostError(
                f"{what} while the job was starting", [join.rank], join.host, join.pid
            ) from None
        if peer.join is None:
            if isinstance(message, protocol.Join):
                self._admit(peer, message)
        elif isinstance(message, protocol.Share):
            self._values[peer.join.rank] = message.value
        elif isinstance(message, protocol.Impatient):
            missing = self._missing()
            # If this round lacks its value, `Impatient` crossed the previous round's answer.
            if missing and peer.join.rank not in missing:
                raise self._overdue(message.timeout)

    def _authenticate(self, peer: Peer) -> None:
        if self._is_from_before_tls(peer.connection.sock):
            return self._refuse_old_version(peer)
        try:
            peer.proven = peer.connection.secure.shake_hands()
        except tls.DeniedError:
            if not self._denied:
                self._denied = True
                logger().warning(
                    "turned away a process with the wrong token at %s", self.info.address
                )
            self._drop(peer)

    def _is_from_before_tls(self, sock: socket.socket) -> bool:
        """Such a rank opens with a frame of 32 random bytes and their HMAC under the token."""
        with contextlib.suppress(BlockingIOError):
            first = sock.recv(128, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            claim = token.derive(self._secret, b"join", self._greeting, first[8:40])
            return hmac.compare_digest(first, frame(first[8:40] + claim))
        return False

    def _refuse_old_version(self, peer: Peer) -> None:
        """In the one form that it will believe."""
        error = MismatchError(
            f"rank 0 of {self.info.address} and a rank of protocol version 2 or before "
            + protocol.DIFFERENT_VERSIONS,
            {0: f"protocol version {self.introduction.version}"},
        )
        sock = peer.connection.sock
        proof = token.derive(self._secret, b"host", self._greeting, sock.recv(128)[8:40])
        refusal = msgspec.msgpack.encode(protocol.Failed.of(error))
        sock.send(frame(proof) + frame(refusal), socket.MSG_NOSIGNAL)
        self._drop(peer)
        logger().warning("%s", error)  # Anyone could have replayed it, so the job goes on.

    def _admit(self, peer: Peer, join: protocol.Join) -> None:
        if self._failure is not None:
            # A process that was told already is retrying `init`, and belongs to the next listener.
            if (join.rank, join.where) not in self._told:
                self._tell(peer, join, self._failure)
            return self._drop(peer)
        if not 0 < join.rank < join.size:  # No `init` sends this.
            return self._drop(peer)
        if error := self._mismatch(join):
            self._tell(peer, join, protocol.Failed.of(error))
            raise error
        peer.connection.send(protocol.Welcome())
        logger().debug("rank %d (%s) has joined %s", join.rank, join.where, self.info.address)
        peer.join = join
        del self._pending[peer]
        self._members[join.rank] = peer

    def _tell(self, peer: Peer, join: protocol.Join, failure: protocol.Failed) -> None:
        self._told.add((join.rank, join.where))
        peer.connection.send(failure)

    def _mismatch(self, join: protocol.Join) -> MismatchError | None:
        own = self.introduction
        if join.version != own.version:
            problem = protocol.DIFFERENT_VERSIONS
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
        return [rank for rank in range(self.info.size) if rank not in self._values]

    def _awaited(self) -> str:
        return f"{name_ranks(self._missing())} to join {self.info.address}"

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
        what = f"{name_ranks(missing)} had not joined {self.info.address} after {timeout:g} s"
        return DeadlineError(f"{what}. {advice}", missing)

    def _abort(self, error: CoterieError) -> None:
        self._failure = protocol.Failed.of(error)
        for peer in self._members.values():
            assert peer.join is not None
            self._tell(peer, peer.join, self._failure)
            self.selector.unregister(peer.connection.sock)
        until = time.monotonic() + _LINGER * isinstance(error, MismatchError)
        while time.monotonic() < until:
            with contextlib.suppress(CoterieError):
                self._serve(until - time.monotonic())

    def _drop(self, peer: Peer) -> None:
        del self._pending[peer]
        self.selector.unregister(peer.connection.sock)
        peer.connection.sock.close()

    def _stop_listening(self) -> None:
        if self._listener.fileno() >= 0:
            self.selector.unregister(self._listener)
            self._listener.close()
        for peer in list(self._pending):
            self._drop(peer)
