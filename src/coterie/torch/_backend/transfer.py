"""The steps of a call on sparse tensors or on a GPU, as calls of a Group.

native/torch has checked the tensors, made them contiguous, and set the GPU's stream.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coterie._errors import DeadlineError
from coterie._group import Group
from coterie._work import wait_for_calls


class Step(NamedTuple):
    """As in native/torch/call.hpp."""

    kind: str
    op: str
    peer: int
    tag: int
    x: Tensor | None
    out: Tensor | None
    xs: list[Tensor]
    outs: list[Tensor]
    counts: list[int]
    out_counts: list[int]


class _Call(NamedTuple):
    make: Callable[..., Any]  # It still lacks `timeout` and `async_op`.
    deliver: Callable[[Any], int | None] = lambda _: None  # It gives a message's sender.


class Transfer:
    """Its methods are those of native/torch/transfer.hpp."""

    def __init__(self, group: Group, steps: list[Step]) -> None:
        self._group, self._kind = group, steps[0].kind
        self._calls = [_call_for(group, step) for step in steps]
        self._outcomes: list[Any] = []  # For each call its Work, its result, or its error.
        self._works: list[Any] = []
        self._timeout = self._deadline = math.inf
        self._error: Exception | None = None

    def start(self, timeout: float, blocks: bool) -> None:
        self._outcomes, self._works = [], []
        for call in self._calls:
            try:
                outcome = call.make(timeout=timeout, async_op=not blocks)
            except Exception as error:
                if self._group._break_if_interrupted(self._kind, error):
                    raise
                self._error = self._error or error
            else:
                (self._outcomes if blocks else self._works).append(outcome)

    def is_done(self) -> bool:
        return self._error is not None or all(work.done() for work in self._works)

    def wait(self, seconds: float) -> bool:
        if seconds == self._deadline == math.inf:
            return all(work._drive(math.inf) for work in self._works)
        if wait_for_calls(self.is_done, time.monotonic() + min(seconds, self._left()), self._works):
            return True
        if self._left() <= 0 and self.withdraw():
            self._error = DeadlineError(f"{self._kind} timed out after {self._timeout:g} s")
        return self.is_done()

    def limit(self, seconds: float) -> None:
        self._timeout, self._deadline = seconds, time.monotonic() + seconds

    def withdraw(self) -> bool:
        self._deadline = math.inf
        if self._kind in ("send", "recv"):
            return all(work._withdraw() for work in self._works)
        self._group._break_off(f"{self._kind}(...)")
        return False

    def finish(self) -> int | None:
        if self._error is not None:
            raise self._error
        results = self._outcomes + [work.wait() for work in self._works]
        senders = [call.deliver(result) for call, result in zip(self._calls, results, strict=True)]
        return senders[0]

    def _left(self) -> float:
        return self._deadline - time.monotonic()


def _call_for(group: Group, step: Step) -> _Call:
    if step.x is not None and step.x.is_sparse:
        return _all_reduce_sparse(group, step)
    make = functools.partial(functools.partial, getattr(group, step.kind))
    x, out = _flat(step.x), _flat(step.out)
    xs, outs = list(map(_flat, step.xs)), list(map(_flat, step.outs))
    root = {"root": step.peer} if step.kind in ("reduce", "broadcast", "gather", "scatter") else {}
    counts = step.counts or [len(block) for block in xs] or None

    def check_counts(result: tuple[Tensor, list[int]]) -> None:
        _require_lengths(result[1] or [], step.out_counts)

    match step.kind:
        case "all_reduce" | "reduce":
            return _Call(make(x, step.op, out=out, **root))
        case "all_reduce_many":
            return _Call(make(xs, step.op, out=outs))
        case "reduce_scatter":
            return _Call(make(torch.cat(xs) if xs else x, step.op, counts=counts, out=out))
        case "broadcast":
            return _Call(make(x, out=out, **root))
        case "scatter":
            return _Call(make(torch.cat(xs) if xs else None, counts=counts, out=out, **root))
        case "all_gather" | "gather" if outs:
            call = make(x, return_counts=True, **root)
            return _Call(call, lambda result: _fill(outs, result[0].split(result[1])))
        case "all_gather" | "gather":
            return _Call(make(x, out=out, return_counts=True, **root), check_counts)
        case "all_to_all" if xs:
            return _Call(make(xs), lambda blocks: _fill(outs, blocks))
        case "all_to_all":
            return _Call(make(x, counts=counts, out=out, return_counts=True), check_counts)
        case "send":
            return _Call(make(x, step.peer, tag=step.tag))
        case _:
            source = None if step.peer < 0 else step.peer
            call = make(source, tag=step.tag, out=out, return_source=True)
            return _Call(call, lambda result: int(result[1]))


def _flat(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.data.view(-1)


def _require_lengths(sent: list[int], rooms: list[int]) -> None:
    for rank, (length, room) in enumerate(zip(sent, rooms, strict=True)):
        if length != room:
            raise ValueError(
                f"rank {rank} sent a block of length {length}, but the output has room for {room}"
            )


def _fill(outs: list[Tensor], blocks: list[Tensor]) -> None:
    _require_lengths(list(map(len, blocks)), list(map(len, outs)))
    for rank, (out, block) in enumerate(zip(outs, blocks, strict=True)):
        if block.dtype != out.dtype:
            raise ValueError(f"rank {rank} sent {block.dtype}, but the output is of {out.dtype}")
        # torch would write to a storage that has been freed since the call began.
        if (out.storage_offset() + len(out)) * out.itemsize <= out.untyped_storage().nbytes():
            out.copy_(block)


def _all_reduce_sparse(group: Group, step: Step) -> _Call:
    """The sparse dimensions count as one, whose entries are the rows."""
    from coterie._sparse.rows import SparseRows

    assert step.x is not None and step.out is not None
    data, out = step.x.detach(), step.out
    lengths = data.shape[: data.sparse_dim()]
    steps = [math.prod(lengths[axis + 1 :]) for axis in range(len(lengths))]
    strides, bounds = (torch.tensor(each, device=data.device).long() for each in (steps, lengths))
    x = SparseRows((data._indices() * strides[:, None]).sum(0), data._values(), math.prod(lengths))

    def deliver(total: Any) -> None:
        # The tensor gets new memory, which must match it in inference mode.
        with torch.inference_mode(out.is_inference()), torch.no_grad():
            indices = total.rows // strides[:, None] % bounds[:, None]
            out.copy_(
                torch.sparse_coo_tensor(
                    indices, total.values, out.shape, is_coalesced=True, check_invariants=False
                )
            )

    return _Call(functools.partial(group.all_reduce, x, step.op), deliver)
