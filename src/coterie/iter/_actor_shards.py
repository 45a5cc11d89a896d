"""The Ray actors that Coterie starts itself, one for each shard."""

from __future__ import annotations

import functools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

from coterie._launch.modules import fall_back_on, module_files
from coterie.iter import _records
from coterie.iter._actors import ActorConnection, Message, answer, read_request
from coterie.iter._errors import WorkerFailure
from coterie.iter._partition_source import load_source
from coterie.iter._pickles import Pickled
from coterie.iter._server import Server


class Shard:
    """The actor. Ray shows this name before what it prints.

    The pipeline runs on a thread of its own, so a call can return while an item is in the making.
    """

    def __init__(self, source: Pickled, files: dict[str, str]) -> None:
        fall_back_on(files)
        sources = [source]
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._server = Server(lambda: load_source(sources.pop(), []), self._jobs.put)
        self._answers: queue.SimpleQueue[Message] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="coterie-shard", daemon=True).start()

    def _par_iter_serve(self, message: Message) -> Message:
        request = read_request(message)
        if self._server.is_immediate(request):
            self._server.handle(request, self._reply)
        else:
            self._jobs.put(functools.partial(self._server.handle, request, self._reply))
        return self._answers.get()

    def _par_iter_return(self, cursor: str, taken: int) -> None:
        self._server.closing[cursor] = taken

    def _work(self) -> None:
        try:
            while True:
                self._jobs.get()()
        finally:
            os._exit(1)  # Only a dead actor ends the call that waits for this thread.

    def _reply(self, failure: WorkerFailure | None, value: Any, parts: Sequence[bytes]) -> None:
        self._answers.put(answer(failure, value, parts))


def start(sources: Sequence[Pickled]) -> list[ActorConnection]:
    """Start an actor for each source, without waiting for it."""
    from coterie._launch.actors import import_ray  # It needs NumPy, which a worker may not.

    ray = import_ray()
    if not ray.is_initialized():
        ray.init()
    _records.keep_freed_memory()
    files = ray.put(module_files())
    actors = [_actor_class(ray).remote(source, files) for source in sources]
    return [ActorConnection(actor, batches=True, owned=True) for actor in actors]


@functools.cache
def _actor_class(ray: Any) -> Any:
    # Shards reserve no CPU, so any number fit, beside the tasks that read them.
    return ray.remote(num_cpus=0, scheduling_strategy="SPREAD", concurrency_groups={"returns": 1})(
        Shard
    )
