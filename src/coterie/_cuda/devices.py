"""What a process has on each GPU, whatever the group: streams for copies, and pinned memory."""

from __future__ import annotations

import collections
import ctypes
import functools
import weakref

import numpy as np

from coterie._arrays.inputs import NDArray
from coterie._cuda.interface import INSTALL, Driver, Nccl, UnavailableError

_LEAST_PINNED = 4096


@functools.cache
def driver() -> Driver:
    """This raises UnavailableError."""
    try:
        from coterie._cuda.driver import Driver
    except ImportError as error:
        raise UnavailableError(f"the cuda extra is missing ({error}): {INSTALL}") from None
    return Driver()


@functools.cache
def nccl() -> Nccl | str:
    """NCCL, or why there is none."""
    try:
        return driver().nccl()
    except UnavailableError as error:
        return str(error)


class Device:
    """Copies to the host and from it have a stream each, so that they overlap.

    All groups can share those, since they never wait for work that some rank has yet to launch.
    """

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.gpu = driver().gpu(ordinal)
        self.down, self.up = self.gpu.new_stream(), self.gpu.new_stream()
        self.proxy = self.gpu.new_stream()  # Used when the caller's stream isn't known.
        self._spare: dict[int, list[int]] = collections.defaultdict(list)

    def pinned(self, size: int) -> NDArray:
        """Pinned bytes from a pool.

        They return to it with the array, so keep that until copies end.

        They are never freed, since that would wait for all work on the GPU.
        """
        room = max(_LEAST_PINNED, 1 << (size - 1).bit_length())
        spare = self._spare[room]
        try:
            address = spare.pop()
        except IndexError:
            address = self.gpu.pin(room)
        memory = (ctypes.c_char * room).from_address(address)
        weakref.finalize(memory, spare.append, address)
        return np.frombuffer(memoryview(memory), np.uint8, size)


device = functools.cache(Device)
