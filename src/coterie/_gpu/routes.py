"""How a group's ranks agree on NCCL or staging.

Every call begins with a round on the host, in which each rank names its GPU and its NCCL. That
checks the call's signature too. All ranks see the same identities, and so choose alike.
"""

from __future__ import annotations

import contextlib
import math
import os
import struct
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from coterie._bootstrap.network_options import HOW_TO_TRUST
from coterie._calls import prepared
from coterie._calls.rounds import Pause, Rounds
from coterie._cuda import devices
from coterie._cuda.interface import Communicator, Event, Gpu, Operation
from coterie._errors import CoterieError, name_ranks
from coterie._plans.planner import Planner
from coterie._runtime.protocol import GroupLike
from coterie._system.log import logger

ABORT_DELAY = 1.0
"""No rank aborts NCCL's work sooner than this many seconds after it launched that.

An aborted kernel stops waiting for its input, and passes on whatever its buffers hold. So the work
of other ranks can end with wrong values and no error, before the news of the failure reaches them.
Work that ends within this time is known to be right, with no further word from any rank.
"""

_IDENTITY = struct.Struct("<32sq")  # A GPU's UUID and NCCL's version. Zeros for what is missing.
_HEAD = struct.Struct(f"<{_IDENTITY.size}sqQ")
_BETWEEN_REPORTS = 0.02
_LONGEST_FAREWELL = 1.0


class Header(NamedTuple):
    """What a rank tells another in a call whose sizes only the senders know."""

    identity: bytes
    largest: int  # Of the blocks that this rank sends to others, in bytes.
    edges: int  # In an `exchange`, the XOR of the hashes of its edges.
    descriptor: bytes  # Of the block for the header's reader, if there is one.


class Route:
    """A communicator with its stream, or else the reason why calls are staged."""

    def __init__(self, reason: str | None, gpu: Gpu | None = None) -> None:
        self.reason = reason
        self._gpu = gpu
        self.stream = 0 if gpu is None else gpu.new_stream()
        self.communicator: Communicator | None = None
        self.aborted = False
        self.last: Event | None = None  # Behind the work that was aborted.
        self._launched_at = -math.inf
        self._is_freed = gpu is None
        self._lock, self._pid = threading.RLock(), os.getpid()

    def is_ready(self) -> bool:
        with self._lock:
            return self._live().is_ready()

    def launch(self, operations: Sequence[Operation], after: Event) -> None:
        with self._lock:
            communicator = self._live()
            assert self._gpu is not None
            self._gpu.wait(self.stream, after)
            self._launched_at = time.monotonic()
            communicator.launch(operations, self.stream)

    def mark(self) -> Event:
        """An event after all that was launched."""
        with self._lock:
            self._live()
            assert self._gpu is not None
            return self._gpu.record(self.stream)

    def leave(self) -> None:
        """Finalize the communicator, so that what this rank sent is delivered, and then free it."""
        deadline = time.monotonic() + _LONGEST_FAREWELL
        try:
            with contextlib.suppress(CoterieError), self._lock:
                self._live().finalize()
                Pause(lambda: self.is_ready() or time.monotonic() > deadline).sit_out()
        finally:
            self.abort(is_idle=True)

    def abort(self, is_idle: bool = False) -> None:
        """Abort it. Unless it `is_idle`, the group must have failed or been left with an error.

        That takes a new thread: NCCL may wait for all work on the GPU, which only other aborts end.
        """
        if self._gpu is None or self._pid != os.getpid():
            return
        with self._lock:
            if self.aborted:
                return
            self.aborted = True
            if is_idle:
                self._launched_at = -math.inf
            with contextlib.suppress(CoterieError):
                self.last = self._gpu.record(self.stream)
        try:
            threading.Thread(target=self._free, name="coterie-gpu-abort", daemon=True).start()
        except RuntimeError:  # The interpreter is ending.
            self._free()

    def done(self) -> bool:
        """Whether its abort has ended. So it serves as an `Event`."""
        return self._is_freed

    def _free(self) -> None:
        assert self._gpu is not None
        time.sleep(max(0.0, self._launched_at + ABORT_DELAY - time.monotonic()))
        try:
            if self.communicator is not None:
                self.communicator.abort()
            self._gpu.drop_stream(self.stream)
        except CoterieError as error:
            logger().warning("a communicator could not be aborted: %s", error)
        finally:
            self._is_freed = True

    def _live(self) -> Communicator:
        if self.aborted or self.communicator is None:
            raise CoterieError("the group's NCCL communicator was aborted")
        return self.communicator


