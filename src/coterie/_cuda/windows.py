"""Device arrays as the local side of a window's transfers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from coterie._arrays.inputs import NDArray
from coterie._calls.rounds import run_alone
from coterie._cuda import host_copies
from coterie._cuda.location import GpuLocation, MemorySpan


class HostCopy:
    """Blocks of a device array, end to end in host memory. Only they are ever copied."""

    def __init__(self, value: object, what: str, writing: bool, in_place: bool) -> None:
        self._value, self._what, self.writing = value, what, writing
        self._place = GpuLocation.of(value, what)
        self._array = self._place.read(value, what, writing)
        self.spec = self._array.spec
        if not writing and not in_place:
            self._array = self._place.dense(self._array)
        if not self._array.is_dense:
            raise ValueError(f"{what} must be contiguous, since it is used in place")
        self._pairs: list[tuple[MemorySpan, NDArray]] = []

    def select(self, offsets: NDArray, lengths: NDArray) -> tuple[NDArray, NDArray]:
        """The host's array, and the offsets of the blocks in that."""
        itemsize = self.spec.dtype.itemsize
        count = self.spec.nbytes // itemsize
        blocks = list(zip(offsets.tolist(), lengths.tolist(), strict=True))
        for i, (offset, length) in enumerate(blocks):
            if offset < 0 or length < 0 or offset + length > count:
                raise ValueError(
                    f"block {i} has {length} elements from {offset}, but {self._what} has {count}"
                )
        starts = np.cumsum(lengths) - lengths
        data = np.empty(int(lengths.sum()), self.spec.dtype)
        self._pairs = [
            (
                self._array.span.part(offset * itemsize, length * itemsize),
                data[at : at + length].view(np.uint8),
            )
            for (offset, length), at in zip(blocks, starts.tolist(), strict=True)
        ]
        return data, starts

    def whole(self) -> NDArray:
        count = self.spec.nbytes // self.spec.dtype.itemsize
        return self.select(np.zeros(1, np.int64), np.array([count]))[0]

    def load(self) -> None:
        """Before the transfers, on the thread that starts them."""
        self._place = GpuLocation.of(self._value, self._what)
        self._place.read(self._value, self._what, self.writing)  # It orders the streams.
        if not self.writing:
            run_alone(host_copies.copying(self._place, self._array, self._pairs, down=True))

    def store(self) -> None:
        if self.writing:
            run_alone(host_copies.copying(self._place, self._array, self._pairs, down=False))


def begin(copies: Sequence[HostCopy], finish: Callable[[], Any] | None) -> Callable[[], Any]:
    """Download a batch's inputs, and return the function that uploads its results."""
    _refuse_relays(copies)
    for copy in copies:
        copy.load()

    def end() -> Any:
        for copy in copies:
            copy.store()
        return None if finish is None else finish()

    return end


def _refuse_relays(copies: Sequence[HostCopy]) -> None:
    """What a batch gets reaches the GPU only at its end, too late for it to be put again."""
    spans = sorted((span, each.writing) for each in copies for span, _ in each._pairs if span.size)
    ends = {False: 0, True: 0}
    for (address, size), writing in spans:
        if address < ends[not writing]:
            raise ValueError(
                "this batch both reads and writes the same memory on a GPU; make it two batches"
            )
        ends[writing] = max(ends[writing], address + size)
