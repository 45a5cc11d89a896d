"""The newcomers' side of `grow`."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from coterie import _world
from coterie._bootstrap import sockets
from coterie._bootstrap import token as tokens
from coterie._bootstrap.launchers.own import KeptSeat
from coterie._bootstrap.venue import Seat, TcpVenue
from coterie._errors import DeadlineError, PeerLostError
from coterie._log import logger
from coterie._recovery import growth, news
from coterie._recovery.door import Doors, Knocker
from coterie._recovery.group import Lineage

if TYPE_CHECKING:
    from coterie._group import Group


def join(
    address: str | Sequence[str], *, timeout: float | None = None, token: str | bytes | None = None
) -> Group:
    """Wait until a running job calls `grow`, and return its new group.

    `address` is the "host:port" that the job was started with, or that it passes to `grow`. Rank 0
    of its present group listens on that port, so give a list if that rank may be on another host by
    now. `timeout` is for this wait and for each later call, and `token` is as in `init`.
    """
    addresses = address if isinstance(address, list | tuple) else [address]
    venues = [TcpVenue(*sockets.parse_address(each)) for each in addresses]
    if not venues:
        raise ValueError("address is an empty list")
    tokens.check(token)
    seat = Seat(-1, 1, Doors(venues[0], venues), "", newcomer=True)
    return enter(seat, _world._timeout(timeout), token)


def enter(seat: Seat, timeout: float, token: str | bytes | None) -> Group:
    """Knock until let in. The seat's rank is the number to ask for."""
    # A launcher ends the wait when the job ends.
    patience = math.inf if isinstance(seat, KeptSeat) else timeout
    with contextlib.closing(Knocker(seat.venue, seat.rank, tokens.find(token), patience)) as door:
        while True:
            rank, ticket = door.ticket()
            place = dataclasses.replace(seat, size=ticket.first_size)
            lineage = Lineage(joined=True, seat=place, token=token)
            news.seated(True)
            try:
                with contextlib.ExitStack() as on_failure:
                    world = growth.start_world(ticket, ticket.seat(rank, None), lineage, timeout)
                    on_failure.enter_context(world).barrier(timeout=timeout + growth.LAG)
                    on_failure.pop_all()
                return world
            except (PeerLostError, DeadlineError) as error:
                logger().info("this newcomer was not taken in, and knocks again: %s", error)
                news.seated(False)
