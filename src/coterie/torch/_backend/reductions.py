"""torch's reductions, as calls of a Group."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch.distributed import ReduceOp

from coterie._group import Group
from coterie.torch._backend.call import Tensor, TorchCall, require_device, source
from coterie.torch._shared import has_fractions


def _code(name: str) -> int:
    """A ReduceOp's hash is its kind, and five times as quick to get as its `op`."""
    return int(getattr(ReduceOp, name))


_AVG, _PREMUL_SUM = _code("AVG"), _code("PREMUL_SUM")
_OPS = {_code(name): name.lower() for name in ("SUM", "AVG", "MIN", "MAX", "BAND", "BOR", "BXOR")}
_OPS |= {_code("PRODUCT"): "prod", _PREMUL_SUM: "sum"}


def all_reduce(group: Group, options: Any, tensor: Tensor) -> TorchCall:
    if tensor.is_sparse:
        return _all_reduce_sparse(group, options.reduceOp, tensor)
    call = TorchCall([tensor])
    out = call.target(tensor)
    x, op = _operands(call, group, options.reduceOp, out, out)
    call.add(group.all_reduce, x, op, out=out)
    return call


@functools.cache
def plain_op(code: int, dtype: Any) -> str | None:
    """The Group's op that does all that torch's with this `code` does to `dtype`, if one does."""
    if code == _PREMUL_SUM or dtype is torch.bool:
        return None
    has_fractions = dtype.is_floating_point or dtype.is_complex
    return None if code == _AVG and not has_fractions else _OPS.get(code)


def all_reduce_coalesced(group: Group, options: Any, tensors: list[Tensor]) -> TorchCall:
    call = TorchCall(tensors)
    by_op: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for tensor in tensors:
        out = call.target(tensor)
        x, op = _operands(call, group, options.reduceOp, out, out)
        by_op.setdefault(op, []).append((x, out))
    for op, pairs in by_op.items():
        xs, outs = zip(*pairs, strict=True)
        call.add(group.all_reduce_many, xs, op, out=outs)
        call.after_last(lambda _: None)  # Asking for the result is what unpacks it.
    return call


def reduce(group: Group, options: Any, tensor: Tensor) -> TorchCall:
    call, root = TorchCall([tensor]), options.rootRank
    out = call.target(tensor) if root == group.rank else None
    x, op = _operands(call, group, options.reduceOp, source(tensor) if out is None else out, out)
    call.add(group.reduce, x, op, root=root, out=out)
    return call


def reduce_scatter(group: Group, options: Any, output: Tensor, inputs: list[Tensor]) -> TorchCall:
    call = TorchCall([output])
    blocks = [source(each) for each in inputs]
    counts = [len(block) for block in blocks]
    _add_reduce_scatter(call, group, options.reduceOp, output, torch.cat(blocks), counts)
    return call


def reduce_scatter_singles(
    group: Group, options: Any, outputs: list[Tensor], inputs: list[Tensor]
) -> TorchCall:
    call = TorchCall(outputs)
    for output, whole in zip(outputs, inputs, strict=True):
        if whole.numel() != group.size * output.numel():
            raise ValueError(
                f"the input has {whole.numel()} elements, but {group.size} ranks with an output of "
                f"{output.numel()} need {group.size * output.numel()}"
            )
        _add_reduce_scatter(call, group, options.reduceOp, output, source(whole), None)
    return call


def _add_reduce_scatter(
    call: TorchCall,
    group: Group,
    kind: Any,
    output: Tensor,
    whole: Tensor,
    counts: list[int] | None,
) -> None:
    out = call.target(output)
    x, op = _operands(call, group, kind, whole, out)
    call.add(group.reduce_scatter, x, op, counts=counts, out=out)


def _all_reduce_sparse(group: Group, kind: Any, tensor: Tensor) -> TorchCall:
    """The sparse dimensions count as one, whose entries are the rows."""
    from coterie._sparse.rows import SparseRows

    require_device(tensor)
    call, data = TorchCall([tensor]), tensor.detach()
    values, op = _operands(call, group, kind, data._values(), None)
    if op not in ("sum", "avg") or (op == "sum" and hash(kind) == _AVG):
        raise ValueError(f"a sparse tensor of {data.dtype} can't be reduced with {kind.op}")
    lengths = data.shape[: data.sparse_dim()]
    steps = [math.prod(lengths[axis + 1 :]) for axis in range(len(lengths))]
    strides, bounds = (torch.tensor(each, device=data.device).long() for each in (steps, lengths))
    x = SparseRows((data._indices() * strides[:, None]).sum(0), values, math.prod(lengths))
    call.add(group.all_reduce, x, op)

    def deliver(total: Any) -> None:
        # The tensor gets new memory, which must match it in inference mode.
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            indices = total.rows // strides[:, None] % bounds[:, None]
            tensor.copy_(
                torch.sparse_coo_tensor(
                    indices, total.values, tensor.shape, is_coalesced=True, check_invariants=False
                )
            )

    call.after_last(deliver)
    return call


def _operands(
    call: TorchCall, group: Group, kind: Any, x: Tensor, out: Tensor
) -> tuple[Tensor, str]:
    """What to reduce and with which op, so that `out` ends as torch's `kind` of op leaves it."""
    code = hash(kind)
    if (op := _OPS.get(code)) is None:
        raise ValueError(f"{kind.op} is not a reduction")
    if code == _PREMUL_SUM:
        if not has_fractions(x):
            raise TypeError(f"PREMUL_SUM takes floating-point tensors, not {x.dtype}")
        return (x * torch.as_tensor(kind.factor, dtype=torch.float64).detach().reshape(())), op
    if x.dtype is torch.bool:
        return x, "any" if op == "sum" else op
    if code == _AVG and not has_fractions(x):
        if out is not None:  # First, as another ending may copy it.
            call.endings.insert(0, lambda _: out.div_(group.size, rounding_mode="trunc"))
        return x, "sum"
    return x, op
