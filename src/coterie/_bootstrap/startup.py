"""From a seat to a running world: meet, find the hosts, and swap addresses."""

from __future__ import annotations

import contextlib
import os
import resource
import socket
import struct

from coterie import _native, _system
from coterie._bootstrap import sockets, token
from coterie._bootstrap.directory import Directory, Member
from coterie._bootstrap.hosting import Host
from coterie._bootstrap.joining import Joiner
from coterie._bootstrap.rendezvous import Rendezvous
from coterie._bootstrap.venue import Seat
from coterie._errors import CoterieError, MismatchError, name_ranks

_DESCRIPTORS_PER_RANK = 8


def start_alone(transport: str) -> tuple[_native.Origin, Directory]:
    origin = _native.open_world(0, [0, 0], [("", 0)], [], False)
    return origin, Directory(0, [_introduce("", transport)], [0])


def start(
    seat: Seat, secret: bytes, transport: str, timeout: float
) -> tuple[_native.Origin, Directory]:
    interface = os.environ.get("COTERIE_INTERFACE", "").strip()
    chosen = sockets.interface_address(interface) if interface else None
    _make_room_for(seat.size)
    with contextlib.ExitStack() as stack:
        unix, name = sockets.listen_unix()
        listeners = [stack.enter_context(unix)]
        meeting = (Joiner if seat.rank else Host)(seat, secret, timeout)
        stack.callback(meeting.close)

        members = meeting.swap(_introduce(name, transport), Member)
        directory = Directory(seat.rank, members, meeting.swap(_host(members, seat.rank), int))
        _check_transport(directory)
        addresses = [(member.socket, 0) for member in members]
        if not directory.shared or any(directory.hosts):
            listeners.append(stack.enter_context(sockets.listen_tcp(_address(meeting, chosen), 0)))
            own = listeners[1].getsockname()[:2]
            for rank, address in enumerate(meeting.swap(own, tuple[str, int])):
                if directory.transport_to(rank) == "tcp":
                    addresses[rank] = address

        # The names are random, so the key is this world's alone.
        key = token.derive(secret, b"links", *(member.socket.encode() for member in members))
        for listener in listeners:
            listener.setblocking(False)
        descriptors = [listener.detach() for listener in listeners]
    crowded = directory.hosts[seat.rank] in directory.crowded_hosts
    words = struct.unpack_from("<2Q", key)
    return _native.open_world(seat.rank, words, addresses, descriptors, crowded), directory


def _introduce(name: str, transport: str) -> Member:
    return Member(
        host=socket.gethostname(),
        pid=os.getpid(),
        socket=name,
        label=os.environ.get("_COTERIE_HOST", ""),
        transport=transport,
        cpus=sorted(os.sched_getaffinity(0)),
        quota=_system.cpu_quota(),
    )


def _host(members: list[Member], rank: int) -> int:
    """The lowest rank whose socket this one reaches, and so can share memory with."""
    for other in range(rank):
        if members[other].label == members[rank].label and sockets.reaches(members[other].socket):
            return other
    return rank


def _address(meeting: Rendezvous, chosen: str | None) -> str:
    """Where this rank listens for other hosts: never at what its host's name resolves to."""
    own = meeting.own_address()
    first = meeting.swap(own, str)[0]
    # A rank that met rank 0 over the loopback is on its machine, and as reachable as it is.
    return chosen or (first if sockets.is_loopback(own) else own)


def _check_transport(directory: Directory) -> None:
    asked = [member.transport for member in directory.members]
    if others := [
        rank for rank, each in enumerate(asked) if (each == "tcp") != (asked[0] == "tcp")
    ]:
        calls = {rank: f"init(transport={asked[rank]!r})" for rank in (0, others[0])}
        lines = "".join(f"\n  rank {rank}: {call}" for rank, call in calls.items())
        raise MismatchError(f"the ranks ask for different transports{lines}", calls)
    if "shm" in asked and (far := [rank for rank, host in enumerate(directory.hosts) if host]):
        raise CoterieError(
            f"transport='shm' needs all ranks on one host and under one user, but rank 0 shares no "
            f"memory with {name_ranks(far)}. Use transport='auto'."
        )


def _make_room_for(size: int) -> None:
    """Raise the soft limit on descriptors, which is often 1,024, if this job might reach it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(512 + _DESCRIPTORS_PER_RANK * size, hard)
    if wanted > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
