"""The commonest call, a blocking all_reduce of a plain tensor, with next to no Python code."""

from __future__ import annotations

import datetime
import itertools
from typing import Any

import torch
from torch._C._distributed_c10d import AllreduceOptions, ReduceOp

from coterie import _native
from coterie._calls import reductions
from coterie._group import Group
from coterie._native import tensors as native
from coterie.torch._backend.arguments import UNSET
from coterie.torch._backend.call import Tensor, source
from coterie.torch._backend.reductions import plain_op


def all_reduce(group: Group, x: Tensor, code: int, *, out: Tensor, timeout: float) -> Any:
    """Prepares the native method. Should it raise, the other ranks are told its name."""
    if (
        type(x) in (torch.Tensor, torch.nn.Parameter)
        and (x.is_cpu and x.layout is torch.strided and x.is_contiguous())
        and (op := plain_op(code, x))
    ):
        flat = source(x)
        return reductions.all_reduce(group._planner, flat, op, flat)
    return lambda *_: None


all_reduce_at_once = native.ignore_autograd(_native.method(all_reduce, True, None))
"""Reduces `x` into itself by torch's op with this `code`, in no Python code when it is repeated.

It makes no call, and returns None, unless one call of a Group is all that this takes.
"""


def _ask_blocking_op(options: Any, /) -> int | None:
    return None if options.asyncOp or options.timeout != UNSET else hash(options.reduceOp)


def _can_read_options() -> bool:
    """Whether this torch keeps them in memory as the core expects."""
    if type(AllreduceOptions).__name__ != "pybind11_type":
        return False
    ops: list[Any] = [ReduceOp.SUM, ReduceOp.AVG, ReduceOp.MAX, ReduceOp.BXOR]
    timeouts = [UNSET, datetime.timedelta(0), datetime.timedelta(days=99)]
    for case in itertools.product(ops, timeouts, [False, True]):
        options = AllreduceOptions()
        options.reduceOp, options.timeout, options.asyncOp = case
        if native.read_blocking_op(options) != _ask_blocking_op(options):
            return False
    return True


blocking_op = native.read_blocking_op if _can_read_options() else _ask_blocking_op
"""The code of the op in some AllreduceOptions, or None if they are asynchronous or have a timeout.

Asking for the three fields through torch's bindings would be a sixth of a small call's time.
"""
