"""Starts a job's ranks on this host, and tracks their messages and exits."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import selectors
import signal
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from coterie._bootstrap import launcher_socket
from coterie._launch.environment import job_environment, rank_environment
from coterie._launch.output import Relay
from coterie._launch.reaper import Reaper, socket_pair
from coterie._launch.watchdog import Watchdog
from coterie._system import processes
from coterie._system.waiting import wait_until
from coterie._system.wire import FrameReader

GRACE_SECONDS = 5.0
"""How long ranks have to obey a signal that asks them to stop."""


@dataclass(eq=False)
class RankProcess:
    """What the launcher knows of one process."""

    number: int
    pid: int
    is_newcomer: bool = False  # It replaces a rank of a world that had started.
    in_world: bool = False
    left_out: bool = False  # The others have agreed to go on without it.
    ready: bool = False
    done: bool = False
    report: launcher_socket.ErrorReport | None = None
    status: int | None = None  # The exit status, or minus the signal. None while it runs.
    exit_time: float = math.inf
    frozen_for: float | None = None  # The timeout for which the launcher has killed it.

    @property
    def is_waiting(self) -> bool:
        return self.is_newcomer and not self.in_world

    @property
    def fate(self) -> str:
        """How it ended, in words that follow "rank 2"."""
        if self.frozen_for is not None:
            return f"was frozen for {self.frozen_for:g} s (as by SIGSTOP) and was killed"
        if self.status is None:
            return "is still running"
        if self.status >= 0:
            return f"exited with status {self.status}"
        return f"was killed by {signal_name(-self.status)}"


@dataclass
class _Connection:
    sock: socket.socket
    reader: FrameReader
    unsent: bytearray = field(default_factory=bytearray)


class Job:
    """Starts ranks and follows them. Closing it kills what is left, descendants included.

    `ranks` changes only inside `start` and the calls that wait. One thread uses a job at a time.
    With `min_ranks` the job may outlast a failure, and it is for a `RestartPolicy` to tell ranks of
    exits. With `watchdog`, the calls that wait kill ranks that are frozen, and warn of slow ones.
    """

    def __init__(
        self,
        size: int,
        relay: Relay,
        min_ranks: int | None = None,
        watchdog: Watchdog | None = None,
    ) -> None:
        self.size = size
        self.ranks: dict[int, RankProcess] = {}
        self.history: list[RankProcess] = []  # Those that have been replaced too.
        self.has_started = False  # Its first world has, so any further rank is a newcomer.
        self.wants_ranks = False  # Its group has said that it looks for newcomers.
        self.uses_coterie = False  # A rank has called `init`.
        self._watchdog = watchdog
        self._is_elastic = min_ranks is not None
        self._relay = relay
        self._env = job_environment(size, min_ranks)
        self._links: dict[RankProcess, _Connection] = {}
        self._selector = selectors.PollSelector()  # Unlike epoll, it shares nothing with forks.
        self._reaper = Reaper()
        self.watch(self._reaper.fileno(), self._note_exits)

    def __enter__(self) -> Job:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(
        self,
        number: int,
        argv: Sequence[str],
        *,
        prefix: str = "",
        stdin: int | None = None,
        fds: Iterable[int] = (),
        cpus: Iterable[int] = (),
    ) -> RankProcess:
        """Start a rank.

        It finds `fds` from `launcher_socket.FIRST_EXTRA_FD` up, and runs on any `cpus`.
        """
        is_newcomer = self.has_started
        with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as on_failure:
            ours, theirs = socket_pair()
            on_failure.enter_context(ours)
            cleanup.enter_context(theirs)
            if stdin is None:
                stdin = cleanup.enter_context(open(os.devnull, "rb")).fileno()
            env = self._env | rank_environment(number, is_newcomer)
            env[launcher_socket.VARIABLE] = launcher_socket.describe(theirs, self._reaper.pid)
            fds = [stdin, *self._relay.pipes(prefix, cleanup), theirs.fileno(), *fds]
            pid = self._reaper.start(argv, env, fds, cpus)
            on_failure.pop_all()
        rank = self.ranks[number] = RankProcess(number, pid, is_newcomer)
        self.history.append(rank)
        self._links[rank] = _Connection(ours, FrameReader(ours))
        self.watch(ours.fileno(), functools.partial(self._exchange, rank))
        return rank

    def running(self) -> list[RankProcess]:
        return [rank for rank in self.ranks.values() if rank.status is None]

    def watch(self, fd: int, callback: Callable[[], None]) -> None:
        """Have the calls that wait run `callback` whenever `fd` is readable."""
        self._selector.register(fd, selectors.EVENT_READ, callback)

    def wait_until(self, condition: Callable[[], object], timeout: float = math.inf) -> bool:
        """Follow the ranks until `condition` holds. False means that the timeout came first."""
        self._note_exits()  # Some may have been read during `start`.
        return wait_until(condition, self._listen, time.monotonic() + timeout)

    def tell_all(self, message: launcher_socket.Message) -> None:
        """Send `message` to every rank, without waiting for any to read it."""
        data = launcher_socket.encode(message)
        for rank, link in list(self._links.items()):
            link.unsent += data
            self._exchange(rank)

    def signal(self, number: int, only: Sequence[RankProcess] | None = None) -> None:
        ranks = [rank for rank in self.running() if only is None or rank in only]
        self._reaper.signal([rank.pid for rank in ranks], number)

    def stop(self, number: int, grace: float, unless: Callable[[], object] = bool) -> None:
        """Signal the ranks and give them `grace` seconds to exit, or until `unless` holds."""
        self.signal(number)
        self.signal(signal.SIGCONT)  # A stopped process handles no signal.
        self.wait_until(lambda: not self.running() or unless(), grace)

    def close(self) -> None:
        try:
            self._reaper.close()
        finally:
            for rank in list(self._links):
                self._hang_up(rank)
            self._selector.close()

    def _listen(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            key.data()
        if self._watchdog is not None and self._watchdog.is_due():
            self._look_for_freezes(self._watchdog)

    def _look_for_freezes(self, watchdog: Watchdog) -> None:
        self._reaper.wake()  # While it is stopped, no exit is reported.
        members = [rank for rank in self.running() if not (rank.is_waiting or rank.left_out)]
        # Under `spawn` all ranks load, then all work, and then all exit.
        awaited = (
            [r for r in members if not r.ready] or [r for r in members if not r.done] or members
        )
        # While one rank runs, the job moves, and that rank's own deadlines deal with the others.
        stopped = awaited if all(processes.is_stopped(rank.pid) for rank in awaited) else []
        for rank in watchdog.frozen(stopped):
            rank.frozen_for = watchdog.timeout
            self.signal(signal.SIGKILL, [rank])
        has_finished = any(rank.done or rank.status == 0 for rank in self.ranks.values())
        slow = awaited if has_finished or stopped else []
        watchdog.warn_of([rank.number for rank in slow], bool(stopped))

    def _note_exits(self) -> None:
        for pid, status, when in self._reaper.exits():
            rank = next(rank for rank in self.running() if rank.pid == pid)
            self._exchange(rank)  # What it said comes before its exit.
            self._hang_up(rank)
            rank.status, rank.exit_time = status, when
            if not self._is_elastic:
                self.tell_all(launcher_socket.Departed(rank.number, rank.fate))

    def _exchange(self, rank: RankProcess) -> None:
        if (link := self._links.get(rank)) is None:
            return
        try:
            if link.unsent:
                flags = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
                del link.unsent[: link.sock.send(link.unsent, flags)]
        except BlockingIOError:
            pass
        except ConnectionError:
            link.unsent.clear()
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if link.unsent else 0)
        self._selector.modify(link.sock, events, self._selector.get_key(link.sock).data)
        try:
            while (message := launcher_socket.receive(link.reader)) is not None:
                match message:
                    case launcher_socket.Ready():
                        rank.ready = True
                    case launcher_socket.Done():
                        rank.done = True
                    case launcher_socket.InitCalled(timeout):
                        if self._watchdog is not None:
                            longest = max(timeout, self._watchdog.timeout)
                            self._watchdog.timeout = longest if self.uses_coterie else timeout
                        self.uses_coterie = True
                    case launcher_socket.InWorld(in_world):
                        rank.in_world, rank.left_out, self.has_started = in_world, False, True
                        # A group that takes in a newcomer has got over all failures so far.
                        for each in self.history if rank.is_newcomer and in_world else ():
                            each.left_out |= each.status is not None
                    case launcher_socket.LeftOut(pids):
                        for each in self.history:
                            each.left_out |= each.pid in pids and each.in_world
                    case launcher_socket.NewcomersWanted():
                        self.wants_ranks = True
                    case launcher_socket.ErrorReport() if rank.report is None:
                        rank.report = message
        except EOFError:
            self._hang_up(rank)

    def _hang_up(self, rank: RankProcess) -> None:
        if (link := self._links.pop(rank, None)) is not None:
            self._selector.unregister(link.sock)
            link.sock.close()


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
