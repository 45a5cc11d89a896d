"""What `coterie status` prints: tables for people, and JSON for programs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from coterie._errors import name_ranks
from coterie._runtime.journal import State
from coterie._tools.status.diagnosis import Diagnosis
from coterie._tools.status.jobs import RunningJob
from coterie._tools.status.snapshot import CallStatus, RankStatus

_JSON_VERSION = 1
_MOST_CALLS = 4


def jobs_text(jobs: Sequence[RunningJob], strays: Mapping[int, str]) -> list[str]:
    rows = [[job.name, len(job.world.processes), _pids(job), job.world.command] for job in jobs]
    lines = _table(["job", "ranks", "pids here", "command"], rows) if jobs else []
    lines += [f"pid {pid} is a rank, and {fate}" for pid, fate in strays.items()]
    return lines or ["This user has no Coterie job on this host."]


def ranks_text(
    ranks: Sequence[RankStatus], findings: Sequence[Diagnosis], recent: int
) -> list[str]:
    rows: list[list[object]] = []
    for rank in ranks:
        past = [[_call_text(call)] for call in rank.recent[-recent:] if recent]
        lines = [*_present(rank), *reversed(past)]
        rows.append([rank.number, rank.host, rank.pid, *lines[0]])
        rows += [["", "", "", *line] for line in lines[1:]]
    table = _table(["rank", "host", "pid", "call", "for", "waits for"], rows)
    return [*table, "", *(finding.text for finding in findings)]


def to_json(
    jobs: Sequence[RunningJob],
    strays: Mapping[int, str],
    shown: RunningJob | None,
    ranks: Sequence[RankStatus],
    findings: Sequence[Diagnosis],
) -> dict[str, Any]:
    return {
        "version": _JSON_VERSION,
        "jobs": [
            {
                "job": job.name,
                "size": len(job.world.processes),
                "pids": list(job.local.values()),
                "command": job.world.command,
            }
            for job in jobs
        ],
        "silent_pids": list(strays),
        "job": shown and shown.name,
        "ranks": [_rank_json(rank) for rank in ranks],
        "verdict": [finding._asdict() for finding in findings],
    }


def _present(rank: RankStatus) -> list[list[str]]:
    if not rank.answers:
        return [[f"({rank.state})"]]
    lines = [
        [_call_text(call), f"{call.seconds:.1f} s", _awaited(call)]
        for call in rank.calls[:_MOST_CALLS]
    ]
    if len(rank.calls) > _MOST_CALLS:
        lines.append([f"and {len(rank.calls) - _MOST_CALLS} more{' at least' * bool(rank.missed)}"])
    return lines or [[f"none, after {rank.recent[-1].title}" if rank.recent else "none"]]


def _call_text(call: CallStatus) -> str:
    number = "" if call.number is None else f" #{call.number}"
    state = "" if call.state == State.OPEN else f"{call.state.name.lower()}: "
    return f"{state}{call.group}{number} {call.text}{'' if call.blocks else ', async'}"


def _awaited(call: CallStatus) -> str:
    if call.receives and len(call.waits_for) > 1:
        return f"any of {name_ranks(call.waits_for)}"
    return name_ranks(call.waits_for) if call.waits_for else ""


def _pids(job: RunningJob) -> str:
    pids = list(map(str, job.local.values()))
    return " ".join(pids if len(pids) <= 4 else [*pids[:3], "..."])


def _table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [[*map(str, row), *[""] * (len(heads) - len(row))] for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _rank_json(rank: RankStatus) -> dict[str, Any]:
    return {
        "rank": rank.number,
        "host": rank.host,
        "pid": rank.pid,
        "address": rank.address,
        "state": rank.state,
        "calls": [
            _call_json(call) | {"seconds": call.seconds, "waits_for": call.waits_for}
            for call in rank.calls
        ],
        "recent": [_call_json(call) | {"outcome": call.state.name.lower()} for call in rank.recent],
    }


def _call_json(call: CallStatus) -> dict[str, Any]:
    return {
        "name": call.name,
        "text": call.text,
        "group": call.group,
        "number": call.number,
        "blocking": call.blocks,
    }
