"""RDMA, through libibverbs."""

from collections.abc import Sequence

BUILT: bool
LARGEST_RING: int

class Error(Exception): ...

class Reach:
    """What has come of trying RDMA with each rank."""

    def of(self, rank: int, /) -> tuple[bool, bool, str]:
        """Whether it is tried, whether a connection has it, and why the latest without has not."""

class Fabric:
    """A rank's use of RDMA in one world. A new one uses none."""

    def offer(self, ranks: Sequence[bool], required: bool, /) -> Reach:
        """Say with which ranks to try it, and whether one that it can't reach is an error."""
    def drop(self) -> None:
        """Let go of the device, which a world that was opened with it still holds."""

def open(device: str, port: int, gid: int, ring: int, timeout: float, /) -> Fabric:
    """Open a port, and write through it to a ring of that many bytes. Raises Error.

    `timeout` is the world's, within which a connection gets RDMA or gives up on it.
    """
