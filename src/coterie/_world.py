"""coterie.init and coterie.world."""

from __future__ import annotations

import math
import os
import threading

from coterie import _native
from coterie._bootstrap import environment, sockets, startup, tether
from coterie._bootstrap import token as tokens
from coterie._bootstrap.directory import Directory
from coterie._bootstrap.rendezvous import SETTLING_TIME
from coterie._bootstrap.venue import LocalVenue, Seat, TcpVenue
from coterie._calls import checks
from coterie._errors import ClosedError, DeadlineError, PeerLostError
from coterie._group import Group
from coterie._log import logger

TRANSPORTS = ("auto", "shm", "tcp", "verbs")
_DEFAULT_TIMEOUT = 600.0
_WORLD_IDENTITY = 1
_MOST_RANKS = 1 << 20

_lock = threading.RLock()
_launchers_world: Group | None = None
_forked_from_rank = False
_assigned: tuple[Seat, str] | None = None


def init(
    *,
    rank: int | None = None,
    size: int | None = None,
    address: str | None = None,
    timeout: float | None = None,
    transport: str | None = None,
    token: str | bytes | None = None,
) -> Group:
    """Join the other ranks of a job, and return the group of them all.

    With no `rank`, `size` and `address` it reads the launcher's environment, and without a launcher
    the group has one rank. Calling it that way again gives the same group, until that is closed.
    With them it makes a separate world, whose rank 0 listens at `address`, a "host:port".

    `timeout` is in seconds, for start-up and for each later call: by default COTERIE_TIMEOUT, or
    600. `transport` is "auto", "shm", "tcp" or "verbs": by default COTERIE_TRANSPORT, or "auto".
    `token` is the job's secret: by default COTERIE_TOKEN, or the contents of ~/.coterie/token.
    """
    global _launchers_world
    logger()  # Checks COTERIE_LOG.
    seconds, way = _timeout(timeout), _transport(transport)
    tokens.check(token)
    if rank is not None or size is not None or address is not None:
        return _join(_given_seat(rank, size, address, way), seconds, way, token)
    with _lock:
        if _forked_from_rank:
            raise ClosedError(
                "this process is a fork of a rank, and can't take its place in the job",
                "used in a forked child",
            )
        if _launchers_world is None or _launchers_world._is_closed():
            seat, secret = _assigned or (environment.find_seat(), None)
            _launchers_world = _join(seat, seconds, way, secret or token)
        directory = _launchers_world._directory
        if (timeout is not None and seconds != _launchers_world._timeout) or (
            transport is not None and way != directory.members[directory.rank].transport
        ):
            raise ValueError(
                "the world exists already, with another timeout or transport; "
                "close it first, or pass timeout= to single calls"
            )
        return _launchers_world


def world() -> Group:
    """The launcher's world, which is joined first if `init` has not been called."""
    return init() if _launchers_world is None else _launchers_world


def assign(seat: Seat, token: str) -> None:
    """Make a bare `init` take `seat`, whatever the environment says. A present world is closed."""
    global _assigned, _launchers_world
    with _lock:
        if _launchers_world is not None:
            _launchers_world.close()
        _assigned, _launchers_world = (seat, token), None


def _join(seat: Seat | None, timeout: float, transport: str, token: str | bytes | None) -> Group:
    if seat is not None and seat.newcomer:
        from coterie._recovery import newcomer

        return newcomer.enter(seat, timeout, token)
    if seat is not None and not 1 <= seat.size <= _MOST_RANKS:
        raise ValueError(f"size must be from 1 to {_MOST_RANKS}, not {seat.size}")
    if seat is not None:
        checks.rank(seat.rank, "rank", seat.size)
    if seat is None or seat.size == 1:
        origin, directory = startup.start_alone(transport)
    else:
        # Under spawn the timeout is for calls, and the ranks are known to be on their way.
        link = tether.current()
        spawned = seat.launcher == "coterie" and link is not None and link.all_are_ready
        patience = max(timeout, SETTLING_TIME) if spawned else timeout
        try:
            origin, directory = startup.start(
                seat, tokens.find(token), transport, seat.patience or patience
            )
        except DeadlineError as error:
            if transport == "shm":
                error.add_note("With transport='shm', all ranks must be on one host.")
            raise
    ranks = range(len(directory.members))
    group = Group(origin, directory, ranks, _WORLD_IDENTITY, "world", timeout)
    # A rank that returns from here may exit at once, so its neighbours must have its memory.
    try:
        group._found(seat, token)
        group.barrier(timeout=max(timeout, SETTLING_TIME))
        group._start_counting()
    except BaseException as error:
        group.__exit__(type(error), error, None)
        if isinstance(error, PeerLostError | DeadlineError):
            _note_endpoints(error, directory)
        raise
    logger().info("%r has started, on %d hosts", group, len(set(directory.hosts)))
    return group


def _note_endpoints(error: PeerLostError | DeadlineError, directory: Directory) -> None:
    """Every rank reached rank 0, so a first link that fails is likely a firewall's or a route's."""
    error.add_note("That call is the last step of init.")
    for rank in error.ranks[:1]:
        if directory.hosts[rank] != directory.hosts[directory.rank]:
            address, port = directory.endpoints[rank]
            error.add_note(
                f"Rank {rank} listens at {address}, port {port}. If a firewall or a missing route "
                "keeps other hosts from there, name a better interface in COTERIE_INTERFACE."
            )


def _given_seat(rank: object, size: object, address: object, transport: str) -> Seat:
    if rank is None or size is None or (address is None and size != 1):
        raise ValueError("pass all of rank, size and address, or none of them")
    number, count = checks.integer(rank, "rank"), checks.integer(size, "size")
    if address is None:
        return Seat(number, count, LocalVenue(""), "")
    host, port = sockets.parse_address(address)
    # The job is on one host, and a name would take a look-up and a listener on every interface.
    if transport == "shm" and not sockets.is_numeric(host):
        host = "localhost"
    return Seat(number, count, TcpVenue(host, port), str(port))


def _timeout(timeout: float | None) -> float:
    if timeout is not None:
        _native.check_timeout(timeout)
        return float(timeout)
    text = os.environ.get("COTERIE_TIMEOUT", "").strip()
    try:
        seconds = float(text or _DEFAULT_TIMEOUT)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ValueError(f"COTERIE_TIMEOUT must be a number of seconds or 'inf', not {text!r}")
    return seconds


def _transport(transport: str | None) -> str:
    name = "COTERIE_TRANSPORT" if transport is None else "transport"
    if transport is None:
        transport = os.environ.get("COTERIE_TRANSPORT", "").strip().lower() or "auto"
    if transport not in TRANSPORTS:
        raise ValueError(f"{name} is {transport!r}; use one of {', '.join(TRANSPORTS)}")
    return transport


def _after_fork() -> None:
    global _lock, _forked_from_rank, _launchers_world
    _lock = threading.RLock()
    if _launchers_world is not None and _launchers_world.size > 1:
        _forked_from_rank = True
    else:
        _launchers_world = None


os.register_at_fork(after_in_child=_after_fork)
