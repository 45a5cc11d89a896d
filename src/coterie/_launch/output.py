"""Carries ranks' output to sinks in whole lines.

It has a thread of its own, so a reader that stalls holds up only the ranks that print, never the
launcher's watch over them.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import select
import socket
import threading
import time

from coterie._launch.sinks import Sink

_READ_BYTES = 1 << 16
_PIPE_BYTES = 1 << 20  # The most that a pipe can be made to hold.
_LONGEST_LINE = 64 << 20  # Beyond this, a line goes out in pieces rather than fill the memory.
_PROMPT_SECONDS = 0.1


class _Source:
    """One rank's pipe, and the start of a line whose end has not come."""

    def __init__(self, fd: int, sink: Sink, prefix: bytes) -> None:
        self.fd = fd
        self.sink = sink
        self.prefix = prefix
        self.held = bytearray()
        self.last_read = 0.0

    def read(self, count: int) -> bool:
        """Pass on the lines that are complete. False means that all writers have gone."""
        try:
            data = os.read(self.fd, count)
        except BlockingIOError:
            return True
        self.last_read = time.monotonic()
        searched = max(0, len(self.held) - 1)
        self.held += data
        # A carriage return at the very end may be the first half of "\r\n".
        end = max(self.held.rfind(b"\n", searched), self.held.rfind(b"\r", searched, -1)) + 1
        self.release(len(self.held) if len(self.held) > _LONGEST_LINE else end)
        return bool(data)

    def release(self, count: int) -> None:
        if count:
            data = bytes(self.held[:count])
            del self.held[:count]
            self.sink.write(self, self.prefix, data)

    def drain(self) -> None:
        # One read takes all that is there, and can't be kept going by a writer that lives on.
        self.read(_PIPE_BYTES)
        self.release(len(self.held))
        self.sink.end_line(self)


class Relay:
    """Gives each rank pipes for its output, and empties them until `close`."""

    def __init__(self, out: Sink, err: Sink) -> None:
        self._sinks = [out] if out is err else [out, err]  # One pipe keeps the two in order.
        self._sources: dict[int, _Source] = {}
        self._summary = b""
        self._closer, self._closed = socket.socketpair()
        self._epoll = select.epoll()
        self._epoll.register(self._closed, select.EPOLLIN)
        # The context tells a notebook which cell the output belongs to.
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._run,),
            name="coterie-output",
            daemon=True,
        )
        self._thread.start()

    def pipes(self, prefix: str, cleanup: contextlib.ExitStack) -> tuple[int, int]:
        """A new process's standard output and error. `cleanup` closes our copies of them."""
        ends = []
        for sink in self._sinks:
            ours, theirs = os.pipe()
            cleanup.callback(os.close, theirs)
            ends.append(theirs)
            os.set_blocking(ours, False)
            self._sources[ours] = _Source(ours, sink, prefix.encode())
            self._epoll.register(ours, select.EPOLLIN)
        return ends[0], ends[-1]

    def say(self, prefix: str, line: str) -> None:
        """Put a line of the launcher's own on the error sink, without waiting for its reader."""
        with contextlib.ExitStack() as cleanup:
            data = f"{line}\n".encode(errors="backslashreplace")
            os.write(self.pipes(prefix, cleanup)[1], data[: select.PIPE_BUF])

    def close(self, timeout: float | None = None, summary: str = "") -> None:
        """Deliver what the pipes hold, then `summary` to the error sink."""
        self._summary = summary.encode(errors="backslashreplace")
        with self._closer, contextlib.suppress(OSError):
            self._closer.shutdown(socket.SHUT_RDWR)
        self._thread.join(timeout)

    def _run(self) -> None:
        with self._epoll, self._closed:
            while self._step():
                pass
            for source in list(self._sources.values()):
                self._drop(source)
            if self._summary:
                with contextlib.suppress(OSError):
                    self._sinks[-1].write(self, b"", self._summary)

    def _step(self) -> bool:
        prompts = [s for s in list(self._sources.values()) if s.held and s.sink.interactive]
        ready = {fd for fd, _ in self._epoll.poll(_PROMPT_SECONDS if prompts else None)}
        if self._closed.fileno() in ready:
            return False
        for source in {*prompts, *(self._sources[fd] for fd in ready)}:
            try:
                if source.fd in ready:
                    if not source.read(_READ_BYTES):
                        self._drop(source)
                elif time.monotonic() - source.last_read >= _PROMPT_SECONDS:
                    source.release(len(source.held))
            except Exception:
                # The sink is broken, as after `| head`. With its pipe closed, the rank finds
                # that out as it would without a launcher.
                self._drop(source)
        return True

    def _drop(self, source: _Source) -> None:
        with contextlib.suppress(Exception):
            source.drain()
        self._epoll.unregister(source.fd)
        del self._sources[source.fd]
        os.close(source.fd)
