"""The operators of the cross entropy of logits whose classes are divided among the ranks.

With a row's largest logit m and Z = sum(exp(x - m)), the loss of label t is
log Z - (1 - smoothing) (x[t] - m) - smoothing mean(x - m). One all_reduce finds m, and a second
adds up the three other parts. The backward pass needs none.

What is learnt of the other ranks stays in a tensor, `facts`, so their widths needn't be in a graph.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coterie._errors import MismatchError, name_ranks
from coterie._group import Group
from coterie.torch._graph import Derivatives, differentiate, gradients_differ
from coterie.torch._library import define, shaped
from coterie.torch._reductions import COMMON, Timeout, all_reduce, handed_on, reduce_from

# The facts: this rank's first class, the number of classes, and whether any rank needs a gradient.
FIRST, CLASSES, IS_WANTED = range(3)

_NAME = "vocab_parallel_cross_entropy"
_BLOCK = 1 << 17  # Elements. A temporary of this size stays in the cache.


def _survey(
    logits: Tensor, labels: Tensor, weights: Any, group: Group, timeout: Timeout, *rest: Any
) -> tuple[Tensor, Tensor]:
    """Each row's largest logit, and the facts. See `_agree` in _graph.py for `is_fixed`."""
    options, ignored, smoothing, needs, is_fixed = rest
    *rows, width = logits.shape
    own = np.zeros((3, group.size))
    checksum = _checksum((labels.shape, options, ignored, smoothing), labels, weights)
    own[:, group.rank] = width, checksum, 1 if needs else 2 * is_fixed
    top = logits.amax(-1) if width else logits.new_full(rows, -math.inf)
    message = torch.cat([torch.from_numpy(own).flatten(), top.double().flatten()])
    group.all_reduce(message, "max", out=message, timeout=timeout)
    widths, checksums, stances = message[: own.size].long().view(3, -1).tolist()
    if differing := [rank for rank, each in enumerate(checksums) if each != checksums[0]]:
        raise MismatchError(
            f"{_NAME} got another target, weights, options or grad mode on "
            f"{name_ranks(differing)} than on rank 0. Only the logits may differ between ranks.",
            {r: f"{_NAME}(arguments with checksum {checksums[r]:08x})" for r in [0, *differing]},
        )
    if {1, 2} <= set(stances):
        raise gradients_differ(group, _NAME, needs, timeout)
    classes = sum(widths)
    wrong = (labels != ignored) & ((labels < 0) | (labels >= classes))
    if wrong.any():
        raise ValueError(
            f"target has the label {int(labels[wrong][0])}, but the ranks' logits have {classes} "
            f"classes and ignore_index is {ignored}"
        )
    top = message[own.size :].to(_wide(logits), copy=True).view(*rows, 1)
    return top, torch.tensor([sum(widths[: group.rank]), classes, 1 in stances], device="cpu")


def _wide(logits: Tensor) -> Any:
    return torch.promote_types(logits.dtype, torch.float32)


def _checksum(options: object, labels: Tensor, weights: Tensor | None) -> int:
    checksum = zlib.crc32(repr(options).encode())
    for values in [labels] if weights is None else [labels, weights.double()]:
        checksum = zlib.crc32(values.clone().numpy().tobytes(), checksum)
    return checksum


SURVEY = define(
    "cross_entropy_survey(Tensor logits, Tensor labels, Tensor? weights, str group, "
    "float? timeout, str options, int ignore_index, float smoothing, bool needs_gradient, "
    "bool is_fixed) -> (Tensor, Tensor)",
    _survey,
    lambda logits, *_: (
        shaped(logits, (-1, 1)).to(_wide(logits)),
        logits.new_empty(3, dtype=torch.int64),
    ),
    batch_axis=0,
    never_batched=[1],
)


