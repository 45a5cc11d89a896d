"""Bytes from GPU to GPU, by either route."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from coterie._arrays.inputs import NDArray
from coterie._calls import prepared
from coterie._calls.prepared import Prepared
from coterie._cuda import pipeline
from coterie._cuda.interface import Operation
from coterie._cuda.places import NOWHERE, Span
from coterie._gpu import routes
from coterie._gpu.passage import Passage
from coterie._gpu.routes import Route
from coterie._plans.planner import Planner
from coterie._rounds import Rounds


def exchange(
    passage: Passage,
    route: Route,
    sent: Mapping[int, Span],
    received: Mapping[int, Span],
    largest: int,
) -> Rounds[None]:
    """The spans are by peer. `largest` is the size of any that one rank sends to another."""
    planner = passage.planner
    if planner.rank in sent:
        passage.copy(received[planner.rank], sent[planner.rank])
    outgoing, incoming = (
        [NOWHERE if r == planner.rank else spans.get(r, NOWHERE) for r in range(planner.size)]
        for spans in (sent, received)
    )
    if not route.reason:
        sends = [Operation("send", at, 0, n, rank=r) for r, (at, n) in enumerate(outgoing)]
        receives = [Operation("recv", 0, at, n, rank=r) for r, (at, n) in enumerate(incoming)]
        yield from passage.launch(route, sends + receives)
        return

    def work(parts: list[Span], given: NDArray, taken: NDArray) -> Prepared:
        blocks = np.split(given, list(itertools.accumulate(part.size for part in parts[:-1])))
        return prepared.to_each(planner, blocks, taken)

    steps = []
    for parts in pipeline.slices(outgoing + incoming, largest, planner.size):
        down, up = parts[: planner.size], parts[planner.size :]
        steps.append(pipeline.Step(down, functools.partial(work, down), up))
    yield from passage.stage(steps)


def all_gather(passage: Passage, route: Route, own: Span, blocks: Sequence[Span]) -> Rounds[None]:
    """`blocks` lie end to end."""
    planner = passage.planner
    if route.reason:

        def work(given: NDArray, taken: NDArray) -> Prepared:
            return prepared.to_all(planner, given, out=taken)

        cuts = pipeline.slices([own, *blocks], max(block.size for block in blocks), planner.size)
        yield from passage.stage([pipeline.Step([part], work, parts) for part, *parts in cuts])
    elif all(block.size == own.size for block in blocks):
        whole = Operation("all_gather", own.address, blocks[0].address, own.size)
        yield from passage.launch(route, [whole])
    else:
        each = [
            Operation("broadcast", own.address if r == planner.rank else at, at, size, rank=r)
            for r, (at, size) in enumerate(blocks)
        ]
        yield from passage.launch(route, each)


def broadcast(passage: Passage, route: Route, span: Span, root: int) -> Rounds[None]:
    """`span` is read on the root, and written elsewhere."""
    if not route.reason:
        whole = Operation("broadcast", span.address, span.address, span.size, rank=root)
        yield from passage.launch(route, [whole])
        return
    planner = passage.planner

    def work(given: NDArray, taken: NDArray) -> Prepared:
        return _broadcast_chunk(planner, given if planner.rank == root else taken, root)

    steps = [
        pipeline.Step(parts, work, []) if planner.rank == root else pipeline.Step([], work, parts)
        for (parts,) in pipeline.chunks([(span,)])
    ]
    yield from passage.stage(steps)


def broadcast_to_host(planner: Planner, data: NDArray, root: int) -> Rounds[None]:
    """The part of a rank with no GPU in a meeting and a `broadcast`, which that makes staged."""
    yield from routes.meet(planner, None, 0, b"")
    for start in range(0, len(data), pipeline.CHUNK):
        yield _broadcast_chunk(planner, data[start : start + pipeline.CHUNK], root)


def _broadcast_chunk(planner: Planner, chunk: NDArray, root: int) -> Prepared:
    return prepared.prepare(planner, "broadcast", x=chunk, root=root, out=chunk)