def identify(gpu: Gpu | None) -> bytes:
    """This rank's GPU and NCCL. `gpu` is None if it receives into host memory."""
    if gpu is None:
        return bytes(_IDENTITY.size)
    nccl = devices.nccl()
    return _IDENTITY.pack(gpu.uuid.encode(), 0 if isinstance(nccl, str) else nccl.version)


def exchange_identities(planner: Planner, gpu: Gpu | None) -> Rounds[bytes]:
    """Those of all ranks, end to end. Python does nothing for each rank."""
    identities = np.empty(planner.size * _IDENTITY.size, np.uint8)
    yield prepared.to_all(planner, np.frombuffer(identify(gpu), np.uint8), out=identities)
    return identities.tobytes()


def exchange_headers(
    planner: Planner, gpu: Gpu, largest: int, edges: int, descriptors: bytes | Sequence[bytes]
) -> Rounds[list[Header]]:
    """Exchange headers, and return each rank's for this one.

    `descriptors` has one for each rank, or is the same for all.
    """
    head = _HEAD.pack(identify(gpu), largest, edges)
    if isinstance(descriptors, bytes):
        arrived = yield from _all_gather_bytes(planner, head + descriptors)
    else:
        headers = [np.frombuffer(head + descriptor, np.uint8) for descriptor in descriptors]
        arrived = list(map(bytes, (yield prepared.to_each(planner, headers))))
        arrived[planner.rank] = head + descriptors[planner.rank]
    return [Header._make((*_HEAD.unpack_from(header), header[_HEAD.size :])) for header in arrived]


UNTRUSTED = f"NCCL can't encrypt what it sends between hosts. {HOW_TO_TRUST}"


def obstacle(group: GroupLike, identities: bytes) -> str | None:
    """Why these ranks can't use NCCL."""
    gpus, versions = zip(*_IDENTITY.iter_unpack(identities), strict=True)
    users: dict[bytes, list[int]] = {}
    for rank, gpu in enumerate(gpus):
        users.setdefault(gpu, []).append(rank)
    if sharing := next((ranks for ranks in users.values() if len(ranks) > 1), None):
        return f"{name_ranks(sharing)} share a GPU"
    if lacking := [rank for rank, version in enumerate(versions) if not version]:
        return f"NCCL is missing on {name_ranks(lacking)}"
    if len(set(versions)) > 1:
        return "the ranks have different releases of NCCL"
    if len(group._planner.topology.hosts) > 1 and not group._directory.network.is_trusted:
        return UNTRUSTED
    return None


def connect(planner: Planner, gpu: Gpu) -> Rounds[Route]:
    """Start a communicator. If NCCL fails to start on any rank, all get the staged route.

    The ranks report to each other while they wait, so deaths and deadlines are noticed as usual.
    """
    nccl, route, trouble = devices.nccl(), Route(None, gpu), ""
    assert not isinstance(nccl, str)
    try:
        try:
            own = nccl.unique_id() if planner.rank == 0 else b""
        except CoterieError as error:
            own, trouble = b"", str(error)
        unique_id = (yield from _all_gather_bytes(planner, own))[0]
        try:
            if unique_id:
                route.communicator = nccl.connect(gpu, planner.size, planner.rank, unique_id)
        except CoterieError as error:
            trouble = str(error)
        while True:
            state = b"!" + trouble.encode() if trouble else (yield from _progress(route))
            states = yield from _all_gather_bytes(planner, state)
            if all(state == b"ready" for state in states):
                return route
            for rank, state in enumerate(states):
                if state.startswith(b"!"):
                    route.abort()
                    reason = f"NCCL did not start on rank {rank}: {state[1:].decode()}"
                    logger().warning("arrays on GPUs go through the host, since %s", reason)
                    return Route(reason)
    except BaseException:
        route.abort()
        raise


def _progress(route: Route) -> Rounds[bytes]:
    if route.communicator is None:
        return b"waiting"
    until, state = time.monotonic() + _BETWEEN_REPORTS, b"waiting"

    def is_known() -> bool:
        nonlocal state
        try:
            state = b"ready" if route.is_ready() else b"waiting"
        except CoterieError as error:
            state = b"!" + str(error).encode()
        return state != b"waiting" or time.monotonic() > until

    yield Pause(is_known)
    return state


def _all_gather_bytes(planner: Planner, words: bytes) -> Rounds[list[bytes]]:
    arrived = yield prepared.to_all(planner, np.frombuffer(words, np.uint8))
    return list(map(bytes, arrived))
