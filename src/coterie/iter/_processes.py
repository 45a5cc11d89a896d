"""The local engine: a process for each shard, started and guarded as the ranks of a job are."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from coterie._launch.modules import module_files
from coterie._system.processes import is_stopped
from coterie.iter import _local_transport, _pickles, _records
from coterie.iter._connection import STOPPED, Callback, WorkerConnection
from coterie.iter._errors import WorkerFailure

if TYPE_CHECKING:
    from coterie._launch.job import RankProcess

_EXIT_SECONDS = 5.0
_OUTPUT_SECONDS = 0.5
_MOST_OPEN = 128  # A socket has room for this many requests, so the two ends never both block.

in_worker = False


class Process(NamedTuple):
    """The handle of a local worker."""

    shard: int
    pid: int


class SocketConnection(WorkerConnection):
    """A connection to a process that someone else started."""

    batch_seconds = 0.004
    batch_bytes = 1 << 20

    def __init__(self, sock: socket.socket, pid: int) -> None:
        super().__init__()
        self.handle, self._pid = None, pid
        self._client = _local_transport.ClientEnd(sock)
        self._signals = [(sock.fileno(), self.expect)]
        _conns.add(self)

    def post(self, request: tuple[Any, ...], callback: Callback) -> None:
        while len(self._callbacks) >= _MOST_OPEN:
            self.expect()
            self._check_frozen()
        with self._lock:
            if self.failure is not None:
                callback(self.failure, None, b"")
                return
            try:
                self._callbacks.append(callback)
                self.tell(request)
            except BaseException as error:
                self._break(error)
                raise

    def tell(self, request: tuple[Any, ...], fds: Sequence[int] = ()) -> None:
        """Send a request that has no reply."""
        if self.failure is None:
            try:  # noqa: SIM105
                self._client.send(request, fds)
            except ConnectionError:  # Its last replies are still to be read, and then its end.
                pass

    def signals(self) -> Sequence[tuple[Any, Callable[[Any], None]]]:
        self._check_frozen()
        return self._signals

    def stop(self) -> None:
        with self._lock:
            self._fail(STOPPED)
            self._client.close()

    def _fail(self, failure: WorkerFailure) -> None:
        self._signals = []
        super()._fail(failure)

    def expect(self, _: object = None) -> None:
        with self._lock:
            if self.failure is not None:
                return
            try:
                reply = self._client.receive()
                self._answered += 1
                self._callbacks.popleft()(*reply)
            except BlockingIOError:
                return
            except EOFError:
                self._fail(WorkerFailure(f"lost its worker{self._fate()}", fatal=True))
            except BaseException as error:
                self._break(error)
                raise

    def _is_stopped(self) -> bool:
        return is_stopped(self._pid)

    def _describe(self) -> str:
        return f" (pid {self._pid})"

    def _fate(self) -> str:
        return self._describe()


_conns: weakref.WeakSet[SocketConnection] = weakref.WeakSet()


def _after_fork() -> None:
    """A child must not take its parent's replies."""
    for conn in list(_conns):
        conn._lock = threading.RLock()
        conn._fail(
            WorkerFailure("has a worker that belongs to the process that forked us", fatal=True)
        )
        conn._client.sock.close()


os.register_at_fork(after_in_child=_after_fork)


class _WorkerJob:
    """Workers that were started together, as one job. It ends when the last is stopped."""

    def __init__(self, size: int) -> None:
        # Workers import this module, and have no use for these.
        from coterie._launch.job import Job
        from coterie._launch.output import Relay
        from coterie._launch.sinks import stream_sinks

        self._lock = threading.RLock()
        self._members = 0
        self._relay = Relay(*stream_sinks())
        try:
            self._job = Job(size, self._relay)
        except BaseException:
            self._relay.close()
            raise

    def start(self, number: int, sock: socket.socket) -> RankProcess:
        from coterie._launch.environment import worker_command

        argv = worker_command("coterie.iter._process_main")
        rank = self._job.start(number, argv, fds=[sock.fileno()])
        self._members += 1
        return rank

    def fate(self, rank: RankProcess) -> str:
        with self._lock:
            self._job.wait_until(lambda: rank.status is not None, _EXIT_SECONDS)
        return "closed its connection" if rank.status is None else rank.fate

    def stop(self, rank: RankProcess) -> None:
        with self._lock:
            self._members -= 1
            if not self._members:
                self.close()
            else:
                self._job.signal(signal.SIGKILL, [rank])
                self.fate(rank)

    def close(self) -> None:
        self._job.close()
        # The garbage collector may run this on the relay's own thread, which can't join itself.
        with contextlib.suppress(RuntimeError):
            self._relay.close(_OUTPUT_SECONDS)


class ProcessConnection(SocketConnection):
    def __init__(self, sock: socket.socket, job: _WorkerJob, rank: RankProcess) -> None:
        super().__init__(sock, rank.pid)
        self.handle = Process(rank.number, rank.pid)
        self._job, self._rank = job, rank

    def stop(self) -> None:
        self._fail(STOPPED)  # First, or a reader on another thread would find a dead worker.
        try:
            self._job.stop(self._rank)
        finally:
            super().stop()

    def connect(self, upstream: ProcessConnection) -> None:
        """Give this worker a direct connection to `upstream`."""
        ours, theirs = _local_transport.pair()
        with ours, theirs, upstream._lock:
            upstream.tell(("serve",), [theirs.fileno()])
            self.tell(("read", upstream._pid), [ours.fileno()])

    def _fate(self) -> str:
        return f"{self._describe()}, which {self._job.fate(self._rank)}"


def start(shards: Sequence[int]) -> list[ProcessConnection]:
    """Start a worker for each shard, without waiting for it. It expects a "load" request."""
    if in_worker and _pickles.loading.get():
        raise RuntimeError(
            "an iterator was read while a worker imported the module of its function, which would "
            "start workers without end. Move that into a function, or into the main script."
        )
    _records.keep_freed_memory()
    job = _WorkerJob(len(shards))
    conns = []
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(job.close)
        for shard in shards:
            ours, theirs = _local_transport.pair()
            on_failure.enter_context(ours)
            with theirs:
                conns.append(ProcessConnection(ours, job, job.start(shard, theirs)))
        settings = ("settle", sys.argv, module_files(), dict(os.environ))
        for conn in conns:
            conn.tell(settings)
        on_failure.pop_all()
    return conns
