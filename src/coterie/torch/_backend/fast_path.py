"""The commonest call, a blocking all_reduce of a plain tensor, with next to no Python code."""

from __future__ import annotations

import datetime
import itertools
from typing import Any

from torch._C._distributed_c10d import AllreduceOptions, ReduceOp

from coterie import _native
from coterie._group import Group
from coterie._native import tensors as native
from coterie.torch._backend.arguments import UNSET
from coterie.torch._backend.call import Tensor


def all_reduce(group: Group, x: Tensor, op: str, *, out: Tensor, timeout: float) -> Any:
    """For a tensor that the binding can't read. A refusal has this function's name."""
    return lambda *_: None


all_reduce_at_once = _native.method(all_reduce, "all_reduce", True, for_torch_backend=True)
"""Reduces `x` into itself. It makes no call, and returns None, unless `x` is a plain tensor."""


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
