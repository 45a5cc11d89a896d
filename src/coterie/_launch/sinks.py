"""Where ranks' output goes: the launcher's descriptors, or Python's own streams."""

from __future__ import annotations

import contextlib
import functools
import locale
import os
import select
import sys
from collections.abc import Callable
from typing import TextIO


class Sink:
    """A destination that several writers share without ever mixing their text in one line."""

    def __init__(self, write: Callable[[bytes], None], *, interactive: bool = False) -> None:
        self.interactive = interactive  # Someone is watching, and may be waiting for a prompt.
        self._write = write
        self._unfinished: object = None  # The writer whose line has no newline yet.
        self._returned = False  # That line ends in a carriage return.

    def write(self, writer: object, prefix: bytes, data: bytes) -> None:
        """Write `data`, with `prefix` on each line and on each redrawing of a line."""
        continued = self._unfinished is writer and (not self._returned or data.startswith(b"\n"))
        lead = b"" if self._unfinished in (None, writer) else b"\n"
        body = prefix.join(data.splitlines(keepends=True)) if prefix else data
        self._unfinished = None if data.endswith(b"\n") else writer
        self._returned = data.endswith(b"\r")
        self._write(lead + (b"" if continued else prefix) + body)

    def end_line(self, writer: object) -> None:
        if self._unfinished is writer:
            self._unfinished = None
            self._write(b"\n")


def descriptor_sinks() -> tuple[Sink, Sink]:
    """Sinks for descriptors 1 and 2, which pass bytes unchanged. One file gets one sink."""
    out, err = (Sink(functools.partial(_write_all, fd), interactive=os.isatty(fd)) for fd in (1, 2))
    return (out, out) if os.path.sameopenfile(1, 2) else (out, err)


def stream_sinks() -> tuple[Sink, Sink]:
    """Sinks for `sys.stdout` and `sys.stderr`, which notebooks and test runners replace."""
    return _stream_sink(sys.stdout), _stream_sink(sys.stderr)


def _write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:  # Another program has made the shared descriptor non-blocking.
            select.select([], [fd], [])


def _stream_sink(stream: TextIO | None) -> Sink:
    def write(data: bytes) -> None:
        if stream is None:
            return
        text = data.decode(locale.getpreferredencoding(False), "backslashreplace")
        try:
            stream.write(text)
        except UnicodeEncodeError as error:
            stream.write(text.encode(error.encoding, "backslashreplace").decode(error.encoding))
        if hasattr(stream, "flush"):
            stream.flush()

    interactive = False
    with contextlib.suppress(AttributeError, ValueError):  # `print` asks only for `write`.
        interactive = stream is not None and stream.isatty()
    return Sink(write, interactive=interactive)
