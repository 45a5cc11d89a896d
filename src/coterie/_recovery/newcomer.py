"""The newcomers' side of `grow`."""

from __future__ import annotations

import contextlib
import dataclasses
import math

from coterie._bootstrap import token as tokens
from coterie._bootstrap.launchers.own import ElasticRankInfo
from coterie._bootstrap.rank_info import RankInfo
from coterie._errors import DeadlineError, PeerLostError
from coterie._recovery import growth, notify
from coterie._recovery.group import AnyGroup
from coterie._recovery.join_listener import JoinClient
from coterie._runtime.layout import GroupHistory
from coterie._system.log import logger


def enter(
    kind: type[AnyGroup], info: RankInfo, timeout: float, token: str | bytes | None
) -> AnyGroup:
    """Retry until a `grow` admits this process. `info.rank` is the number to ask for."""
    # A launcher ends the wait when the job ends.
    patience = math.inf if isinstance(info, ElasticRankInfo) else timeout
    with contextlib.closing(
        JoinClient(info.address, info.rank, tokens.find(token), patience)
    ) as client:
        while True:
            rank, ticket = client.ticket()
            place = dataclasses.replace(info, size=ticket.first_size)
            history = GroupHistory(joined=True, rank_info=place, token=token)
            try:
                with contextlib.ExitStack() as on_failure:
                    next_info = ticket.rank_info(rank, None)
                    world = growth.start_world(kind, ticket, next_info, history, timeout)
                    on_failure.enter_context(world)
                    # Not earlier: members can report it as left out only after the rendezvous.
                    notify.set_in_world(True)
                    world.barrier(timeout=timeout + growth.LAG)
                    on_failure.pop_all()
                return world
            except (PeerLostError, DeadlineError) as error:
                logger().info("this newcomer was not taken in, and tries again: %s", error)
                notify.set_in_world(False)
