"""The Ray engine: an actor for each shard."""

from __future__ import annotations

import collections
import contextlib
import functools
import marshal
import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from coterie._launch.modules import fall_back_on, module_files
from coterie.iter import _records
from coterie.iter._errors import Failure
from coterie.iter._link import STOPPED, Callback, Link
from coterie.iter._parcels import Parcel

Message = bytes | tuple[Any, ...]
"""A request or a reply. Ray passes bytes on as they are, which costs far less than its pickling."""

_MOMENT = 0.005
_SMALL_BYTES = 64 << 10
_DISCONNECTED = Failure("lost its worker, since this process has left the Ray cluster", fatal=True)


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


class ActorLink(Link):
    batch_bytes = 4 << 20

    def __init__(self, actor: Any, *, batches: bool, owned: bool = False) -> None:
        super().__init__()
        self.handle, self.owned = actor, owned
        self.batch_seconds = 0.02 if batches else 0.0
        self._ray = sys.modules["ray"]
        self._replies: collections.deque[Any] = collections.deque()

    def post(self, request: tuple[Any, ...], callback: Callback) -> None:
        with self._lock:
            self._check_connected()
            if self.failure is not None:
                callback(self.failure, None, b"")
                return
            try:
                # A custom actor with threads runs calls in any order, unless each needs the last.
                after = [self._replies[-1]] if self._replies and not self.batch_seconds else []
                message = marshal.dumps(request) if request[0] == "pull" else request
                self._callbacks.append(callback)
                self._replies.append(self.handle._par_iter_serve.remote(message, *after))
            except BaseException as error:
                self._break(error)
                raise

    def signals(self) -> Sequence[tuple[Any, Callable[[Any], None]]]:
        with self._lock:
            self._check_connected()
            return [(self._replies[0], self._receive)] if self._callbacks else []

    def expect(self) -> None:
        for reference, _ in self.signals():
            self._receive(reference, _MOMENT)

    def stop(self) -> None:
        with self._lock:
            self._fail(STOPPED)
            self._replies.clear()
        if self.owned and self._ray.is_initialized():
            with contextlib.suppress(ValueError):  # It belongs to an earlier `ray.init`.
                self._ray.kill(self.handle)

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
                self._callbacks.popleft()(failure, value, memoryview(data))
            except self._ray.exceptions.GetTimeoutError:
                return
            except self._ray.exceptions.RayError as error:
                self._fail(Failure(f"lost its worker: {error}", fatal=True))
            except BaseException as error:
                self._break(error)
                raise


def read_request(message: Message) -> tuple[Any, ...]:
    return marshal.loads(message) if isinstance(message, bytes) else message


def answer(failure: Failure | None, value: Any, parts: Sequence[bytes]) -> Message:
    """A reply as an actor returns it."""
    data = b"".join(parts)
    if failure is None and len(data) < _SMALL_BYTES:
        with contextlib.suppress(ValueError):  # It holds references, which Ray must pickle itself.
            return marshal.dumps((None, value, data))
    # Ray puts such a buffer in its object store without pickling it.
    return failure, value, pickle.PickleBuffer(data) if data else b""


class Shard:
    """The actor. Ray shows this name before what it prints.

    The pipeline runs on a thread of its own, so a call can return while an item is in the making.
    """

    def __init__(self, source: Parcel, files: dict[str, str]) -> None:
        # These import this module.
        from coterie.iter._server import Server
        from coterie.iter._session import load_source

        fall_back_on(files)
        parcels = [source]
        self._server = Server(lambda: load_source(parcels.pop(), []), watch=True)
        self._requests: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Message] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="coterie-shard", daemon=True).start()

    def _par_iter_serve(self, request: Message) -> Message:
        self._requests.put(read_request(request))
        return self._answers.get()

    def _work(self) -> None:
        try:
            while True:
                self._server.handle(self._requests.get(), self._reply)
        finally:
            os._exit(1)  # Only a dead actor ends the call that waits for this thread.

    def _reply(self, failure: Failure | None, value: Any, parts: Sequence[bytes]) -> None:
        self._answers.put(answer(failure, value, parts))


def start(sources: Sequence[Parcel]) -> list[ActorLink]:
    """Start an actor for each source, without waiting for it."""
    from coterie._launch.actors import import_ray  # It needs NumPy, which a worker may not.

    ray = import_ray()
    if not ray.is_initialized():
        ray.init()
    _records.keep_freed_memory()
    files = ray.put(module_files())
    actors = [_actor_class(ray).remote(source, files) for source in sources]
    return [ActorLink(actor, batches=True, owned=True) for actor in actors]


@functools.cache
def _actor_class(ray: Any) -> Any:
    # Shards reserve no CPU, so any number fit, beside the tasks that read them.
    return ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(Shard)
