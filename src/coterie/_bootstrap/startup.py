"""Starts a world: rendezvous, find which ranks share a host, and exchange addresses."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import socket

from coterie import _native
from coterie._bootstrap import children, sockets, token
from coterie._bootstrap.client import RendezvousClient
from coterie._bootstrap.directory import NETWORKS, Directory, Member
from coterie._bootstrap.network_options import NetworkOptions, warn_of_unused
from coterie._bootstrap.rank_info import RankInfo
from coterie._bootstrap.server import RendezvousServer
from coterie._errors import CoterieError, MismatchError, name_ranks
from coterie._native import verbs
from coterie._system import cores, files
from coterie._system.log import logger

_SPARE_DESCRIPTORS = 512
_DESCRIPTORS_PER_RANK = 12
_UNTRUSTED = "the network is not trusted"


def start_alone(network: NetworkOptions) -> tuple[_native.Origin, Directory]:
    directory = Directory(0, [_introduce("", network)], [0])
    if network.transport == "verbs":  # One rank needs no RDMA, but is often run to test the set-up.
        fabric, obstacle = _open_fabric(directory, "", 0)
        _offer(fabric, directory, [obstacle])
    return _native.open_world(
        0, os.urandom(32), [("", 0, True, -1)], [], False, verbs.Fabric()
    ), directory


def start(
    info: RankInfo, secret: bytes, network: NetworkOptions, timeout: float
) -> tuple[_native.Origin, Directory]:
    chosen = sockets.chosen_address()
    files.make_room_for(_SPARE_DESCRIPTORS + _DESCRIPTORS_PER_RANK * info.size)
    with contextlib.ExitStack() as stack:
        unix, name = sockets.listen_unix(tag=children.tag)
        listeners = [
            stack.enter_context(unix),
            *map(stack.enter_context, sockets.local_sockets(name)),
        ]
        member = _introduce(name, network)
        rendezvous = (RendezvousClient if info.rank else RendezvousServer)(info, secret, timeout)
        stack.callback(rendezvous.close)

        members = rendezvous.all_gather(member, Member)
        directory = Directory(
            info.rank, members, rendezvous.all_gather(_host(members, info.rank), int)
        )
        _check_transport(directory)
        _check_trust(directory)
        # The names are random, so the keys are this world's alone.
        names = [member.socket.encode() for member in members]
        signs = network.is_trusted and (any(directory.hosts) or network.transport == "verbs")
        directory = dataclasses.replace(
            directory,
            status_key=token.status_key(secret),
            signing_key=token.derive(secret, b"pickles", *names) if signs else b"",
        )
        fabric = verbs.Fabric()
        if not directory.shared or any(directory.hosts):
            reached = rendezvous.all_gather(rendezvous.own_address(), str)
            listeners.append(stack.enter_context(_listen(_address(directory, reached, chosen))))
            address, port = listeners[-1].getsockname()[:2]
            fabric, obstacle = _open_fabric(directory, address, timeout)
            stack.callback(fabric.drop)
            found = rendezvous.all_gather((address, port, obstacle), tuple[str, int, str])
            directory = dataclasses.replace(
                directory,
                endpoints=[each[:2] for each in found],
                reach=_offer(fabric, directory, [each[2] for each in found]),
            )
            _check_endpoints(directory, reached)
        addresses = [
            (
                *((each.socket, 0) if directory.is_near(rank) else directory.endpoints[rank]),
                directory.is_in_the_clear(rank),
                directory.other_node(rank),
            )
            for rank, each in enumerate(members)
        ]
        key = token.derive(secret, b"links", *names)
        for listener in listeners:
            listener.setblocking(False)
        descriptors = [listener.detach() for listener in listeners]
        crowded = directory.ranks_per_core[directory.hosts[info.rank]] > 1
        origin = _native.open_world(info.rank, key, addresses, descriptors, crowded, fabric)
    return origin, directory


def _open_fabric(directory: Directory, address: str, timeout: float) -> tuple[verbs.Fabric, str]:
    """This rank's RDMA port, or why it has none."""
    if directory.network.transport == "tcp":
        return verbs.Fabric(), "it was not asked for"
    from coterie._bootstrap import rdma

    if not directory.network.is_trusted:
        could = verbs.BUILT and any(port.state == "ACTIVE" for port in rdma.ports())
        return verbs.Fabric(), _UNTRUSTED if could else "it has no RDMA port that is up"

    far = sum(not directory.is_near(rank) for rank in range(len(directory.members)))
    host, members = directory.hosts[directory.rank], directory.members[: directory.rank + 1]
    affinities = [each.cpus for rank, each in enumerate(members) if directory.hosts[rank] == host]
    try:
        fabric, port = rdma.open_fabric(far, address, affinities, timeout)
    except rdma.UnusableError as error:
        logger().info("rank %d uses no RDMA: %s", directory.rank, error)
        return verbs.Fabric(), str(error)
    logger().info("rank %d has RDMA on %s", directory.rank, port)
    return fabric, ""


