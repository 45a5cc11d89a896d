"""What a worker of the local engine runs."""

from __future__ import annotations

import functools
import os
import queue
import select
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from coterie._launch.modules import fall_back_on
from coterie._system import cores
from coterie.iter import _processes
from coterie.iter._connection import WorkerConnection
from coterie.iter._local_transport import WorkerEnd
from coterie.iter._partition_source import load_source
from coterie.iter._pickles import Pickled
from coterie.iter._server import Server
from coterie.iter._sources import ShardSource


def main(fd: int) -> None:
    _to_the_end(lambda: _Worker(fd).run())


def _to_the_end(work: Callable[[], None]) -> None:
    # An orderly exit would wait for the pipeline's threads, and free replies that are being read.
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


class _Worker:
    """The pipeline runs on the main thread. Once a partition joins, another reads the requests."""

    def __init__(self, fd: int) -> None:
        _processes.in_worker = True
        os.set_inheritable(fd, False)
        cores.never_preempt()  # The consumer has other workers still to ask.
        self._consumer = WorkerEnd(socket.socket(fileno=fd))
        self._clients = {fd: self._consumer}
        self._poller = select.poll()
        self._poller.register(fd, select.POLLIN)
        self._upstream: list[WorkerConnection] = []
        self._source: list[Pickled] = []
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._server = Server(self._load, self._jobs.put)
        # A child that held the sockets open would hide this process's death from its readers.
        os.register_at_fork(after_in_child=self._hang_up)

    def run(self) -> None:
        consumer, handle = self._consumer, self._server.handle
        while len(self._clients) == 1:
            try:
                request, fds = consumer.receive()
            except EOFError:
                return
            if request[0] == "pull" or not self._set_up(request, fds):
                handle(request, consumer.reply)
        threading.Thread(
            target=_to_the_end, args=(self._listen,), name="coterie-requests", daemon=True
        ).start()
        while True:
            self._jobs.get()()

    def _listen(self) -> None:
        while True:
            for ready, _ in self._poller.poll():
                client = self._clients[ready]
                try:
                    request, fds = client.receive()
                except EOFError:
                    if client is self._consumer:
                        return
                    self._poller.unregister(ready)
                    self._clients.pop(ready).sock.close()
                    continue
                if self._server.is_immediate(request):
                    self._server.handle(request, client.reply)
                elif not self._set_up(request, fds):
                    self._jobs.put(functools.partial(self._server.handle, request, client.reply))

    def _set_up(self, request: tuple[Any, ...], fds: list[int]) -> bool:
        """Act on a request that has no reply. False means that it is one for the server."""
        match request[0]:
            case "settle":
                _settle(*request[1:])
            case "load":
                self._source.append(request[1])
            case "read":
                sock = socket.socket(fileno=fds[0])
                self._upstream.append(_processes.SocketConnection(sock, request[1]))
            case "serve":
                self._clients[fds[0]] = WorkerEnd(socket.socket(fileno=fds[0]))
                self._poller.register(fds[0], select.POLLIN)
            case _:
                return False
        return True

    def _load(self) -> ShardSource:
        return load_source(self._source.pop(), self._upstream)

    def _hang_up(self) -> None:
        for client in self._clients.values():
            client.sock.close()


def _settle(argv: list[str], files: dict[str, str], environment: dict[str, str]) -> None:
    sys.argv[:] = argv
    fall_back_on(files)
    # A worker is no rank: RANK and the like are the consumer's, if it has them.
    threads = {name: value for name, value in os.environ.items() if name.endswith("_NUM_THREADS")}
    os.environ.clear()
    os.environ.update(environment | threads)
