"""Single calls as programs make them, each written for Coterie and for mpi4py."""

from ranks.everyday import collectives, layered, messages, objects, one_sided
from ranks.everyday.case import Case

KIB, MIB = 1 << 10, 1 << 20

Entry = tuple[type[Case], int]
"""A case, and the bytes in its array."""

EVERYDAY: dict[str, Entry] = {
    "send_recv_8": (messages.PingPong, 8),
    "send_recv_64K": (messages.PingPong, 64 * KIB),
    "send_recv_4M": (messages.PingPong, 4 * MIB),
    "async_send_recv_1K": (messages.AsyncSendRecv, KIB),
    "async_send_recv_1M": (messages.AsyncSendRecv, MIB),
    "async_all_reduce_1K": (collectives.AsyncAllReduce, KIB),
    "async_all_reduce_1M": (collectives.AsyncAllReduce, MIB),
    "all_reduce_1K": (collectives.AllReduce, KIB),
    "all_reduce_4M": (collectives.AllReduce, 4 * MIB),
    "all_reduce_float": (objects.AllReduceFloat, 0),
    "all_reduce_new_length": (collectives.AllReduceNewLength, 32 * KIB),
    "all_to_all_new_counts": (collectives.AllToAllNewCounts, 64 * KIB),
    "all_gather_new_lengths": (collectives.AllGatherNewLengths, 32 * KIB),
    "shift_row": (messages.ShiftRow, 0),
    "shift_column": (messages.ShiftColumn, 0),
    "exchange_4K": (messages.Exchange, 4 * KIB),
    "all_reduce_many": (collectives.AllReduceMany, 20 * 256),
    "barrier": (collectives.Barrier, 0),
    "broadcast_object": (objects.BroadcastObject, 0),
    "all_gather_object": (objects.AllGatherObject, 0),
    "send_recv_object": (objects.ObjectPingPong, 0),
    "put_8": (one_sided.Put, 0),
    "fetch_add": (one_sided.FetchAdd, 0),
    "split_barrier_close": (collectives.Split, 0),
    "late_rank": (collectives.LateRank, KIB),
}

LAYERED: dict[str, Entry] = {
    "sparse_100_rows": (layered.SparseAllReduce, 0),
    "publish_fetch": (layered.PublishFetch, KIB),
}
"""Calls that MPI lacks."""
