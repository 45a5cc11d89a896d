"""The calls in which torch moves its pickles, for a job that trusts its network.

torch sends objects as a tensor of sizes and one of bytes, and unpickles what arrives. Such a job's
arrays travel unchecked, so these tensors go as Coterie's own objects, which are signed.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import FrameType

import torch
from torch.distributed import distributed_c10d

from coterie._group import Group
from coterie.torch._backend.call import Tensor, TorchCall, fill, source

_DEEPEST = 12  # Frames between here and torch's function.


def is_needed(group: Group) -> bool:
    """Only its caller tells one of these calls from any other."""
    if not group._directory.signing_key:
        return False
    frame: FrameType | None = sys._getframe()
    for _ in range(_DEEPEST):
        if frame is None or (frame := frame.f_back) is None:
            break
        if "_object" in frame.f_code.co_name and frame.f_globals is vars(distributed_c10d):
            return True
    return False


def broadcast(group: Group, tensor: Tensor, root: int) -> TorchCall:
    call = TorchCall([tensor])
    call.add(group.broadcast_object, _Bytes(tensor) if root == group.rank else None, root=root)
    if root != group.rank:
        call.after_last(lambda arrived: fill([tensor], [arrived]))
    return call


def gather(group: Group, outputs: Sequence[Tensor], tensor: Tensor, root: int | None) -> TorchCall:
    call = TorchCall(list(outputs))
    if root is None:
        call.add(group.all_gather_object, _Bytes(tensor))
    else:
        call.add(group.gather_object, _Bytes(tensor), root=root)
    if root in (None, group.rank):
        call.after_last(lambda arrived: fill(outputs, arrived))
    return call


def scatter(group: Group, output: Tensor, inputs: Sequence[Tensor], root: int) -> TorchCall:
    call = TorchCall([output])
    call.add(group.scatter_object, list(map(_Bytes, inputs)) or None, root=root)
    call.after_last(lambda arrived: fill([output], [arrived]))
    return call


def send(group: Group, tensor: Tensor, dst: int, tag: int) -> TorchCall:
    call = TorchCall([tensor])
    call.add(group.send_object, _Bytes(tensor), dst, tag=tag)
    return call


def recv(group: Group, tensor: Tensor, src: int | None, tag: int) -> TorchCall:
    call = TorchCall([tensor])
    call.add(group.recv_object, src, tag=tag, return_source=src is None)
    call.after_last(lambda arrived: fill([tensor], [arrived[0] if src is None else arrived]))
    return call


class _Bytes:
    """Is read when its call's turn has come, and arrives as a flat tensor on the CPU."""

    def __init__(self, tensor: Tensor) -> None:
        self._elements = source(tensor)

    def __reduce__(self) -> tuple[object, ...]:
        return torch.from_numpy, (self._elements.cpu().numpy(),)
