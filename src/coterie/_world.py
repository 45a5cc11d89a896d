"""coterie.init, coterie.world and coterie.join."""

from __future__ import annotations

import dataclasses
import os
import threading
from collections.abc import Sequence

from coterie import _native
from coterie._arrays import checks
from coterie._bootstrap import children, environment, launcher_socket, sockets
from coterie._bootstrap import token as tokens
from coterie._bootstrap.network_options import NetworkOptions
from coterie._bootstrap.rank_info import LocalAddress, RankInfo, TcpAddress
from coterie._errors import ClosedError, CoterieError
from coterie._group import Group
from coterie._runtime.new_world import found
from coterie._system import settings
from coterie._system.log import logger

_lock = threading.RLock()
_launchers_world: Group | None = None
_forked_from_rank = False
_assigned: tuple[RankInfo, str] | None = None


def init(
    *,
    rank: int | None = None,
    size: int | None = None,
    address: str | None = None,
    timeout: float | None = None,
    transport: str | None = None,
    token: str | bytes | None = None,
    trust_network: bool | None = None,
) -> Group:
    """Join the other ranks of a job, and return the group of them all.

    With no `rank`, `size` and `address` it reads the launcher's environment, and without a launcher
    the group has one rank. Calling it that way again gives the same group, until that is closed.
    With them it makes a separate world, whose rank 0 listens at `address`, a "host:port".

    `timeout` is in seconds, for start-up and for each later call: by default COTERIE_TIMEOUT, or
    600. `transport` is "auto", "shm", "tcp" or "verbs": by default COTERIE_TRANSPORT, or "auto".
    `token` is the job's secret: by default COTERIE_TOKEN, or the contents of ~/.coterie/token.

    All that leaves a host is encrypted, unless `trust_network`, or COTERIE_TRUST_NETWORK=1, says
    that the network is private. Only then are RDMA and NCCL used between hosts.
    """
    global _launchers_world
    logger()  # Checks COTERIE_LOG.
    seconds, network = chosen_timeout(timeout), NetworkOptions.chosen(transport, trust_network)
    way = network.transport
    tokens.check(token)
    if rank is not None or size is not None or address is not None:
        return enter(_given_rank_info(rank, size, address, way), seconds, network, token)
    with _lock:
        if _forked_from_rank:
            raise ClosedError(
                "this process is a fork of a rank, and can't take its place in the job",
                "used in a forked child",
            )
        if _launchers_world is None or _launchers_world._is_closed():
            info, secret = _assigned or (_launchers_rank_info(way), None)
            _launchers_world = enter(info, seconds, network, secret or token)
        present = _launchers_world._directory.network
        if (
            (timeout is not None and seconds != _launchers_world._timeout)
            or (transport is not None and way != present.transport)
            or (trust_network is not None and network.is_trusted != present.is_trusted)
        ):
            raise ValueError(
                "the world exists already, with another timeout, transport or trust_network; "
                "close it first, or pass timeout= to single calls"
            )
        return _launchers_world


def world() -> Group:
    """The launcher's world, which is joined first if `init` has not been called."""
    return init() if _launchers_world is None else _launchers_world


def join(
    address: str | Sequence[str], *, timeout: float | None = None, token: str | bytes | None = None
) -> Group:
    """Wait until a running job calls `grow`, and return its new group.

    `address` is the "host:port" that the job was started with, or that it passes to `grow`. Rank 0
    of its present group listens on that port, so give a list if that rank may be on another host by
    now. `timeout` is for this wait and for each later call, and `token` is as in `init`.
    """
    from coterie._recovery.join_listener import CandidateAddresses

    addresses = address if isinstance(address, list | tuple) else [address]
    candidates = [TcpAddress(*sockets.parse_address(each)) for each in addresses]
    if not candidates:
        raise ValueError("address is an empty list")
    tokens.check(token)
    info = RankInfo(-1, 1, CandidateAddresses(candidates[0], candidates), "", newcomer=True)
    return enter(info, chosen_timeout(timeout), NetworkOptions(), token)


def assign(info: RankInfo, token: str) -> None:
    """Make a bare `init` take `info`, whatever the environment says. A present world is closed."""
    global _assigned, _launchers_world
    with _lock:
        if _launchers_world is not None:
            _launchers_world.close()
        _assigned, _launchers_world = (info, token), None


def enter(
    info: RankInfo | None, timeout: float, network: NetworkOptions, token: str | bytes | None
) -> Group:
    """Join a new world, or as a newcomer a running job, whose network options then apply."""
    if info is not None and (info.size > 1 or info.newcomer):
        children.refuse_if_importing()
        if info.launcher != "none":
            children.claim(info)
    if (
        info is not None
        and info.launcher != "none"
        and (link := launcher_socket.current()) is not None
    ):
        link.send(launcher_socket.InitCalled(timeout))
    if info is not None and info.newcomer:
        from coterie._recovery import newcomer

        return newcomer.enter(Group, info, timeout, token)
    return found(Group, info, timeout, network, token)


def _launchers_rank_info(transport: str) -> RankInfo | None:
    try:
        info = environment.find_rank_info()
    except (CoterieError, ValueError):
        children.refuse_if_importing()  # Then that is the cause: a child lacks the descriptors.
        raise
    if info is None:
        return None
    children.refuse_if_importing()  # In a job of one rank too, so that a trial shows it.
    if transport == "shm" and isinstance(info.address, TcpAddress):  # No other host will come.
        return dataclasses.replace(
            info, address=dataclasses.replace(info.address, everywhere=False)
        )
    return info


def _given_rank_info(rank: object, size: object, address: object, transport: str) -> RankInfo:
    if rank is None or size is None or (address is None and size != 1):
        raise ValueError("pass all of rank, size and address, or none of them")
    number, count = checks.integer(rank, "rank"), checks.integer(size, "size")
    if address is None:
        return RankInfo(number, count, LocalAddress(""), "")
    host, port = sockets.parse_address(address)
    # The job is on one host, and a name would take a look-up and a listener on every interface.
    if transport == "shm" and not sockets.is_numeric(host):
        host = "localhost"
    return RankInfo(number, count, TcpAddress(host, port), str(port))


def chosen_timeout(timeout: float | None) -> float:
    if timeout is not None:
        _native.check_timeout(timeout)
        return float(timeout)
    return settings.default_timeout()


def _after_fork() -> None:
    global _lock, _forked_from_rank, _launchers_world
    _lock = threading.RLock()
    if _launchers_world is not None and _launchers_world.size > 1:
        _forked_from_rank = True
    else:
        _launchers_world = None


os.register_at_fork(after_in_child=_after_fork)
