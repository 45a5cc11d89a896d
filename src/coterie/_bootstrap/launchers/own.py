"""`coterie run` and the local engine of `spawn`."""

from __future__ import annotations

from dataclasses import dataclass

from coterie._bootstrap.launchers import Launcher, number, setting
from coterie._bootstrap.rank_info import LocalAddress, RankInfo
from coterie._system import settings

JOB = "_COTERIE_JOB"
MIN_RANKS = "_COTERIE_MIN_RANKS"  # Set only if the job may outlast a failure.
NEWCOMER = "_COTERIE_NEWCOMER"


@dataclass(frozen=True)
class ElasticRankInfo(RankInfo):
    """In a job whose launcher replaces failed ranks, or lets it go on with `min_size` of them."""

    min_size: int = 1


def _rank_info() -> RankInfo:
    job = setting(JOB)
    place = number("RANK"), number("WORLD_SIZE"), LocalAddress(job), job, "coterie"
    if not settings.get(MIN_RANKS):
        return RankInfo(*place)
    return ElasticRankInfo(
        *place, newcomer=bool(settings.get(NEWCOMER)), min_size=number(MIN_RANKS)
    )


LAUNCHER = Launcher(lambda: all(map(settings.get, (JOB, "RANK"))), _rank_info, (JOB,))
