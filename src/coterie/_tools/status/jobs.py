"""Which jobs there are, and the replies of all ranks of one."""

from __future__ import annotations

from dataclasses import dataclass, field

from coterie._bootstrap import sockets, token
from coterie._errors import AuthError, CoterieError
from coterie._runtime.failures import Cause
from coterie._runtime.journal import WorldInfo
from coterie._tools.status import discovery
from coterie._tools.status.query import Answer, Endpoint, Reply, ask, ask_all


@dataclass
class RunningJob:
    world: WorldInfo
    key: bytes
    ends: dict[int, tuple[int, str]]  # As in an answer.
    local: dict[int, int] = field(default_factory=dict)  # The pid of each rank on this host.
    silent: dict[int, Reply] = field(default_factory=dict)  # Ranks that needn't be asked again.

    @property
    def name(self) -> str:
        """It begins with a letter, so that it can't be taken for a pid."""
        return f"j{self.world.key:016x}"[:8]

    def replies(self, timeout: float) -> dict[int, Reply]:
        """Query all ranks at once. A rank that is known to be gone is not asked."""
        addresses: dict[int, Endpoint] = {}
        for rank, process in enumerate(self.world.processes):
            if rank in self.local:
                addresses[rank] = process.socket
            # The port of a rank that has exited may be another program's by now.
            elif process.endpoint is not None and not self._has_exited(rank):
                addresses[rank] = process.endpoint
        asked = {rank: each for rank, each in addresses.items() if rank not in self.silent}
        return ask_all(asked, self.key, timeout) | self.silent

    def _has_exited(self, rank: int) -> bool:
        return rank in self.ends and self.ends[rank][0] != Cause.UNREACHABLE


def local_jobs(timeout: float, pid: int | None = None) -> tuple[list[RunningJob], dict[int, Reply]]:
    """This user's jobs on this host, and by pid the ranks of those from which none has answered.

    With `pid`, the other jobs are left alone, unless that process can't say which is its own.
    """
    pids = discovery.local_ranks()
    replies = ask_all({name: name for name in pids if pid in (None, pids[name])}, b"", timeout)
    if pid is not None and any(isinstance(each, TimeoutError) for each in replies.values()):
        replies |= ask_all({name: name for name in pids if name not in replies}, b"", timeout)
    jobs = []
    for name, first in list(replies.items()):
        if name not in replies or not isinstance(first, Answer):
            continue
        jobs.append(job := RunningJob(first.world, first.key, first.ends))
        for rank, process in enumerate(job.world.processes):
            if process.socket in pids:
                job.local[rank] = pids[process.socket]
            if isinstance(reply := replies.pop(process.socket, None), TimeoutError):
                job.silent[rank] = reply
    strays = {pids[name]: each for name, each in replies.items() if not is_gone(each)}
    return sorted(jobs, key=lambda job: min(job.local.values(), default=0)), strays


def job_at(address: str, timeout: float) -> RunningJob:
    """The job of the rank that listens at "host:port", for a holder of its token."""
    host, port = sockets.parse_address(address)
    key = token.status_key(token.find(None))
    try:
        answer = ask((sockets.resolve(host)[0], port), key, timeout)
    except AuthError as error:
        raise AuthError(f"{address}: {error}. Set COTERIE_TOKEN to the job's token.") from None
    except OSError as error:
        raise CoterieError(f"no rank answers at {address}: {error}") from None
    return RunningJob(answer.world, key, answer.ends)


def is_gone(reply: Reply) -> bool:
    """Whether its listener has been closed."""
    return isinstance(reply, ConnectionError)
