"""`coterie.join_actors`: makes Ray actors the ranks of a world."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

from coterie import _world
from coterie._bootstrap import sockets
from coterie._bootstrap.launchers.own import ElasticRankInfo
from coterie._bootstrap.rank_info import Address, LocalAddress, RankInfo, TcpAddress
from coterie._bootstrap.rendezvous import SETTLING_TIME
from coterie._errors import CoterieError, DeadlineError, PeerLostError, name_ranks
from coterie._launch.options import init_options
from coterie._launch.watchdog import WARN_AFTER
from coterie._recovery.join_listener import CandidateAddresses
from coterie._system.log import logger
from coterie._system.waiting import wait_until

_LAST_WORD = 5.0  # For an actor whose own deadline has passed to say why.

Meanwhile = Callable[[list[int]], None]
"""Is called now and then during a wait, with the ranks that are awaited."""

_reservation: socket.socket | None = None


def join_actors(
    actors: Iterable[Any],
    *,
    timeout: float | None = None,
    transport: str | None = None,
    trust_network: bool | None = None,
) -> None:
    """Make Ray actors the ranks of a new world, in the order given. Call it from outside them.

    Afterwards `coterie.world()` returns that world in each actor, whose class needs nothing
    special. An actor that was in another world leaves it, so the survivors of a failure can be
    joined again. The keywords go to `coterie.init`.
    """
    ray = import_ray()
    options = init_options(timeout, transport, trust_network)
    actors = list(actors)
    for rank, actor in enumerate(actors):
        if not isinstance(actor, ray.actor.ActorHandle):
            raise TypeError(f"actors[{rank}] is a {type(actor).__name__}, not a Ray actor's handle")
        if (first := actors.index(actor)) != rank:
            raise ValueError(f"actors[{first}] and actors[{rank}] are the same actor")
    if not actors:
        raise ValueError("actors is empty")
    seconds = _world.chosen_timeout(timeout)
    assign_ranks(actors, seconds)
    calls = [actor.__ray_call__.remote(_enter, options) for actor in actors]
    # Start-up outlasts a short timeout, and the actors know better than this process who is late.
    gather(calls, max(seconds, SETTLING_TIME) + _LAST_WORD)


def import_ray() -> ModuleType:
    try:
        import ray
    except ModuleNotFoundError as error:
        error.add_note("Coterie needs Ray for this: pip install ray")
        raise
    module: ModuleType = ray
    return module


@dataclasses.dataclass(frozen=True)
class Invitation:
    size: int
    address: Address
    job: str
    token: str = dataclasses.field(repr=False)
    min_size: int | None = None  # For a job that may outlast a failure.
    # For its newcomers: where its rank 0 may listen.
    candidates: Sequence[TcpAddress] | None = None


def assign_ranks(
    actors: Sequence[Any],
    timeout: float,
    min_size: int | None = None,
    meanwhile: Meanwhile | None = None,
) -> Invitation:
    """Give each actor its rank info, so that a later `init` waits for none that is busy."""
    job = os.urandom(16).hex()
    address: Address = LocalAddress(job)
    nodes = gather([actor.__ray_call__.remote(_node) for actor in actors], timeout, meanwhile)
    if len(set(nodes)) > 1:
        address = gather([actors[0].__ray_call__.remote(_reserve_port)], timeout, meanwhile)[0]
    invitation = Invitation(len(actors), address, job, os.urandom(32).hex(), min_size)
    calls = [invite(actor, rank, invitation) for rank, actor in enumerate(actors)]
    gather(calls, timeout, meanwhile)
    return invitation


def invite(actor: Any, rank: int, invitation: Invitation) -> Any:
    return actor.__ray_call__.remote(_assign, rank, invitation)


def gather(calls: Sequence[Any], timeout: float, meanwhile: Meanwhile | None = None) -> list[Any]:
    """The results of one call to each rank's actor. The first failure ends the wait."""
    ray = import_ray()
    results = {}
    warn_at = time.monotonic() + WARN_AFTER if timeout < math.inf else math.inf

    def look(awaited: list[int]) -> None:
        nonlocal warn_at
        if time.monotonic() >= warn_at:
            warn_at = math.inf
            words = "the start of a world has waited %.0f s for the Ray actor for %s"
            logger().warning(words, WARN_AFTER, name_ranks(awaited))
        if meanwhile is not None:
            meanwhile(awaited)

    for rank in arrivals(dict(enumerate(calls)), timeout, look):
        try:
            results[rank] = ray.get(calls[rank])
        except ray.exceptions.RayTaskError as error:
            error.cause.add_note(f"Raised in the actor for rank {rank}.")
            raise error.cause from None
        except ray.exceptions.RayError as error:
            message = f"the actor for rank {rank} died before the world had started"
            raise PeerLostError(message, [rank], last_error=str(error)) from error
    if late := [rank for rank in range(len(calls)) if rank not in results]:
        raise DeadlineError(
            f"the Ray actor for {name_ranks(late)} did not answer within {timeout:g} s. It is busy "
            "with another call, waits for resources, or is frozen.",
            late,
        )
    return [results[rank] for rank in range(len(calls))]


def arrivals(
    calls: dict[int, Any], timeout: float, meanwhile: Meanwhile | None = None
) -> Iterator[int]:
    """Yield each rank as its call ends, until `timeout`."""
    ray = import_ray()
    pending = {call: rank for rank, call in calls.items()}
    deadline = time.monotonic() + timeout
    ready: list[Any] = []

    def listen(seconds: float) -> None:
        ready.extend(ray.wait(list(pending), timeout=seconds)[0])
        if meanwhile is not None and not ready:
            meanwhile(list(pending.values()))

    while pending and wait_until(lambda: ready, listen, deadline):
        yield pending.pop(ready.pop())


# These run inside an actor, which Ray passes first.


def _node(_: object) -> str:
    return str(import_ray().get_runtime_context().get_node_id())


def _reserve_port(_: object) -> TcpAddress:
    """A port that stays this process's, for an `init` after `close` too."""
    global _reservation
    address = import_ray().util.get_node_ip_address()
    if _reservation is None:
        with contextlib.ExitStack() as on_failure:
            sock = on_failure.enter_context(socket.socket(sockets.family_of(address)))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                sock.bind((address, 0))
            except OSError as error:
                message = f"rank 0 can't listen on its Ray node's address, {address}: {error}"
                raise CoterieError(message) from None
            on_failure.pop_all()
        _reservation = sock
    return TcpAddress(address, _reservation.getsockname()[1])


def _assign(_: object, rank: int, to: Invitation) -> None:
    if to.min_size is None:
        return _world.assign(RankInfo(rank, to.size, to.address, to.job, "ray"), to.token)
    address = to.address
    if isinstance(address, TcpAddress):  # Any rank may come to be rank 0.
        address = CandidateAddresses(_reserve_port(None), to.candidates or [address])
    place = rank, to.size, address, to.job, "ray"
    _world.assign(
        ElasticRankInfo(*place, newcomer=to.candidates is not None, min_size=to.min_size), to.token
    )


def own_address() -> TcpAddress | None:
    return None if _reservation is None else _reserve_port(None)


def _enter(_: object, options: dict[str, Any]) -> None:
    _world.init(**options)
