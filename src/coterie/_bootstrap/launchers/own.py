"""`coterie run` and the local engine of `spawn`."""

from __future__ import annotations

import os

from coterie._bootstrap.launchers import Launcher, number, setting
from coterie._bootstrap.venue import LocalVenue, Seat


def _seat() -> Seat:
    job = setting("_COTERIE_JOB")
    return Seat(number("RANK"), number("WORLD_SIZE"), LocalVenue(job), job, "coterie")


LAUNCHER = Launcher(
    lambda: bool(os.environ.get("_COTERIE_JOB")) and "RANK" in os.environ, _seat, ("_COTERIE_JOB",)
)
