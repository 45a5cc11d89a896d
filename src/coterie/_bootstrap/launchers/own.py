"""`coterie run` and the local engine of `spawn`."""

from __future__ import annotations

from dataclasses import dataclass

from coterie._bootstrap.launchers import Launcher, number, setting
from coterie._bootstrap.venue import LocalVenue, Seat
from coterie._system import settings

JOB = "_COTERIE_JOB"
MIN_RANKS = "_COTERIE_MIN_RANKS"  # Set only if the job may outlast a failure.
NEWCOMER = "_COTERIE_NEWCOMER"


@dataclass(frozen=True)
class KeptSeat(Seat):
    """In a job whose launcher replaces failed ranks, or lets it go on with `min_size` of them."""

    min_size: int = 1


def _seat() -> Seat:
    job = setting(JOB)
    place = number("RANK"), number("WORLD_SIZE"), LocalVenue(job), job, "coterie"
    if not settings.get(MIN_RANKS):
        return Seat(*place)
    return KeptSeat(*place, newcomer=bool(settings.get(NEWCOMER)), min_size=number(MIN_RANKS))


LAUNCHER = Launcher(lambda: all(map(settings.get, (JOB, "RANK"))), _seat, (JOB,))
