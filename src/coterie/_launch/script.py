"""`coterie run`: supervises one Python command on every rank, from the main thread."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from coterie._errors import CoterieError, name_ranks
from coterie._launch import binding
from coterie._launch.blame import find_culprit, lost_by, since_recovery
from coterie._launch.environment import python_command
from coterie._launch.job import GRACE_SECONDS, Job, RankProcess, signal_name
from coterie._launch.options import RestartBudget
from coterie._launch.output import Relay
from coterie._launch.restarts import RestartPolicy
from coterie._launch.sinks import descriptor_sinks
from coterie._launch.watchdog import Watchdog
from coterie._system import cores

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHERS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP)
_READER_SECONDS = 2.0
_ENDING = (
    "ending the job, which has lost a rank. If the program can go on without it, pass "
    "--min-ranks with the fewest that it needs."
)


class Tracer(Protocol):
    def start(self, launch: Callable[..., RankProcess]) -> None:
        """Call `launch(fds=...)`, which starts a rank."""

    def finish(self) -> tuple[bool, list[str]]:
        """Once the ranks have ended: whether there is a trace, and what to tell the user."""


def run_script(
    arguments: Sequence[str],
    size: int,
    *,
    bind: bool = False,
    grace: float = GRACE_SECONDS,
    budget: RestartBudget | None = None,
    tracer: Tracer | None = None,
) -> int:
    """Run `python *arguments` on `size` ranks, and return the launcher's exit status."""
    _fill_closed_descriptors()
    argv = python_command(*arguments)
    cpus = binding.layout(cores.hardware(), size) if bind else [[]] * size
    width = len(str(size - 1))
    relay = Relay(*descriptor_sinks())
    stops: list[int] = []

    def start(rank: int) -> None:
        stdin = 0 if rank == 0 else None
        launch = functools.partial(
            job.start, rank, argv, prefix=f"[{rank:>{width}}] ", stdin=stdin, cpus=cpus[rank]
        )
        if tracer is None:
            launch()
        else:
            tracer.start(launch)

    say = functools.partial(relay.say, "coterie: ")
    try:
        with (
            Job(size, relay, budget.min_ranks if budget else None, Watchdog(None, say)) as job,
            _forwarding_signals(job, stops),
        ):
            for rank in range(size):
                start(rank)
            policy = None
            if budget is not None:
                policy = RestartPolicy(job, budget, start, lambda rank: rank.status == 0, say)
            status, lines = _supervise(job, policy, stops, grace)
    except (OSError, CoterieError) as error:
        status, lines = 1, [f"could not run {size} ranks: {error}"]
    if tracer is not None:
        written, summary = tracer.finish()
        status, lines = status or int(not written), summary + lines
    # A reader that has stalled must not keep alive a launcher that was told to stop.
    patience = _READER_SECONDS if stops else None
    relay.close(patience, "".join(f"coterie: {line}\n" for line in lines))
    return status


def _supervise(
    job: Job, policy: RestartPolicy | None, stops: list[int], grace: float
) -> tuple[int, list[str]]:
    """Wait for the job to end. Returns the exit status and what to tell the user."""
    ranks = job.ranks.values()
    failed: Callable[[RankProcess], bool] | None = None
    if policy is None:
        job.wait_until(lambda: stops or not job.running() or any(rank.status for rank in ranks))
        failed = _failed if any(rank.status for rank in ranks) else None
    elif fatal := policy.follow(grace, unless=lambda: stops):
        failed = since_recovery(job, _failed, fatal)
    if stops:
        job.stop(stops[0], grace, unless=lambda: signal.SIGINT in stops[1:])
        if all(rank.status == 0 for rank in ranks):
            return 0, []
        status, lines = 128 + stops[0], [f"stopped by {signal_name(stops[0])}"]
    elif failed is not None:
        culprit = find_culprit(job, failed, unless=lambda: stops)
        status, lines = _exit_status(culprit), [_explain(job, culprit)]
        if rest := [rank.number for rank in job.running() if rank is not culprit]:
            lines.append(f"stopped {name_ranks(rest)}")
        if job.uses_coterie and (rest or any(lost_by(job, rank) for rank in ranks)):
            lines.insert(0, _ENDING)
        job.stop(signal.SIGTERM, grace, unless=lambda: signal.SIGINT in stops)
    else:
        return 0, []
    if stubborn := [rank.number for rank in job.running()]:
        lines.append(f"killed {name_ranks(stubborn)}, which did not stop when asked")
    return status, lines


def _failed(rank: RankProcess) -> bool:
    return rank.report is not None if rank.status is None else rank.status != 0


def _exit_status(rank: RankProcess) -> int:
    status = rank.status or 1
    return status if status > 0 else 128 - status


def _explain(job: Job, culprit: RankProcess) -> str:
    words = f"rank {culprit.number} (pid {culprit.pid}) "
    words += "failed" if culprit.status is None else culprit.fate
    if culprit.report is None:
        return words
    lost = lost_by(job, culprit)
    if lost is not None and lost.status == 0:
        return (
            f"rank {lost.number} (pid {lost.pid}) {lost.fate} while rank {culprit.number} still "
            "needed it. Every rank must make the same collective calls."
        )
    return f"{words}: {culprit.report.summary}"


@contextlib.contextmanager
def _forwarding_signals(job: Job, stops: list[int]) -> Iterator[None]:
    """Pass signals on while the job waits. The first stop is only added to `stops`."""

    def forward() -> None:
        for number in os.read(wake, 4096):
            if number in _OTHERS or stops:
                job.signal(number)
            if number in _STOPS:
                stops.append(number)
            elif number == signal.SIGTSTP:
                os.kill(os.getpid(), signal.SIGSTOP)
                job.signal(signal.SIGCONT)

    wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    job.watch(wake, forward)
    with contextlib.ExitStack() as restore:
        restore.callback(os.close, wake)
        restore.callback(os.close, waker)
        restore.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(waker))
        for number in _STOPS + _OTHERS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                restore.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield


def _fill_closed_descriptors() -> None:
    """After `<&-` or `>&-`, one of our sockets would otherwise pass for a standard stream."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
