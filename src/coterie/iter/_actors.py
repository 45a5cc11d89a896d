"""Connections to shards that run in Ray actors."""

from __future__ import annotations

import collections
import contextlib
import functools
import marshal
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from coterie._system.processes import is_stopped
from coterie.iter._connection import STOPPED, Callback, WorkerConnection
from coterie.iter._errors import WorkerFailure

Message = bytes | tuple[Any, ...]
"""A request or a reply. Ray passes bytes on as they are, which costs far less than its pickling."""

_SHORT_WAIT = 0.005
_RETURN_SECONDS = 10.0  # A custom actor hears of a return only between its calls.
_SMALL_BYTES = 64 << 10
_DISCONNECTED = WorkerFailure(
    "lost its worker, since this process has left the Ray cluster", fatal=True
)


class Actor(NamedTuple):
    """A source in an actor that runs already: the caller's own, or another process's."""

    handle: Any
    batches: bool
    classes: Sequence[type] = ()  # Those that its items may have, and leave out.


def running_ray() -> Any:
    """The `ray` module if this process is connected to a cluster, or else None."""
    ray = sys.modules.get("ray")
    return ray if ray is not None and ray.is_initialized() else None


def ray_is_pickling() -> bool:
    """Whether this thread is pickling a task's argument or result, which may hold actors."""
    if (ray := running_ray()) is None:
        return False
    context = ray._private.worker.global_worker.get_serialization_context()
    return bool(context.is_in_band_serialization())


class ActorConnection(WorkerConnection):
    batch_bytes = 4 << 20
    leases = True

    def __init__(self, actor: Any, *, batches: bool, owned: bool = False) -> None:
        super().__init__()
        self.handle, self.owned = actor, owned
        self.batch_seconds = 0.02 if batches else 0.0
        self._ray = sys.modules["ray"]
        self._replies: collections.deque[Any] = collections.deque()
        self._probe: Any = None
        self._stopped = False

    def post(self, request: tuple[Any, ...], callback: Callback) -> None:
        with self._lock:
            self._check_connected()
            if self.failure is not None:
                callback(self.failure, None, b"")
                return
            try:
                # A custom actor with threads runs calls in any order, unless each needs the last.
                after = [self._replies[-1]] if self._replies and not self.batch_seconds else []
                message = marshal.dumps(request) if request[0] in ("pull", "take") else request
                self._callbacks.append(callback)
                self._replies.append(self.handle._par_iter_serve.remote(message, *after))
            except BaseException as error:
                self._break(error)
                raise

    def signals(self) -> Sequence[tuple[Any, Callable[[Any], None]]]:
        with self._lock:
            self._check_connected()
            self._check_frozen()
            return [(self._replies[0], self._receive)] if self._callbacks else []

    def expect(self) -> None:
        for reference, _ in self.signals():
            self._receive(reference, _SHORT_WAIT)

    def stop(self) -> None:
        with self._lock:
            self._fail(STOPPED)
            self._replies.clear()
        if self.owned and self._ray.is_initialized():
            with contextlib.suppress(ValueError):  # It belongs to an earlier `ray.init`.
                self._ray.kill(self.handle)

    def holder(self) -> str | None:
        if not self._ray.is_initialized():
            return None
        context = self._ray.get_runtime_context()
        return context.get_worker_id() if context.worker.mode == self._ray.WORKER_MODE else None

    def give_back(self, cursor: str, taken: int) -> None:
        self._check_connected()
        if self.failure is None:
            method = self.handle._par_iter_return
            if self.batch_seconds:  # It overtakes the pulls, which may be held up by a slow item.
                method = method.options(concurrency_group="returns")
            self._ray.wait([method.remote(cursor, taken)], timeout=_RETURN_SECONDS)

    def _location(self) -> tuple[int, str]:
        """The actor's pid and node. The pid is 0 while it has no process."""
        facts = self._ray._private.state.actors(self.handle._actor_id.hex())
        if facts.get("State") not in ("ALIVE", "PENDING_CREATION"):
            return 0, ""
        return facts["Pid"], facts["Address"]["NodeID"]

    def _describe(self) -> str:
        pid, node = self._location()
        where = f"pid {pid} on node {node[:8]}" if pid else "not running yet"
        return f" (actor {self.handle._actor_id.hex()}, {where})"

    def _is_stopped(self) -> bool:
        pid, node = self._location()
        if not pid or node == self._ray.get_runtime_context().get_node_id():
            return bool(pid) and is_stopped(pid)
        # A task looks on the other node, and a later call reads its answer. If the whole node has
        # frozen, Ray gives it up, and the actor with it.
        if self._probe is not None and self._ray.wait([self._probe], timeout=0)[0]:
            try:
                self._stopped = self._ray.get(self._probe)
            except self._ray.exceptions.RayError:
                self._stopped = False
            self._probe = None
        if self._probe is None:
            there = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, False)
            self._probe = _probe_task(self._ray).options(scheduling_strategy=there).remote(pid)
        return self._stopped

    def _check_connected(self) -> None:
        if not self._ray.is_initialized():  # Any other call would start a new cluster.
            self._fail(_DISCONNECTED)

    def _receive(self, reference: Any, timeout: float | None = None) -> None:
        with self._lock:
            if not self._callbacks or self._replies[0] is not reference:  # Another thread's work.
                return
            try:
                reply = self._ray.get(reference, timeout=timeout)
                failure, value, data = marshal.loads(reply) if type(reply) is bytes else reply
                self._replies.popleft()
                self._answered += 1
                self._callbacks.popleft()(failure, value, memoryview(data))
            except self._ray.exceptions.GetTimeoutError:
                return
            except self._ray.exceptions.RayError as error:
                self._fail(WorkerFailure(f"lost its worker: {error}", fatal=True))
            except BaseException as error:
                self._break(error)
                raise


def read_request(message: Message) -> tuple[Any, ...]:
    return marshal.loads(message) if isinstance(message, bytes) else message


def answer(failure: WorkerFailure | None, value: Any, parts: Sequence[bytes]) -> Message:
    """A reply as an actor returns it."""
    data = b"".join(parts)
    if failure is None and len(data) < _SMALL_BYTES:
        with contextlib.suppress(ValueError):  # It holds references, which Ray must pickle itself.
            return marshal.dumps((None, value, data))
    # Ray puts such a buffer in its object store without pickling it.
    return failure, value, pickle.PickleBuffer(data) if data else b""


@functools.cache
def _probe_task(ray: Any) -> Any:
    def probe(pid: int) -> bool:  # `ray.remote` changes the function that it is given.
        return is_stopped(pid)

    return ray.remote(num_cpus=0)(probe)
