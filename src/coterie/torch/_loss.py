"""Cross entropy of logits whose classes are divided among the ranks.

With a row's largest logit m and Z = sum(exp(x - m)), the loss of label t is
log Z - (1 - smoothing) (x[t] - m) - smoothing mean(x - m). One all_reduce finds m, and a second
adds up the three other parts. The backward pass needs none.
"""

from __future__ import annotations

import math
import numbers
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from coterie._arrays import checks
from coterie._errors import MismatchError, name_ranks
from coterie._group import Group
from coterie.torch._graph import anchor, checking, tensor, uncompiled
from coterie.torch._reductions import all_reduce, copy_to

_BLOCK = 1 << 17  # Elements. A temporary of this size stays in the cache.
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class _Split(NamedTuple):
    group: Group
    timeout: float | None
    classes: int
    smoothing: float


@uncompiled
def vocab_parallel_cross_entropy(
    group: Group,
    logits: Tensor,
    target: Tensor,
    *,
    weights: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    sum_labels: bool = True,
    timeout: float | None = None,
) -> Tensor:
    """The cross entropy of the ranks' `logits`, joined along the last axis in rank order.

    `target` has a label for each row, or several along a last axis, and `weights` has its shape.
    Both are the same on all ranks. A row's weighted losses are added up, unless `sum_labels` is
    False. "mean" divides by the number of such rows, or labels, that are not ignored.

    All ranks get the same loss and call `backward` on it, and each gets its part of the gradient.
    """
    with checking(group, "vocab_parallel_cross_entropy"):
        _check_tensors(logits, target, weights)
        ignored = checks.integer(ignore_index, "ignore_index")
        summed = checks.flag(sum_labels, "sum_labels")
        smoothing = _checked_smoothing(label_smoothing)
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    several = target.ndim == logits.ndim
    labels = target.long() if several else target.long()[..., None]
    kept = labels != ignored

    options = (tuple(target.shape), ignored, smoothing, reduction, summed, torch.is_grad_enabled())
    top, widths, wanted = _survey(group, logits, _checksum(options, labels, weights), timeout)
    classes = sum(widths)
    wrong = kept & ((labels < 0) | (labels >= classes))
    if wrong.any():
        raise ValueError(
            f"target has the label {int(labels[wrong][0])}, but the ranks' logits have {classes} "
            f"classes and ignore_index is {ignored}"
        )

    split = _Split(group, timeout, classes, smoothing)
    columns = labels - sum(widths[: group.rank])
    lacking = wanted and not logits.requires_grad
    losses = _Losses.apply(logits, top, columns, kept, split, anchor(lacking))
    if weights is not None:
        # Else a label of no weight, such as padding, would turn an infinite loss into NaN.
        factors = torch.where(kept, weights.reshape(labels.shape).to(losses.dtype), 0)
        losses = losses.masked_fill((factors == 0) & losses.isinf(), 0) * factors
    if summed or not several:
        losses, kept = losses.sum(-1), kept.any(-1)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses[kept].mean()


def _check_tensors(logits: Any, target: Any, weights: Any) -> None:
    given = {"logits": logits, "target": target} | ({} if weights is None else {"weights": weights})
    for name, value in given.items():
        if not tensor(value, name).is_cpu or value.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor on the CPU")
    if logits.dtype not in _FLOATS:
        raise TypeError(f"logits must be floats of 16 to 64 bits, not {logits.dtype}")
    if target.dtype not in _INTEGERS:
        raise TypeError(f"target must hold the numbers of classes, as integers, not {target.dtype}")
    if logits.ndim == 0 or logits.shape[:-1] not in (target.shape, target.shape[:-1]):
        raise ValueError(
            f"logits has shape {list(logits.shape)} and target {list(target.shape)}. They must be "
            "[..., this rank's classes] and either [...] or [..., labels]"
        )
    if weights is not None and weights.is_complex():
        raise TypeError(f"weights must be real, not {weights.dtype}")
    if weights is not None and weights.shape != target.shape:
        raise ValueError(
            f"weights has shape {list(weights.shape)}, but needs an entry for each label of "
            f"target, which has {list(target.shape)}. For weights of classes, pass weights[target]"
        )


def _checked_smoothing(value: object) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"label_smoothing must be a number, not {value!r}")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {value}")
    return float(value)


