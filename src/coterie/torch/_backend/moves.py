"""torch's calls that only move data, as calls of a Group."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from coterie._arrays import checks
from coterie._group import Group
from coterie.torch._backend import signed
from coterie.torch._backend.call import Tensor, TorchCall, fill, require_device, source


def barrier(group: Group, options: Any) -> TorchCall:
    call = TorchCall([])
    call.add(group.barrier)
    return call


def broadcast(group: Group, options: Any, tensor: Tensor) -> TorchCall:
    call, root = TorchCall([tensor]), options.rootRank
    if signed.is_needed(group):
        return signed.broadcast(group, tensor, root)
    x = source(tensor) if root == group.rank else call.target(tensor)
    call.add(group.broadcast, x, root=root, out=x)
    return call


def all_gather(group: Group, options: Any, outputs: list[Tensor], tensor: Tensor) -> TorchCall:
    if signed.is_needed(group):
        _require_outputs(group, outputs)
        return signed.gather(group, outputs, tensor, None)
    call = TorchCall(outputs)
    _add_all_gather(call, group, outputs, tensor)
    return call


def all_gather_coalesced(
    group: Group, options: Any, by_rank: list[list[Tensor]], tensors: list[Tensor]
) -> TorchCall:
    call = TorchCall([each for outputs in by_rank for each in outputs])
    for outputs, tensor in zip(zip(*by_rank, strict=True), tensors, strict=True):
        _add_all_gather(call, group, outputs, tensor)
    return call


def all_gather_singles(
    group: Group, options: Any, outputs: list[Tensor], tensors: list[Tensor]
) -> TorchCall:
    call = TorchCall(outputs)
    for output, tensor in zip(outputs, tensors, strict=True):
        out, x = call.target(output), source(tensor)
        if out.numel() != group.size * x.numel():
            raise ValueError(
                f"the output has {out.numel()} elements, but {group.size} ranks with an input of "
                f"{x.numel()} need {group.size * x.numel()}"
            )
        call.add(group.all_gather, x, out=out)
    return call


def gather(group: Group, options: Any, outputs: list[Tensor], tensor: Tensor) -> TorchCall:
    call, root, x = TorchCall(outputs), options.rootRank, source(tensor)
    if signed.is_needed(group):
        if root == group.rank:
            _require_outputs(group, outputs)
        return signed.gather(group, outputs, tensor, root)
    call.add(group.gather, x, root=root, return_counts=True)
    if root == group.rank:
        _deal_out(call, group, outputs)
    return call


def scatter(group: Group, options: Any, output: Tensor, inputs: list[Tensor]) -> TorchCall:
    call, root = TorchCall([output]), options.rootRank
    out, x, counts = call.target(output), None, None
    if root == group.rank:
        _require_one_each(group, inputs, "the list of inputs")
    if signed.is_needed(group):
        return signed.scatter(group, output, inputs, root)
    if root == group.rank:
        blocks = [source(each) for each in inputs]
        x, counts = torch.cat(blocks), [len(block) for block in blocks]
    call.add(group.scatter, x, root=root, counts=counts, out=out)
    return call


def all_to_all(
    group: Group, options: Any, outputs: list[Tensor], inputs: list[Tensor]
) -> TorchCall:
    _require_one_each(group, inputs, "the list of inputs")
    _require_outputs(group, outputs)
    call, xs = TorchCall(outputs), [source(each) for each in inputs]
    call.add(group.all_to_all, xs)
    call.after_last(lambda pieces: fill(outputs, pieces))
    return call


def all_to_all_single(
    group: Group,
    options: Any,
    output: Tensor,
    tensor: Tensor,
    output_rows: Sequence[int],
    input_rows: Sequence[int],
) -> TorchCall:
    call = TorchCall([output])
    out, x = call.target(output), source(tensor)
    sent = _counts(group, tensor, input_rows, "input")
    expected = _counts(group, output, output_rows, "output")
    # Where all blocks are alike, the length of `out` is check enough, and the call is quicker.
    uneven = len({*sent, *expected}) > 1
    call.add(group.all_to_all, x, counts=sent, out=out, return_counts=uneven)

    def check(result: tuple[Tensor, list[int]]) -> None:
        for rank, (count, room) in enumerate(zip(result[1], expected, strict=True)):
            if count != room:
                raise ValueError(
                    f"rank {rank} sent {count} elements, but output_split_sizes has room for {room}"
                )

    if uneven:
        call.after_last(check)
    return call


def send(group: Group, tensor: Tensor, dst: int, tag: int) -> TorchCall:
    if signed.is_needed(group):
        return signed.send(group, tensor, dst, tag)
    call, x = TorchCall([tensor]), source(tensor)
    call.add(group.send, x, dst, tag=tag)
    return call


def recv(group: Group, tensor: Tensor, src: int | None, tag: int) -> TorchCall:
    if signed.is_needed(group):
        return signed.recv(group, tensor, src, tag)
    call = TorchCall([tensor])
    out = call.target(tensor)
    call.add(group.recv, src, tag=tag, out=out, return_source=src is None)
    return call


def _add_all_gather(
    call: TorchCall, group: Group, outputs: Sequence[Tensor], tensor: Tensor
) -> None:
    x = source(tensor)
    call.add(group.all_gather, x, return_counts=True)
    _deal_out(call, group, outputs)


def _deal_out(call: TorchCall, group: Group, outputs: Sequence[Tensor]) -> None:
    """Have the latest step's joined blocks copied to `outputs`."""
    _require_outputs(group, outputs)
    call.after_last(lambda result: fill(outputs, result[0].split(result[1])))


def _require_outputs(group: Group, outputs: Sequence[Tensor]) -> None:
    _require_one_each(group, outputs, "the list of outputs")
    for each in outputs:
        require_device(each)


def _require_one_each(group: Group, tensors: Sequence[Tensor], what: str) -> None:
    if len(tensors) != group.size:
        raise ValueError(f"{what} has {len(tensors)} tensors, but the group has {group.size} ranks")


def _counts(group: Group, tensor: Tensor, rows: Sequence[int], what: str) -> list[int]:
    """The elements in each rank's block, given the rows in it or else cut evenly."""
    if tensor.ndim == 0:
        raise ValueError(f"all_to_all_single cuts dimension 0, and the {what} has none")
    height, *others = tensor.shape
    if len(rows) == 0:
        if height % group.size:
            raise ValueError(f"{group.size} ranks can't share the {what}'s {height} rows evenly")
        rows = [height // group.size] * group.size
    width = math.prod(others)
    return [count * width for count in checks.counts(rows, group.size, height)]
