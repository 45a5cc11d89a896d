"""torchrun, whose agent keeps a store at MASTER_PORT."""

from __future__ import annotations

import functools

from coterie._bootstrap.launchers import Launcher, number, plain
from coterie._bootstrap.launchers.board import BoardVenue
from coterie._bootstrap.launchers.torch_store import TorchStore, agents_store
from coterie._bootstrap.venue import LocalVenue, Seat, Venue
from coterie._system import settings

_MARKS = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE")


def _seat() -> Seat:
    host, port = plain.master()
    rank, size = number("RANK"), number("WORLD_SIZE")
    # The run's id is often "none", but no other job on the store's host has its port. The restart
    # count is of no use: each agent keeps its own, and only counts the failures that it saw.
    job = f"torchrun {settings.get('TORCHELASTIC_RUN_ID')} {port}"
    venue: Venue
    if settings.get("LOCAL_WORLD_SIZE") == str(size):
        venue = LocalVenue(f"{job} {host}")
    elif settings.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = functools.partial(agents_store, host, port)
        venue = BoardVenue(TorchStore(store, job, f"torchrun's store at {host}:{port}"), job, host)
    else:
        return plain.seat("torchrun")
    return Seat(rank, size, venue, job, "torchrun")


LAUNCHER = Launcher(lambda: bool(settings.get("TORCHELASTIC_RUN_ID")), _seat, _MARKS)
