"""The core's counters, as `Group.stats` gives them."""

from __future__ import annotations

from typing import Any

from coterie import _native
from coterie._runtime.protocol import GroupLike


def read(group: GroupLike) -> dict[str, Any]:
    calls, peers = group._statistics()
    return {
        "calls": {
            name: {"calls": count, "bytes": size, "wait_time": waited}
            for name, (count, size, waited) in zip(_native.CALLS, calls, strict=False)
            if count
        },
        "peers": {
            rank: {
                "transport": group._directory.transport_to(group._ranks[rank]),
                "bytes_sent": sent,
                "bytes_received": received,
                "wait_time": waited,
            }
            for rank, (sent, received, waited) in enumerate(peers)
            if rank != group.rank
        },
    }
