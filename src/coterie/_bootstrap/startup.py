"""From a seat to a running world: meet, find the hosts, and swap addresses."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import resource
import socket
import struct

from coterie import _native, _system
from coterie._bootstrap import sockets, token
from coterie._bootstrap.directory import Directory, Member
from coterie._bootstrap.hosting import Host
from coterie._bootstrap.joining import Joiner
from coterie._bootstrap.venue import Seat
from coterie._errors import CoterieError, MismatchError, name_ranks

_DESCRIPTORS_PER_RANK = 8


def start_alone(transport: str) -> tuple[_native.Origin, Directory]:
    origin = _native.open_world(0, [0, 0], [("", 0)], [], False, _native.verbs.Fabric())
    return origin, Directory(0, [_introduce("", transport)], [0])


def start(
    seat: Seat, secret: bytes, transport: str, timeout: float
) -> tuple[_native.Origin, Directory]:
    chosen = sockets.chosen_address()
    _make_room_for(seat.size)
    with contextlib.ExitStack() as stack:
        unix, name = sockets.listen_unix()
        listeners = [stack.enter_context(unix)]
        meeting = (Joiner if seat.rank else Host)(seat, secret, timeout)
        stack.callback(meeting.close)

        members = meeting.swap(_introduce(name, transport), Member)
        directory = Directory(seat.rank, members, meeting.swap(_host(members, seat.rank), int))
        _check_transport(directory)
        if not directory.shared or any(directory.hosts):
            reached = meeting.swap(meeting.own_address(), str)
            listeners.append(stack.enter_context(_listen(_address(directory, reached, chosen))))
            endpoints = meeting.swap(listeners[1].getsockname()[:2], tuple[str, int])
            directory = dataclasses.replace(directory, endpoints=endpoints)
            _check_endpoints(directory, reached)
        addresses = [
            directory.endpoints[rank] if directory.transport_to(rank) == "tcp" else (each.socket, 0)
            for rank, each in enumerate(members)
        ]

        # The names are random, so the key is this world's alone.
        key = token.derive(secret, b"links", *(member.socket.encode() for member in members))
        for listener in listeners:
            listener.setblocking(False)
        descriptors = [listener.detach() for listener in listeners]
    crowded = directory.hosts[seat.rank] in directory.crowded_hosts
    words = struct.unpack_from("<2Q", key)
    fabric = _native.verbs.Fabric()
    return _native.open_world(seat.rank, words, addresses, descriptors, crowded, fabric), directory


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


def _address(directory: Directory, reached: list[str], chosen: str | None) -> str:
    """Where this rank listens for the others: never at what its host's name resolves to.

    `reached` has the address through which each rank and rank 0 reached each other.
    """
    own = reached[directory.rank]
    if not any(directory.hosts):
        return own if sockets.is_loopback(own) else "127.0.0.1"
    # A rank on rank 0's machine is reached as rank 0 is, however those two met.
    beside_first = directory.hosts[directory.rank] == 0 or sockets.is_loopback(own)
    return chosen or (reached[0] if beside_first else own)


def _listen(address: str) -> socket.socket:
    try:
        return sockets.listen_tcp(address, 0)
    except OSError as error:
        raise CoterieError(
            f"this rank can't listen on {address}: {os.strerror(error.errno or 0)}. "
            "Name another interface in COTERIE_INTERFACE."
        ) from None


def _check_endpoints(directory: Directory, reached: list[str]) -> None:
    """Dialing another machine's loopback address would look as if its rank had exited."""
    machines = {address for address in reached if not sockets.is_loopback(address)}
    hidden = [rank for rank, each in enumerate(directory.endpoints) if sockets.is_loopback(each[0])]
    if hidden and len(machines) > 1 and any(directory.hosts):
        raise CoterieError(
            f"COTERIE_INTERFACE names the loopback on {name_ranks(hidden)}, where the job's other "
            "hosts can't connect. Unset it, or name an interface that they reach."
        )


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
    try:
        used = len(os.listdir("/proc/self/fd"))
    except OSError:
        used = soft
    wanted = min(used + 512 + _DESCRIPTORS_PER_RANK * size, hard)
    if wanted > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
