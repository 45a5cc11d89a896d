"""The launcher's handle on its reaper: the process that starts ranks and kills all at the end."""

from __future__ import annotations

import contextlib
import marshal
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from coterie._errors import CoterieError, DeadlineError
from coterie._system import processes
from coterie._system.wire import FrameReader, frame

_PROGRAM = os.path.join(os.path.dirname(__file__), "reaper_main.py")
_REPLY_SECONDS = 120
_CLOSE_SECONDS = 30  # A killed process with much memory, or stuck in a driver, takes a while.


class Exit(NamedTuple):
    pid: int
    status: int  # The exit status, or minus the signal.
    time: float


class Reaper:
    """Starts processes that end, with all their descendants, when it closes or this process dies.

    It may be made on any thread and outlive that thread, but is used by one thread at a time.
    """

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._running: set[int] = set()
        self._exits: list[Exit] = []
        self._link, theirs = socket_pair()
        self._reader = FrameReader(self._link)
        with theirs:
            # In a session of their own the processes get each signal once, from the launcher,
            # and can read its terminal without being stopped as a background job.
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", _PROGRAM, str(self._owner)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        self.pid = self._process.pid

    def fileno(self) -> int:
        """A descriptor that is readable when `exits` has something new."""
        return self._link.fileno()

    def start(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        fds: Sequence[int],
        cpus: Iterable[int] = (),
    ) -> int:
        """Start `argv` with `fds` as its descriptors 0, 1, 2..., and return its pid."""
        encoded = {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
        request = frame(marshal.dumps(("start", list(map(os.fsencode, argv)), encoded, list(cpus))))
        poller = select.poll()
        poller.register(self, select.POLLIN)
        try:
            sent = socket.send_fds(self._link, [request], fds, socket.MSG_NOSIGNAL)
            self._link.sendall(request[sent:], socket.MSG_NOSIGNAL)
            while (reply := self._next_reply()) is None:
                if not poller.poll(_REPLY_SECONDS * 1000):
                    raise DeadlineError(
                        f"the job's reaper (pid {self.pid}) did not start a process "
                        f"within {_REPLY_SECONDS} s. It may be stopped, or the host overloaded."
                    )
        except (EOFError, ConnectionError):
            raise CoterieError(
                f"the job's reaper (pid {self.pid}) ended before it had started the processes. "
                f"Check that {sys.executable} runs."
            ) from None
        kind, number = reply
        if kind == "refused":
            raise OSError(number, f"could not start another process: {os.strerror(number)}")
        self._running.add(number)
        return int(number)

    def signal(self, pids: Iterable[int], number: int) -> None:
        """Signal those of `pids` that still run."""
        request = frame(marshal.dumps(("signal", list(pids), int(number))))
        with contextlib.suppress(ConnectionError):  # `exits` deals with a dead reaper.
            self._link.sendall(request, socket.MSG_NOSIGNAL)

    def wake(self) -> None:
        """Continue the reaper, if something has stopped it."""
        if processes.is_stopped(self.pid):
            self._process.send_signal(signal.SIGCONT)

    def exits(self) -> list[Exit]:
        """The processes that have ended since the last call. Never blocks."""
        try:
            self._next_reply()
        except EOFError:
            # Someone killed the reaper, and so its children. Theirs are left to us.
            for pid in self._running:
                with contextlib.suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
                self._exits.append(Exit(pid, -signal.SIGKILL, time.monotonic()))
            self._running.clear()
        exits, self._exits = self._exits, []
        return exits

    def close(self) -> None:
        """Kill whatever still runs, and wait until it is gone. In a forked child, only let go."""
        with self._link:
            if os.getpid() != self._owner:
                return
            with contextlib.suppress(OSError):
                self._link.shutdown(socket.SHUT_RDWR)  # Unlike close, this works despite forks.
        self._process.send_signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSE_SECONDS)

    def _next_reply(self) -> Any:
        while (payload := self._reader.poll()) is not None:
            kind, *fields = message = marshal.loads(payload)
            if kind != "exited":
                return message
            self._exits.append(Exit(*fields))
            self._running.discard(fields[0])
        return None


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Two connected sockets that block, whatever `socket.setdefaulttimeout` says."""
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)
    return pair
