"""Starts a world, with the rendezvous through torch's store."""

from __future__ import annotations

import os
import secrets
from typing import Any

from coterie import _world
from coterie._bootstrap import token as tokens
from coterie._bootstrap.launchers.store import StoreAddress
from coterie._bootstrap.launchers.torch_store import TorchStore
from coterie._bootstrap.rank_info import Address, LocalAddress, RankInfo
from coterie._group import Group
from coterie._system.log import logger


def join(store: Any, rank: int, size: int, timeout: float) -> Group:
    logger()  # Checks COTERIE_LOG.
    # The first rank to arrive chooses the token. A store can outlive a restart, so a token that
    # rank 0 replaced could be read too early.
    token = store.compare_set("coterie/token", "", secrets.token_hex(32))
    job = f"torch {tokens.derive(token, b'job').hex()[:16]}"
    address: Address
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE") == str(size):
        address = LocalAddress(job)
    else:
        # The store's own address says nothing about rank 0's: a launcher may keep it elsewhere.
        address = StoreAddress(
            TorchStore(lambda: store, job, "the store of torch.distributed"), job
        )
    info = RankInfo(rank, size, address, job, "torch.distributed")
    return _world.enter(info, timeout, _world.chosen_transport(None), token)