def _offer(fabric: verbs.Fabric, directory: Directory, obstacles: list[str]) -> verbs.Reach | None:
    """Enable RDMA towards each remote rank that has it too. Raises if "verbs" can't be met."""
    required = directory.network.transport == "verbs"
    if required and (lacking := [rank for rank, each in enumerate(obstacles) if each]):
        first = lacking[0]
        raise CoterieError(
            f"transport='verbs' needs RDMA, which {name_ranks(lacking)} can't use. For rank "
            f"{first} on {directory.members[first].host}, {obstacles[first]}. "
            "With transport='auto', such ranks use TCP."
        )
    able = [rank for rank, each in enumerate(obstacles) if each == _UNTRUSTED]
    if directory.rank == 0 and len({directory.hosts[rank] for rank in able}) > 1:
        warn_of_unused("RDMA")
    if obstacles[directory.rank]:
        return None
    ranks = [not each and not directory.is_near(rank) for rank, each in enumerate(obstacles)]
    ranks[directory.rank] = False
    return fabric.offer(ranks, required)


def _introduce(name: str, network: NetworkOptions) -> Member:
    # Tests put ranks on some CPUs of a made-up machine.
    made_up = os.environ.get("_COTERIE_MACHINE", "").rpartition(":")
    sysfs, cpus = made_up[0] or "/sys", cores.cpu_list(made_up[2]) or cores.affinity()
    return Member(
        host=socket.gethostname(),
        pid=os.getpid(),
        socket=name,
        label=os.environ.get("_COTERIE_HOST", ""),
        network=network,
        cpus=cpus,
        domain=cores.domain(cpus, sysfs),
        quota=cores.cpu_quota(),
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
    asked = [member.network.transport for member in directory.members]
    kinds = [each if each in NETWORKS else "auto" for each in asked]
    if others := [rank for rank, kind in enumerate(kinds) if kind != kinds[0]]:
        calls = {rank: f"init(transport={asked[rank]!r})" for rank in (0, others[0])}
        lines = "".join(f"\n  rank {rank}: {call}" for rank, call in calls.items())
        raise MismatchError(f"the ranks ask for different transports{lines}", calls)
    if "shm" in asked and (far := [rank for rank, host in enumerate(directory.hosts) if host]):
        raise CoterieError(
            f"transport='shm' needs all ranks on one host and under one user, but rank 0 shares no "
            f"memory with {name_ranks(far)}. Use transport='auto'."
        )


def _check_trust(directory: Directory) -> None:
    trusts = [member.network.is_trusted for member in directory.members]
    if len(set(trusts)) > 1:
        ranks = 0, trusts.index(not trusts[0])
        calls = {rank: f"init(trust_network={trusts[rank]})" for rank in ranks}
        lines = "".join(f"\n  rank {rank}: {call}" for rank, call in calls.items())
        raise MismatchError(
            f"the ranks disagree on whether the network is trusted{lines}\n"
            "Give COTERIE_TRUST_NETWORK or trust_network= the same value on all.",
            calls,
        )
