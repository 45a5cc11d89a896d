"""The newcomers' side of `grow`."""

from __future__ import annotations

import contextlib
import dataclasses
import math

from coterie._bootstrap import token as tokens
from coterie._bootstrap.launchers.own import ElasticRankInfo
from coterie._bootstrap.rank_info import RankInfo
from coterie._errors import DeadlineError, PeerLostError
from coterie._log import logger
from coterie._recovery import growth, news
from coterie._recovery.door import Knocker
from coterie._recovery.group import AnyGroup
from coterie._runtime.layout import Lineage


def enter(
    kind: type[AnyGroup], info: RankInfo, timeout: float, token: str | bytes | None
) -> AnyGroup:
    """Knock until let in. The rank info's rank is the number to ask for."""
    # A launcher ends the wait when the job ends.
    patience = math.inf if isinstance(info, ElasticRankInfo) else timeout
    with contextlib.closing(Knocker(info.address, info.rank, tokens.find(token), patience)) as door:
        while True:
            rank, ticket = door.ticket()
            place = dataclasses.replace(info, size=ticket.first_size)
            lineage = Lineage(joined=True, rank_info=place, token=token)
            try:
                with contextlib.ExitStack() as on_failure:
                    meeting = ticket.rank_info(rank, None)
                    world = growth.start_world(kind, ticket, meeting, lineage, timeout)
                    on_failure.enter_context(world)
                    # No sooner: the members can say that they left it out only once they've met.
                    news.seated(True)
                    world.barrier(timeout=timeout + growth.LAG)
                    on_failure.pop_all()
                return world
            except (PeerLostError, DeadlineError) as error:
                logger().info("this newcomer was not taken in, and knocks again: %s", error)
                news.seated(False)
