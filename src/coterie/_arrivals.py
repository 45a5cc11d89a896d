"""What has arrived and is more than the binding can unpack: sparse, from a GPU, or of a library."""

from __future__ import annotations

from typing import Any

from coterie import _cuda, _gpu, _sparse
from coterie._arrays import descriptors
from coterie._arrays.inputs import Kind, NDArray


def unpack(descriptor: bytes, data: NDArray, kind: int | None = None) -> Any:
    """An array or SparseRows: of `kind`, or else of the sender's if this rank can have that."""
    if kind is not None:
        return descriptors.unpack(descriptor, data, Kind(kind))
    if descriptors.is_sparse(descriptor):
        return _sparse.rows.unpack(*_cuda.decode(descriptor), data)
    return _cuda.unpack(descriptor, data)


def take(group: Any, descriptor: bytes, data: NDArray, source: int) -> Any:
    """The same for a message, which may be the offer of an array that is still on its GPU."""
    if descriptors.is_offer(descriptor):
        return _gpu.messages.take_offer(group, descriptor, data, source)
    return unpack(descriptor, data)


def take_bytes(group: Any, descriptor: bytes, offer: NDArray, source: int) -> NDArray:
    """For a receive into host memory whose message is not as long as its descriptor says."""
    if not descriptors.is_offer(descriptor):
        raise ValueError("what arrived is shorter or longer than it says")
    return _gpu.messages.take_offer_to_host(group, descriptor, offer, source)
