"""A shard's worker, on either engine: it holds the source, and answers each request once.

Nothing is computed unless a request asks for it, which is what bounds read-ahead. A reply is a
failure or None, a value, and bytes that go with the value.
"""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from coterie.iter import _leases, _records, _splitter
from coterie.iter._batches import Cursor, ReplyBatch
from coterie.iter._connection import Reply
from coterie.iter._errors import FORGOTTEN, Relayed, WorkerFailure
from coterie.iter._leases import Lease, Sent
from coterie.iter._pickles import Pickled
from coterie.iter._push import PushedStages
from coterie.iter._records import Encoder
from coterie.iter._sources import ReadOptions, ShardSource

_WATCH_SECONDS = 0.01  # About how far past its deadline a batch waits for the item in the making.


class Server:
    """One thread calls `handle`, and runs the pipeline and the jobs given to `submit`.

    Another may call it for requests that need no turn, and a third sends the batches that a slow
    item holds up. Without `submit` there are no such threads: all runs within `handle`.
    """

    def __init__(
        self,
        source: Callable[[], ShardSource],
        submit: _splitter.Submit | None,
        subject: Any = None,
    ) -> None:
        self.closing: dict[str, int] = {}
        """Cursors to close, with how many items their readers took. Any thread may add one."""
        self._load, self._watch, self._subject = source, submit is not None, subject
        self._source: ShardSource | WorkerFailure | None = None
        self._cursors: dict[str, Cursor] = {}
        self._pushed: dict[str, PushedStages] = {}
        self._leases: dict[str, Lease] = {}
        self._returned: dict[Hashable, collections.deque[Sent]] = {}
        self._splitter = _splitter.Splitter(self._loaded, submit or (lambda job: job()))
        self._watched: tuple[ReplyBatch, Reply] | None = None
        if self._watch:
            _records.keep_freed_memory()
            self._lock, self._filling = threading.Lock(), threading.Event()
            threading.Thread(target=self._send_stalled, name="coterie-batches", daemon=True).start()

    def is_immediate(self, request: tuple[Any, ...]) -> bool:
        """Whether `request` can be answered while the pipeline is making an item."""
        return request[0] in _splitter.VERBS

    def handle(self, request: tuple[Any, ...], reply: Reply) -> None:
        if request[0] == "pull":
            self._pull(reply, *request[1:])
            return
        if self.is_immediate(request):
            getattr(self._splitter, request[0])(reply, *request[1:])
            return
        try:
            value, parts = getattr(self, f"_{request[0]}")(*request[1:])
        except BaseException as error:
            reply(WorkerFailure.of(error, request[-1]), None, ())
        else:
            reply(None, value, parts)

    def _loaded(self) -> ShardSource:
        if self._source is None:
            try:
                self._source = self._load()
            except BaseException as error:
                self._source = WorkerFailure.of(error)
        if isinstance(self._source, WorkerFailure):
            raise Relayed(self._source)
        return self._source

    def _open(
        self,
        cursor: str,
        pipeline: Hashable,
        stages: Pickled,
        options: ReadOptions,
        known: list[str],
    ) -> tuple[bool, Sequence[bytes]]:
        """Returns whether the next reading would continue this one."""
        self._settle()
        if self._has_lost(pipeline):
            raise Relayed(_leases.LOST)
        stream, continues = self._loaded().read(pipeline, stages.load(), options)
        self._cursors[cursor] = Cursor(Encoder(known), stream)
        if continues and options.leased:
            self._leases[cursor] = Lease(pipeline, options.holder)
        return continues, ()

    def _start(self, cursor: str, stages: Pickled, known: list[str]) -> tuple[None, tuple[()]]:
        self._pushed[cursor] = PushedStages(stages, known)
        return None, ()

    def _push(
        self, cursor: str, items: Pickled, end: WorkerFailure | bool, _: Any
    ) -> tuple[Any, Any]:
        return self._pushed[cursor].push(items.load(), end)

    def _close(
        self, cursors: Mapping[str, int], pipeline: Hashable, _: Any
    ) -> tuple[None, tuple[()]]:
        for name in cursors.keys() & self._pushed.keys():
            self._pushed.pop(name).close()
        self.closing.update(cursors)
        self._settle()
        for name in cursors:
            self.closing.pop(name, None)
        if pipeline is not None:
            self._returned.pop(pipeline, None)
            self._splitter.forget(pipeline)
            self._loaded().forget(pipeline)
        return None, ()

    def _settle(self) -> None:
        """Close the cursors in `closing`. One that is still on its way to being opened stays."""
        for name in self.closing.copy().keys() & self._cursors.keys():
            cursor, taken = self._cursors.pop(name), self.closing.pop(name)
            if (lease := self._leases.pop(name, None)) is not None:
                lease.acknowledge(taken)
                runs, parts = _records.pack(cursor.late)
                lease.keep(Sent(cursor.failure, runs, b"".join(parts), 0))
                returned = self._returned.setdefault(lease.pipeline, collections.deque())
                returned.extendleft(reversed(lease.batches))

    def _has_lost(self, pipeline: Hashable) -> bool:
        leases = [each for name, each in self._leases.items() if name not in self.closing]
        return _leases.orphaned([each for each in leases if each.pipeline == pipeline]) is not None

    def _call(self, fn: Pickled, known: list[str]) -> tuple[Any, Sequence[bytes]]:
        subject = self._loaded().subject() if self._subject is None else self._subject
        return _records.pack([Encoder(known).record(fn.load()(subject))])

    def _pull(
        self, reply: Reply, name: str, count: int, seconds: float, room: int, taken: int
    ) -> None:
        """Reply with the items made within `seconds`: at least one, and at most `count`."""
        if self.closing:
            self._settle()
        if (cursor := self._cursors.get(name)) is None:
            reply(FORGOTTEN, None, ())
            return
        if (lease := self._leases.get(name)) is not None:
            lease.acknowledge(taken)
            reply = lease.recording(reply)
            if returned := self._returned.get(lease.pipeline):
                sent = returned.popleft()
                reply(sent.failure, (sent.runs, False, sent.skip), [sent.data])
                return
        if cursor.late or cursor.ended:
            runs, parts = _records.pack(cursor.late)
            cursor.late = []
        elif count == 1:
            runs, parts = _records.pack(cursor.one())
        else:
            batch = ReplyBatch(cursor, seconds)
            if not self._fill(batch, reply, count, room):
                cursor.late = batch.rest()
                return
            runs, parts = batch.pack()
        failure, ended = cursor.failure, cursor.ended
        if ended and lease is not None and failure is None:
            self._settle()  # Items may have come back meanwhile.
            ended = not self._returned.get(lease.pipeline)
            failure = _leases.LOST if ended and self._has_lost(lease.pipeline) else None
        reply(failure, (runs, ended, 0), parts)

    def _fill(self, batch: ReplyBatch, reply: Reply, count: int, room: int) -> bool:
        """False means that the other thread has replied meanwhile."""
        if not self._watch:
            batch.fill(count, room)
            return True
        self._replied = False
        self._watched = batch, reply
        if not self._filling.is_set():
            self._filling.set()
        batch.fill(count, room)
        with self._lock:
            self._watched = None
            return not self._replied

    def _send_stalled(self) -> None:
        # It naps through a run of quick batches, since a wake-up for each would slow them.
        while self._filling.wait():
            time.sleep(_WATCH_SECONDS)
            with self._lock:
                if (watched := self._watched) is None:
                    self._filling.clear()
                    if self._watched is not None:
                        self._filling.set()
                elif time.monotonic() > watched[0].deadline:
                    # Past the deadline a batch ends at its next item, so one look is enough.
                    self._watched = None
                    runs, parts = watched[0].pack()
                    if runs:
                        watched[1](None, (runs, False, 0), parts)
                        self._replied = True
