"""Making a world, as `init` and `grow` both do: its ranks meet, and prove their links."""

from __future__ import annotations

from coterie._arrays import checks
from coterie._bootstrap import launcher_socket, startup
from coterie._bootstrap import token as tokens
from coterie._bootstrap.directory import Directory
from coterie._bootstrap.launchers.own import ElasticRankInfo
from coterie._bootstrap.network_options import NetworkOptions
from coterie._bootstrap.rank_info import RankInfo
from coterie._bootstrap.rendezvous import SETTLING_TIME
from coterie._errors import DeadlineError, PeerLostError
from coterie._runtime import ending, journal
from coterie._runtime.layout import GroupHistory, Layout
from coterie._runtime.protocol import AnyGroup
from coterie._system.log import logger

_MOST_RANKS = 1 << 20


def found(
    kind: type[AnyGroup],
    info: RankInfo | None,
    timeout: float,
    network: NetworkOptions,
    token: str | bytes | None,
) -> AnyGroup:
    """Start the world that `info` describes, or with None a world of this process alone."""
    if info is not None and not 1 <= info.size <= _MOST_RANKS:
        raise ValueError(f"size must be from 1 to {_MOST_RANKS}, not {info.size}")
    if info is not None:
        checks.rank(info.rank, "rank", info.size)
    if info is None or info.size == 1:
        origin, directory = startup.start_alone(network)
    else:
        # Under spawn the timeout is for calls, and the ranks are known to be on their way.
        link = launcher_socket.current()
        spawned = info.launcher == "coterie" and link is not None and link.all_are_ready
        patience = max(timeout, SETTLING_TIME) if spawned else timeout
        try:
            origin, directory = startup.start(
                info, tokens.find(token), network, info.patience or patience
            )
        except DeadlineError as error:
            if network.transport == "shm":
                error.add_note("With transport='shm', all ranks must be on one host.")
            raise
    ranks = range(len(directory.members))
    history = GroupHistory(rank_info=info, token=token)
    layout = Layout(directory, ranks, journal.WORLD_IDENTITY, "world", timeout, history)
    ending.add_world(timeout)
    group = kind(origin, layout)
    journal.open_status_server(group, directory)
    # A rank that returns from here may exit at once, so its neighbours must have its memory.
    try:
        # The launcher must know before any rank can have finished `init`.
        if isinstance(info, ElasticRankInfo) and (link := launcher_socket.current()) is not None:
            link.send(launcher_socket.InWorld(True))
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
