"""Starts a world, with the rendezvous through torch's store."""

from __future__ import annotations

import os
from typing import Any

from coterie import _world
from coterie._bootstrap import token as tokens
from coterie._bootstrap.launchers.store import StoreAddress
from coterie._bootstrap.launchers.store_token import TokenGiver, ask_for_token
from coterie._bootstrap.launchers.torch_store import TorchStore
from coterie._bootstrap.network_options import NetworkOptions
from coterie._bootstrap.rank_info import Address, LocalAddress, RankInfo
from coterie._group import Group
from coterie._system import settings
from coterie._system.log import logger


def join(store: Any, rank: int, size: int, timeout: float) -> Group:
    logger()  # Checks COTERIE_LOG.
    network, token, watch = NetworkOptions.chosen(), None, None
    if settings.get("COTERIE_TOKEN"):
        # Jobs may share a token, and ranks with different ones must meet to learn of that.
        name = store.compare_set("coterie/job", "", os.urandom(8).hex()).decode()
    else:
        if rank == 0:
            giver = TokenGiver(store)
            token, watch = giver.token, giver.answer
        else:
            token = ask_for_token(store, timeout)
        name = tokens.derive(token.encode(), b"job").hex()[:16]
    job = f"torch {name}"
    address: Address
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE") == str(size):
        address = LocalAddress(job)
    else:
        # The store's own address says nothing about rank 0's: a launcher may keep it elsewhere.
        address = StoreAddress(
            TorchStore(lambda: store, job, "the store of torch.distributed"), job
        )
    info = RankInfo(rank, size, address, job, "torch.distributed", watch=watch)
    return _world.enter(info, timeout, network, token)
