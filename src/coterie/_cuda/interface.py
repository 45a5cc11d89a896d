"""All that Coterie asks of CUDA and NCCL. `driver.py` and `nccl.py` provide it.

Streams and addresses are integers. No call but `abort` waits for the GPU, and any thread may make
one. A failure is a CoterieError.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

INSTALL = "pip install '.[cuda]' in a clone of Coterie"


class UnavailableError(Exception):
    """CUDA or NCCL can't be used here. The message says what is missing."""


class ArrayLayout(NamedTuple):
    """Where an array's elements are."""

    address: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # In bytes. None is C order.
    read_only: bool = False
    keep: object = None  # The memory lasts as long as this does.


class Operation(NamedTuple):
    """One of NCCL's calls. `length` is its count, and `rank` is the root or the peer."""

    name: str
    source: int
    target: int
    length: int
    dtype: str = "uint8"
    op: str = "sum"
    rank: int = 0


class Event(Protocol):
    def done(self) -> bool: ...


class Gpu(Protocol):
    @property
    def uuid(self) -> str: ...

    @property
    def name(self) -> str: ...

    def current(self) -> AbstractContextManager[None]:
        """Make it this thread's GPU, for CUDA's runtime too. The end opens no other GPU."""

    def new_stream(self) -> int:
        """One that is ordered by events alone, and not by the default stream."""

    def drop_stream(self, stream: int) -> None: ...

    def is_capturing(self, stream: int) -> bool: ...

    def record(self, stream: int) -> Event: ...

    def wait(self, stream: int, event: Event) -> None:
        """Have the stream's later work wait for `event`."""

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        """Either address may be one from `pin`."""

    def pin(self, size: int) -> int:
        """The address of new pinned host memory, which is never freed."""

    def read_dlpack(self, value: object, stream: int) -> ArrayLayout:
        """This orders `stream` after the work that makes `value`."""


class Communicator(Protocol):
    """One thread at a time may use it."""

    def is_ready(self) -> bool:
        """Whether the last call has taken effect. This raises NCCL's errors, however late."""

    def launch(self, operations: Sequence[Operation], stream: int) -> None:
        """They are in the stream once `is_ready`."""

    def finalize(self) -> None:
        """Deliver what is on its way to other ranks, which is done once `is_ready`."""

    def abort(self) -> None:
        """End its work in the streams, and free it. It may wait for all other work on the GPU."""


class Nccl(Protocol):
    @property
    def version(self) -> int: ...

    def unique_id(self) -> bytes: ...

    def connect(self, gpu: Gpu, size: int, rank: int, unique_id: bytes) -> Communicator: ...


class Driver(Protocol):
    def count(self) -> int: ...

    def gpu(self, ordinal: int) -> Gpu: ...

    def ordinal_of(self, address: int) -> int: ...

    def nccl(self) -> Nccl:
        """This raises UnavailableError."""
