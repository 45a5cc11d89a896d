"""What a worker of the local engine runs."""

from __future__ import annotations

import os
import select
import socket
import sys
import traceback

from coterie._launch.modules import fall_back_on
from coterie._system import cores
from coterie.iter import _processes
from coterie.iter._channel import Answerer
from coterie.iter._link import Link
from coterie.iter._parcels import Parcel
from coterie.iter._server import Server, Source
from coterie.iter._session import load_source


def main(fd: int) -> None:
    # An orderly exit would wait for the pipeline's threads, and free replies that are being read.
    try:
        _serve(fd)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _serve(fd: int) -> None:
    _processes.in_worker = True
    os.set_inheritable(fd, False)
    cores.never_preempt()  # The consumer has other workers still to ask.
    consumer = Answerer(socket.socket(fileno=fd))
    clients = {fd: consumer}  # Partitions join later.
    upstream: list[Link] = []
    source: list[Parcel] = []

    def hang_up() -> None:
        for client in clients.values():
            client.sock.close()

    # A child that held these open would hide this process's death from its readers.
    os.register_at_fork(after_in_child=hang_up)

    def load() -> Source:
        return load_source(source.pop(), upstream)

    server = Server(load, watch=True)
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    while True:
        for ready in [fd] if len(clients) == 1 else [ready for ready, _ in poller.poll()]:
            client = clients[ready]
            try:
                request, fds = client.receive()
            except EOFError:
                if client is consumer:
                    return
                poller.unregister(ready)
                clients.pop(ready).sock.close()
                continue
            match request[0]:
                case "pull" | "open" | "call" | "close":
                    server.handle(request, client.reply)
                case "settle":
                    _settle(*request[1:])
                case "load":
                    source.append(request[1])
                case "read":
                    upstream.append(_processes.SocketLink(socket.socket(fileno=fds[0])))
                case "serve":
                    clients[fds[0]] = Answerer(socket.socket(fileno=fds[0]))
                    poller.register(fds[0], select.POLLIN)


def _settle(argv: list[str], files: dict[str, str], environment: dict[str, str]) -> None:
    sys.argv[:] = argv
    fall_back_on(files)
    # A worker is no rank: RANK and the like are the consumer's, if it has them.
    threads = {name: value for name, value in os.environ.items() if name.endswith("_NUM_THREADS")}
    os.environ.clear()
    os.environ.update(environment | threads)
