"""A job at one moment: each rank's calls, and whom they wait for. `--json` prints these."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from coterie._bootstrap.rank_info import TcpAddress
from coterie._runtime import failures, journal
from coterie._runtime.failures import Cause
from coterie._runtime.journal import Action, GroupInfo, Mode, State
from coterie._system import processes
from coterie._tools.status.jobs import RunningJob, is_gone
from coterie._tools.status.query import Answer, Reply


@dataclass(eq=False)
class CallStatus:
    """A call in a rank's journal. Ranks are the job's, except in `text`, which is as passed."""

    rank: int
    text: str
    group: str
    key: int
    number: int | None  # Of a collective.
    action: int
    mode: Mode
    state: State
    signature: int
    tag: int | None
    peer: int | None
    seconds: float = 0.0
    waits_for: list[int] = field(default_factory=list)

    @property
    def name(self) -> str:
        return journal.name_of(self.text)

    @property
    def blocks(self) -> bool:
        return self.mode != Mode.ASYNC

    @property
    def receives(self) -> bool:
        return self.action in (Action.RECEIVE, Action.PROBE)

    @property
    def title(self) -> str:
        what = self.text if self.number is None else f"call {self.number} ({self.name})"
        if self.number == 0:
            what = "the last step of init"
        return what if self.group == "world" else f"{what} of group {self.group!r}"

    def takes(self, send: CallStatus) -> bool:
        """Whether this is a receive that matches that call."""
        return (
            self.receives
            and send.action == Action.SEND
            and (send.key, send.peer) == (self.key, self.rank)
            and self.peer in (None, send.rank)
            and self.tag in (None, send.tag)
        )


@dataclass
class RankStatus:
    number: int
    host: str
    pid: int
    address: str | None
    state: str = "running"  # Or "frozen", "dead", "left" or "unreachable".
    fate: str = ""  # The same in words, which follow "rank 2".
    calls: list[CallStatus] = field(default_factory=list)  # Under way; those that block come first.
    recent: list[CallStatus] = field(default_factory=list)  # Over; the latest is last.
    missed: int = 0

    @property
    def answers(self) -> bool:
        return self.state == "running"


def rank_statuses(job: RunningJob, replies: Mapping[int, Reply]) -> list[RankStatus]:
    """Each rank's status, from the replies of those that answered."""
    answers = {
        rank: reply
        for rank, reply in replies.items()
        if isinstance(reply, Answer) and reply.rank == rank and reply.world.key == job.world.key
    }
    ends = dict(job.ends)
    for answer in answers.values():
        ends |= {rank: end for rank, end in answer.ends.items() if _says_more(end, ends.get(rank))}
    reader = _Reader(job.world.key, answers)
    ranks = []
    for number, process in enumerate(job.world.processes):
        address = None if process.endpoint is None else str(TcpAddress(*process.endpoint))
        rank = RankStatus(number, process.host, process.pid, address)
        if number in answers:
            reader.fill(rank)
        else:
            rank.state, rank.fate = _fate(
                replies.get(number), ends.get(number), job.local.get(number)
            )
        ranks.append(rank)
    return ranks


def silence(reply: Reply | None, pid: int | None) -> tuple[str, str]:
    """The state and fate of a rank that has not answered. `pid` is given if it is on this host."""
    if not isinstance(reply, TimeoutError | BlockingIOError):
        return "unreachable", f"can't be asked: {reply}"
    if pid is None:
        return "frozen", "does not answer: it is frozen, or cut off from this host"
    if processes.is_stopped(pid):
        return "frozen", "is frozen: a signal or a debugger has stopped it"
    return "frozen", "does not answer: it is frozen, or still in init"


def _says_more(end: tuple[int, str], known: tuple[int, str] | None) -> bool:
    return known is None or end[0] in (Cause.DIED, Cause.LEFT)


def _fate(reply: Reply | None, end: tuple[int, str] | None, pid: int | None) -> tuple[str, str]:
    if end is None and not (reply is None or is_gone(reply) or isinstance(reply, Answer)):
        return silence(reply, pid)
    cause, text = end or (Cause.VANISHED, "")
    fate = failures.fate(failures.Blame(0, cause, text, "", 0))
    if cause == Cause.UNREACHABLE:
        return "unreachable", fate
    return "left" if cause == Cause.LEFT and not text else "dead", fate


class _Reader:
    """Turns entries into calls. A process's journal has the groups of its other worlds too."""

    def __init__(self, world: int, answers: Mapping[int, Answer]) -> None:
        self._world, self._answers = world, answers
        self._groups: dict[int, GroupInfo] = {}
        self._numbers: dict[tuple[int, int], int] = {}
        for rank, answer in answers.items():
            self._groups |= answer.groups
            for group in answer.groups.values():
                self._numbers[group.world, group.ranks[group.member]] = rank
        self._members = functools.cache(self._find_members)
        self._absent = functools.cache(self._find_absent)

    def fill(self, rank: RankStatus) -> None:
        answer = self._answers[rank.number]
        rank.missed = answer.missed
        for entry in answer.entries:
            call = self._call(rank.number, entry)
            if call.state == State.OPEN:
                call.seconds = (answer.now - int(entry["began"] or answer.now)) / 1e9
                call.waits_for = self._awaited(call)
                rank.calls.append(call)
            elif call.mode != Mode.WAITING and call.number != 0:
                rank.recent.append(call)
        awaited = {(c.key, c.number, c.text) for c in rank.calls if c.mode == Mode.WAITING}
        rank.calls = [c for c in rank.calls if c.blocks or (c.key, c.number, c.text) not in awaited]
        rank.calls.sort(key=lambda call: not call.blocks)

    def _call(self, rank: int, entry: Any) -> CallStatus:
        key, action = int(entry["group"]), int(entry["action"])
        return CallStatus(
            rank,
            journal.words(entry["text"], entry["length"]),
            self._groups[key].name if key in self._groups else "(closed)",
            key,
            int(entry["number"]) if action == Action.COLLECTIVE else None,
            action,
            Mode(entry["mode"]),
            State(entry["state"]),
            int(entry["signature"]),
            None if entry["any_tag"] else int(entry["tag"]),
            self._members(key).get(int(entry["member"])),
        )

    def _awaited(self, call: CallStatus) -> list[int]:
        if call.number is not None:
            return self._absent(call.key, call.number)
        if call.peer is not None:
            return [call.peer]
        members = self._members(call.key).values() if call.receives else ()
        return sorted(rank for rank in members if rank != call.rank)

    def _find_members(self, key: int) -> dict[int, int]:
        """Each member's rank in the job, if it has one."""
        if (group := self._groups.get(key)) is None:
            return {}
        return {
            member: self._numbers.get((group.world, rank), rank)
            for member, rank in enumerate(group.ranks)
            if group.world == self._world or (group.world, rank) in self._numbers
        }

    def _find_absent(self, key: int, number: int) -> list[int]:
        """The members that have not entered a collective, or that don't say."""
        return sorted(
            rank
            for rank in self._members(key).values()
            if rank not in self._answers or self._answers[rank].entered.get(key, -1) < number
        )
