"""The socket between a launcher and each of its ranks: the messages, and the rank's end."""

from __future__ import annotations

import atexit
import contextlib
import os
import select
import socket
import stat
import threading
import time
import traceback

import msgspec

from coterie._errors import ClosedError, CoterieError, MismatchError, PeerLostError
from coterie._system.wire import FrameReader, frame, valid_text

VARIABLE = "_COTERIE_LAUNCHER_SOCKET"
FD = 3
FIRST_EXTRA_FD = 4
"""A rank starts with the standard descriptors, its launcher socket, and then any that its launcher
adds.
"""


class Departed(msgspec.Struct, tag=True):
    """To a rank: another one has exited."""

    rank: int
    how: str


class Ready(msgspec.Struct, tag=True):
    """From a rank: it has loaded its work and waits for `Go`."""


class Go(msgspec.Struct, tag=True):
    """To a rank: all are ready."""


class Done(msgspec.Struct, tag=True):
    """From a rank: its result is stored."""


class InitCalled(msgspec.Struct, tag=True):
    """From a rank: it has called `init`, with this timeout."""

    timeout: float


class InWorld(msgspec.Struct, tag=True):
    """From a rank: it is in the job's world, so only a newcomer can replace it.

    A newcomer whose admission fails afterwards sends False.
    """

    in_world: bool


class LeftOut(msgspec.Struct, tag=True):
    """From a rank: its group has gone on without these processes."""

    pids: list[int]


class NewcomersWanted(msgspec.Struct, tag=True):
    """From a rank: its group looks for newcomers. Rank 0 repeats it as long as that lasts."""


class ErrorReport(msgspec.Struct, tag=True):
    """From a rank: the exception that it is dying of."""

    summary: str
    traceback: str
    time: float
    disturbed: bool = False  # It follows from an error that another rank can cause.
    lost: list[int] = []  # The ranks of the PeerLostError that it follows from.
    lost_pid: int | None = None
    awaited_pids: list[int] = []  # Of the ranks that it gave up waiting for.
    pickled: bytes | None = None

    @classmethod
    def of(cls, error: BaseException, pickled: bytes | None = None) -> ErrorReport:
        now = time.monotonic()
        described = traceback.TracebackException.from_exception(error)
        summary = "".join(described.format_exception_only()).strip()
        report = cls(
            valid_text(summary), valid_text("".join(described.format())), now, pickled=pickled
        )
        seen = set()
        link: BaseException | None = error
        while link is not None and id(link) not in seen:
            seen.add(id(link))
            report.disturbed |= isinstance(link, PeerLostError | MismatchError | ClosedError)
            if isinstance(link, CoterieError):
                report.awaited_pids += link._awaited_pids
            if isinstance(link, PeerLostError):
                report.lost, report.lost_pid = [int(rank) for rank in link.ranks], link.pid
                break
            link = link.__cause__ or link.__context__
        return report


Message = (
    Departed | Ready | Go | Done | InitCalled | InWorld | LeftOut | NewcomersWanted | ErrorReport
)
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def encode(message: Message) -> bytes:
    return frame(msgspec.msgpack.encode(message))


def receive(reader: FrameReader) -> Message | None:
    """The next message, if all of it has arrived. Raises EOFError after a hang-up."""
    payload = reader.poll()
    return None if payload is None else _decoder.decode(payload)


def describe(sock: socket.socket, parent: int) -> str:
    """The value of `VARIABLE` for a child of process `parent` that gets `sock` as its launcher
    socket.
    """
    return f"{os.fstat(sock.fileno()).st_ino}:{parent}"


class LauncherSocket:
    """A rank's end. In a forked child it is closed, and neither receives nor sends."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._reader = FrameReader(sock)
        self._lock = threading.Lock()
        self._departed: dict[int, str] = {}
        self._go = False

    @property
    def all_are_ready(self) -> bool:
        """Whether `wait_for_all` has returned."""
        return self._go

    def fileno(self) -> int:
        """A descriptor that is readable when the launcher has sent something."""
        return self._sock.fileno()

    def departed(self) -> dict[int, str]:
        """The ranks that have exited, each with words such as "exited with status 0"."""
        with contextlib.suppress(EOFError, OSError):
            self._read_messages()
        return dict(self._departed)

    def report(self, error: BaseException) -> None:
        """Tell the launcher what this rank is dying of. Only its first report counts."""
        self.send(ErrorReport.of(error))

    def send(self, message: Message) -> None:
        # With the launcher gone there is no one to tell, and this process is about to be killed.
        with self._lock, contextlib.suppress(OSError):
            self._sock.sendall(encode(message), socket.MSG_NOSIGNAL)

    def wait_for_all(self) -> None:
        """Return once every rank has called this. The launcher bounds the wait."""
        self.send(Ready())
        poller = select.poll()
        poller.register(self, select.POLLIN)
        while not self._go:
            poller.poll()
            self._read_messages()

    def _read_messages(self) -> None:
        with self._lock:
            while (message := receive(self._reader)) is not None:
                if isinstance(message, Departed):
                    self._departed[message.rank] = message.how
                elif isinstance(message, Go):
                    self._go = True

    def _disown(self) -> None:
        self._lock = threading.Lock()  # A thread that the fork left behind may hold the old one.
        self._sock.close()


def current() -> LauncherSocket | None:
    """This process's end, or None unless a Coterie launcher started this very process."""
    return _current


def _adopt() -> LauncherSocket | None:
    # A rank's descendants inherit the variable, and those made before this import the socket too.
    try:
        inode, parent = map(int, os.environ[VARIABLE].split(":"))
        status = os.fstat(FD)
    except (KeyError, ValueError, OSError):
        return None
    if not stat.S_ISSOCK(status.st_mode) or status.st_ino != inode or os.getppid() != parent:
        return None
    os.set_inheritable(FD, False)
    sock = socket.socket(fileno=FD)
    sock.setblocking(True)  # Whatever socket.setdefaulttimeout says.
    return LauncherSocket(sock)


def _forget() -> None:
    global _current
    if _current is not None:
        _current._disown()
        _current = None


_current = _adopt()
os.register_at_fork(after_in_child=_forget)
atexit.register(_forget)  # Whoever reports at exit imported this module first, and so runs earlier.