def _checksum(options: object, labels: Tensor, weights: Tensor | None) -> int:
    checksum = zlib.crc32(repr(options).encode())
    for values in [labels] if weights is None else [labels, weights.detach().double()]:
        checksum = zlib.crc32(values.clone().numpy().tobytes(), checksum)
    return checksum


def _survey(
    group: Group, logits: Tensor, checksum: int, timeout: float | None
) -> tuple[Tensor, list[int], bool]:
    """Each row's largest logit, each rank's number of classes, and whether any needs a gradient."""
    *rows, width = logits.shape
    facts = np.zeros((3, group.size))
    facts[:, group.rank] = width, checksum, logits.requires_grad
    top = logits.detach().amax(-1) if width else logits.new_full(rows, -math.inf)
    message = torch.cat([torch.from_numpy(facts).flatten(), top.double().flatten()])
    group.all_reduce(message, "max", out=message, timeout=timeout)
    widths, checksums, needs = message[: facts.size].long().view(3, -1).tolist()
    if differing := [rank for rank, each in enumerate(checksums) if each != checksums[0]]:
        raise MismatchError(
            f"vocab_parallel_cross_entropy got another target, weights, options or grad mode on "
            f"{name_ranks(differing)} than on rank 0. Only the logits may differ between ranks.",
            {
                rank: f"vocab_parallel_cross_entropy(arguments with checksum {checksums[rank]:08x})"
                for rank in [0, *differing]
            },
        )
    dtype = torch.promote_types(logits.dtype, torch.float32)
    return message[facts.size :].to(dtype).view(*rows, 1), widths, any(needs)


class _Losses(torch.autograd.Function):  # type: ignore[misc]
    """The loss of each label. `columns` counts from this rank's first class."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, top: Tensor, columns: Tensor, kept: Tensor, split: _Split, _: Any
    ) -> Tensor:
        width = logits.shape[-1]
        mine = kept & (columns >= 0) & (columns < width)
        columns = torch.where(mine, columns, 0)
        parts = top.new_zeros(*logits.shape[:-1], 2 + columns.shape[-1])
        total, mean, picked = parts[..., 0:1], parts[..., 1:2], parts[..., 2:]
        if width:
            picked.copy_(torch.where(mine, logits.gather(-1, columns) - top, 0))
        for block in _blocks(logits.shape):
            shifted = logits[block] - top[block]
            if split.smoothing:
                mean[block] = shifted.sum(-1, keepdim=True) / split.classes
            total[block] = shifted.exp_().sum(-1, keepdim=True)
        split.group.all_reduce(parts, out=parts, timeout=split.timeout)

        ctx.split = split
        ctx.save_for_backward(logits, top, total, columns, mine, kept)
        losses = total.log() - (1 - split.smoothing) * picked - split.smoothing * mean
        return torch.where(kept, losses, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        logits, top, total, columns, mine, kept = ctx.saved_tensors
        group, timeout, classes, smoothing = ctx.split
        idle = ~kept.any(-1, keepdim=True)  # Such rows may hold anything, even NaN.
        gradient = torch.where(kept, copy_to(group, gradient, timeout=timeout), 0)
        weight = gradient.sum(-1, keepdim=True)
        hits = torch.where(mine, gradient * (smoothing - 1), 0)
        floor = weight * (smoothing / max(classes, 1))

        if torch.is_grad_enabled():  # The same as below, in steps that can be differentiated.
            powers = (logits - top).masked_fill(idle, 0).exp()
            total = all_reduce(group, powers.sum(-1, keepdim=True), timeout=timeout)
            result = powers * (weight / total) - floor
            if logits.shape[-1]:
                result = result.scatter_add(-1, columns, hits)
            return result.to(logits.dtype), None, None, None, None, None

        result, scale = torch.empty_like(logits), weight / total
        for block in _blocks(logits.shape):
            values = (logits[block] - top[block]).exp_().mul_(scale[block])
            if smoothing:
                values -= floor[block]
            result[block] = values.scatter_add_(-1, columns[block], hits[block])
        result[idle[..., 0]] = 0
        return result, None, None, None, None, None


def _blocks(shape: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    """Indices of whole rows, about _BLOCK elements at a time. A reshape might copy the logits."""
    if 0 in shape:
        return
    inner = math.prod(shape[1:])
    if len(shape) == 1:
        yield ()
    elif inner <= _BLOCK:
        step = _BLOCK // inner
        yield from ((slice(start, start + step),) for start in range(0, shape[0], step))
    else:
        yield from ((i, *rest) for i in range(shape[0]) for rest in _blocks(shape[1:]))
