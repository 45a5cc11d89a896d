"""RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, as Kubernetes operators and scripts set them."""

from __future__ import annotations

import sys
from collections.abc import Callable

from coterie._bootstrap import sockets
from coterie._bootstrap.launchers import Launcher, number
from coterie._bootstrap.launchers.store import StoreAddress
from coterie._bootstrap.launchers.torch_store import TorchStore, default_store
from coterie._bootstrap.rank_info import LocalAddress, RankInfo, TcpAddress, single_rank_info
from coterie._system import settings

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
ADVICE = (
    "Set all of RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or pass rank=, size= and address= "
    "to init."
)


def _is_complete() -> bool:
    return not _missing()


def contradicts(find: Callable[[], RankInfo]) -> bool:
    """Whether RANK and WORLD_SIZE are set, and do more than repeat another launcher."""
    if not _is_numbered():
        return False
    other = find()
    return (number("RANK"), number("WORLD_SIZE")) != (other.rank, other.size)


def master() -> tuple[str, int]:
    if missing := _missing():
        raise ValueError(f"{missing[0]} is not set. {ADVICE}")
    return sockets.parse_address(f"{settings.get('MASTER_ADDR')}:{number('MASTER_PORT')}")


def rank_info(launcher: str = "environment") -> RankInfo:
    if _is_numbered() and number("WORLD_SIZE") == 1:
        return single_rank_info(number("RANK"), launcher)
    host, port = master()
    rank, size, job = number("RANK"), number("WORLD_SIZE"), str(port)
    if settings.get("LOCAL_WORLD_SIZE") == str(size):
        return RankInfo(rank, size, LocalAddress(f"port {port}"), job, launcher)
    if _torch_has_met(rank, size):
        store = TorchStore(default_store, job, "the store of torch.distributed")
        return RankInfo(rank, size, StoreAddress(store, job, host), job, launcher)
    # Some Kubernetes operators tell rank 0 "localhost", and the other hosts its real name.
    return RankInfo(rank, size, TcpAddress(host, port, host == "localhost"), job, launcher)


def _is_numbered() -> bool:
    return {"RANK", "WORLD_SIZE"}.isdisjoint(_missing())


def _missing() -> list[str]:
    return [name for name in _VARIABLES if not settings.get(name)]


def _torch_has_met(rank: int, size: int) -> bool:
    """If so, its store has MASTER_PORT, and every rank has a connection to it."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return False
    return (dist.get_rank(), dist.get_world_size()) == (rank, size)


LAUNCHER = Launcher(_is_complete, rank_info, _VARIABLES)
