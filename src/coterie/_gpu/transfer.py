"""Moves bytes between ranks' GPUs, through NCCL or staged through the host."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from coterie._arrays.inputs import NDArray
from coterie._calls import prepared
from coterie._calls.prepared import Prepared
from coterie._calls.rounds import Rounds
from coterie._cuda import pipeline
from coterie._cuda.interface import Operation
from coterie._cuda.location import NOWHERE, MemorySpan
from coterie._gpu import routes
from coterie._gpu.routes import Route
from coterie._gpu.stream_scope import StreamScope
from coterie._plans.planner import Planner


def exchange(
    scope: StreamScope,
    route: Route,
    sent: Mapping[int, MemorySpan],
    received: Mapping[int, MemorySpan],
    largest: int,
) -> Rounds[None]:
    """The spans are by peer. `largest` is the size of any that one rank sends to another."""
    planner = scope.planner
    if planner.rank in sent:
        scope.copy(received[planner.rank], sent[planner.rank])
    outgoing, incoming = (
        [NOWHERE if r == planner.rank else spans.get(r, NOWHERE) for r in range(planner.size)]
        for spans in (sent, received)
    )
    if not route.reason:
        sends = [Operation("send", at, 0, n, rank=r) for r, (at, n) in enumerate(outgoing)]
        receives = [Operation("recv", 0, at, n, rank=r) for r, (at, n) in enumerate(incoming)]
        yield from scope.launch(route, sends + receives)
        return

    def work(parts: list[MemorySpan], given: NDArray, taken: NDArray) -> Prepared:
        blocks = np.split(given, list(itertools.accumulate(part.size for part in parts[:-1])))
        return prepared.to_each(planner, blocks, taken)

    steps = []
    for parts in pipeline.slices(outgoing + incoming, largest, planner.size):
        down, up = parts[: planner.size], parts[planner.size :]
        steps.append(pipeline.StagingStep(down, functools.partial(work, down), up))
    yield from scope.stage(steps)


def all_gather(
    scope: StreamScope, route: Route, own: MemorySpan, blocks: Sequence[MemorySpan]
) -> Rounds[None]:
    """`blocks` lie end to end."""
    planner = scope.planner
    if route.reason:

        def work(given: NDArray, taken: NDArray) -> Prepared:
            return prepared.to_all(planner, given, out=taken)

        cuts = pipeline.slices([own, *blocks], max(block.size for block in blocks), planner.size)
        yield from scope.stage([pipeline.StagingStep([part], work, parts) for part, *parts in cuts])
    elif all(block.size == own.size for block in blocks):
        whole = Operation("all_gather", own.address, blocks[0].address, own.size)
        yield from scope.launch(route, [whole])
    else:
        each = [
            Operation("broadcast", own.address if r == planner.rank else at, at, size, rank=r)
            for r, (at, size) in enumerate(blocks)
        ]
        yield from scope.launch(route, each)


def broadcast(scope: StreamScope, route: Route, span: MemorySpan, root: int) -> Rounds[None]:
    """`span` is read on the root, and written elsewhere."""
    if not route.reason:
        whole = Operation("broadcast", span.address, span.address, span.size, rank=root)
        yield from scope.launch(route, [whole])
        return
    planner = scope.planner

    def work(given: NDArray, taken: NDArray) -> Prepared:
        return _broadcast_chunk(planner, given if planner.rank == root else taken, root)

    steps = [
        pipeline.StagingStep(parts, work, [])
        if planner.rank == root
        else pipeline.StagingStep([], work, parts)
        for (parts,) in pipeline.chunks([(span,)])
    ]
    yield from scope.stage(steps)


def broadcast_to_host(planner: Planner, data: NDArray, root: int) -> Rounds[None]:
    """The side of `broadcast` for a rank with no GPU, whose presence forces the staged route."""
    yield from routes.exchange_identities(planner, None)
    for start in range(0, len(data), pipeline.CHUNK):
        yield _broadcast_chunk(planner, data[start : start + pipeline.CHUNK], root)


def _broadcast_chunk(planner: Planner, chunk: NDArray, root: int) -> Prepared:
    return prepared.prepare(planner, "broadcast", x=chunk, root=root, out=chunk)