def _own(logits: Tensor, columns: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """Which labels are among this rank's classes, and columns that can all be looked up."""
    mine = kept & (columns >= 0) & (columns < logits.shape[-1])
    return mine, torch.where(mine, columns, 0)


def _losses(
    logits: Tensor, _: Any, group: Group, timeout: Timeout, *rest: Any
) -> tuple[Tensor, Tensor]:
    """The loss of each label, and each row's Z. `columns` counts from this rank's first class."""
    top, columns, kept, facts, smoothing = rest
    mine, columns = _own(logits, columns, kept)
    parts = top.new_zeros(*logits.shape[:-1], 2 + columns.shape[-1])
    total, mean, picked = parts[..., 0:1], parts[..., 1:2], parts[..., 2:]
    if logits.shape[-1]:
        picked.copy_(torch.where(mine, logits.gather(-1, columns) - top, 0))
    for block in _blocks(logits.shape):
        shifted = logits[block] - top[block]
        if smoothing:
            mean[block] = shifted.sum(-1, keepdim=True) / int(facts[CLASSES])
        total[block] = shifted.exp_().sum(-1, keepdim=True)
    group.all_reduce(parts, out=parts, timeout=timeout)
    losses = total.log() - (1 - smoothing) * picked - smoothing * mean
    return torch.where(kept, losses, 0).contiguous(), shaped(total).copy_(total)


def _of_losses(group: Group, timeout: Timeout, logits: Tensor, y: Any, *rest: Any) -> Derivatives:
    *given, smoothing = rest

    def softmax(logits: Tensor, top: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        """Its numerators and Z, in steps that can be differentiated."""
        idle = ~kept.any(-1, keepdim=True)  # Such rows may hold anything, even NaN.
        powers = (logits - top).masked_fill(idle, 0).exp()
        return powers, all_reduce(group, powers.sum(-1, keepdim=True), timeout=timeout)

    def backward(logits: Tensor, total: Tensor, *others: Any) -> Tensor:
        top, columns, kept, facts, gradient, _ = others
        gradient = torch.where(kept, handed_on(group, gradient, timeout), 0)
        if not torch.is_grad_enabled():
            return _GRADIENT(
                logits, total, top, columns, kept, facts, gradient, group._key, smoothing
            )
        mine, columns = _own(logits, columns, kept)
        powers, total = softmax(logits, top, kept)
        weight = gradient.sum(-1, keepdim=True)
        result = powers * (weight / total) - weight * _uniform(facts, smoothing)
        if logits.shape[-1]:
            result = result.scatter_add(
                -1, columns, torch.where(mine, gradient * (smoothing - 1), 0)
            )
        return result.to(logits.dtype)

    def jvp(logits: Tensor, total: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        top, columns, kept, facts, tangent = others
        mine, columns = _own(logits, columns, kept)
        powers, whole = softmax(logits, top, kept)
        tangent = tangent.to(top.dtype)
        part = (tangent * (powers / whole - _uniform(facts, smoothing))).sum(-1, keepdim=True)
        picked = tangent.gather(-1, columns) if logits.shape[-1] else 0 * columns
        part = part + torch.where(mine, picked * (smoothing - 1), 0)
        change = reduce_from(group, torch.where(kept, part, 0), timeout=timeout)
        return change, torch.zeros_like(total)

    return Derivatives(backward, jvp, (logits, y[1].detach(), *given), has_local_backward=True)


def _uniform(facts: Tensor, smoothing: float) -> Tensor:
    """The share of a label that smoothing gives each class."""
    return torch.full_like(facts[CLASSES], smoothing, dtype=torch.float64) / facts[CLASSES].clamp(1)


LOSSES = define(
    f"cross_entropy(Tensor logits, {COMMON}, Tensor top, Tensor columns, Tensor kept, "
    "Tensor facts, float smoothing) -> (Tensor, Tensor)",
    _losses,
    lambda logits, _, __, ___, top, columns, *rest: (top.new_empty(columns.shape), shaped(top)),
    batch_axis=0,
)
differentiate(LOSSES, _of_losses)


def _gradient(logits: Tensor, total: Tensor, *rest: Any) -> Tensor:
    """As in `backward`, with no other allocation of the logits' size."""
    top, columns, kept, facts, gradient, _, smoothing = rest
    mine, columns = _own(logits, columns, kept)
    weight = gradient.sum(-1, keepdim=True)
    hits = torch.where(mine, gradient * (smoothing - 1), 0)
    floor = weight * (smoothing / max(int(facts[CLASSES]), 1))
    result, scale = shaped(logits), weight / total
    for block in _blocks(logits.shape):
        values = (logits[block] - top[block]).exp_().mul_(scale[block])
        if smoothing:
            values -= floor[block]
        result[block] = values.scatter_add_(-1, columns[block], hits[block])
    result[~kept.any(-1)] = 0
    return result


_GRADIENT = define(
    "cross_entropy_gradient(Tensor logits, Tensor total, Tensor top, Tensor columns, Tensor kept, "
    "Tensor facts, Tensor gradient, str group, float smoothing) -> Tensor",
    _gradient,
    lambda logits, *_: shaped(logits),
    batch_axis=0,
)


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
