"""torchrun, whose agent keeps a store at MASTER_PORT."""

from __future__ import annotations

import functools

from coterie._bootstrap.launchers import Launcher, number, plain
from coterie._bootstrap.launchers.store import StoreAddress
from coterie._bootstrap.launchers.torch_store import TorchStore, agents_store
from coterie._bootstrap.rank_info import Address, LocalAddress, RankInfo
from coterie._system import settings

_MARKS = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE")


def _rank_info() -> RankInfo:
    host, port = plain.master()
    rank, size = number("RANK"), number("WORLD_SIZE")
    # The run's id is often "none", but no other job on the store's host has its port. The restart
    # count is of no use: each agent keeps its own, and only counts the failures that it saw.
    job = f"torchrun {settings.get('TORCHELASTIC_RUN_ID')} {port}"
    address: Address
    if settings.get("LOCAL_WORLD_SIZE") == str(size):
        address = LocalAddress(f"{job} {host}")
    elif settings.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = functools.partial(agents_store, host, port)
        address = StoreAddress(
            TorchStore(store, job, f"torchrun's store at {host}:{port}"), job, host
        )
    else:
        return plain.rank_info("torchrun")
    return RankInfo(rank, size, address, job, "torchrun")


LAUNCHER = Launcher(lambda: bool(settings.get("TORCHELASTIC_RUN_ID")), _rank_info, _MARKS)
