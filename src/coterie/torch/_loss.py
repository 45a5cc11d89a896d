"""Cross entropy of logits whose classes are divided among the ranks."""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import Tensor

from coterie._arrays import checks
from coterie._group import Group
from coterie.torch._loss_operators import FIRST, IS_WANTED, LOSSES, SURVEY
from coterie.torch._tracing import Checking, can_stand_alone, collective, is_eager, tensor

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@collective(lambda group, logits, *_, **__: can_stand_alone(logits))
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
    with Checking(group, "vocab_parallel_cross_entropy"):
        _check_tensors(logits, target, weights)
        ignored = checks.integer(ignore_index, "ignore_index")
        summed = checks.flag(sum_labels, "sum_labels")
        smoothing = _checked_smoothing(label_smoothing)
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    several = target.ndim == logits.ndim
    labels = target.long() if several else target.long()[..., None]
    kept = labels != ignored

    is_plain, needs = is_eager(), logits.requires_grad and torch.is_grad_enabled()
    options = f"{several} {reduction} {summed} {torch.is_grad_enabled()}"
    given = (
        logits.detach(),
        labels,
        None if weights is None else weights.detach().reshape(labels.shape),
    )
    top, facts = SURVEY(
        *given, group._key, timeout, options, ignored, smoothing, needs, not is_plain
    )
    # It makes the result require grad where only other ranks' logits do.
    lacks = is_plain and not needs and bool(facts[IS_WANTED])
    stamp = torch.zeros((), device="cpu", requires_grad=True) if lacks else None
    columns = labels - facts[FIRST]
    losses = LOSSES(logits, stamp, group._key, timeout, top, columns, kept, facts, smoothing)[0]
    if weights is not None:
        # Else a label of no weight, such as padding, would turn an infinite loss into NaN.
        factors = torch.where(kept, weights.reshape(labels.shape).to(losses.dtype), 0)
        losses = losses.masked_fill((factors == 0) & losses.isinf(), 0) * factors
    if summed or not several:
        losses, kept = losses.sum(-1), kept.any(-1)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses[kept].mean() if is_plain else losses.sum() / kept.sum()


def _check_tensors(logits: Any, target: Any, weights: Any) -> None:
    given = {"logits": logits, "target": target} | ({} if weights is None else {"weights": weights})
    for name, value in given.items():
        if not tensor(value, name).is_cpu or value.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor on the CPU")
    if logits.dtype not in _FLOATS:
        raise TypeError(f"logits must be floats of 16 to 64 bits, not {logits.dtype}")
    if target.dtype not in _INTEGERS:
        raise TypeError(f"target must hold the numbers of classes, as integers, not {target.dtype}")
    if logits.ndim == 0 or not _has_rows_of(target, logits):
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


def _checked_smoothing(value: Any) -> float:
    if not isinstance(value, (float, numbers.Real)):
        raise TypeError(f"label_smoothing must be a number, not {value!r}")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {value}")
    return float(value)


def _has_rows_of(target: Tensor, logits: Tensor) -> bool:
    rows = logits.shape[:-1]
    return bool(rows == (target.shape[:-1] if target.ndim == logits.ndim else target.shape))
