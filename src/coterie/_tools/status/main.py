"""One run of `coterie status`."""

from __future__ import annotations

import json
from collections.abc import Sequence

from coterie._errors import CoterieError
from coterie._tools.status import diagnosis, display, snapshot
from coterie._tools.status.jobs import RunningJob, job_at, local_jobs


def report(
    wanted: str | None, *, timeout: float, patience: float, recent: int, as_json: bool
) -> str:
    """`wanted` is a job's name, the pid of one of its ranks, or the address of one."""
    if wanted is not None and ":" in wanted:
        jobs, strays = [job_at(wanted, timeout)], {}
    else:
        jobs, unknown = local_jobs(timeout, int(wanted) if wanted and wanted.isdecimal() else None)
        strays = {pid: snapshot.silence(reply, pid)[1] for pid, reply in unknown.items()}
        if wanted is not None:
            strays = {pid: fate for pid, fate in strays.items() if str(pid) == wanted}
            jobs = _choose(jobs, wanted, may_be_none=bool(strays))
    shown = jobs[0] if len(jobs) == 1 else None
    ranks = snapshot.rank_statuses(shown, shown.replies(timeout)) if shown else []
    findings = diagnosis.diagnose(ranks, patience) if shown else []
    if as_json:
        return json.dumps(display.to_json(jobs, strays, shown, ranks, findings), indent=2)
    lines = display.jobs_text(jobs, strays)
    if shown:
        lines += ["", *display.ranks_text(ranks, findings, recent)]
    elif jobs:
        lines += ["", f"To look into one, name it: coterie status {jobs[0].name}"]
    return "\n".join(lines)


def _choose(jobs: Sequence[RunningJob], wanted: str, may_be_none: bool) -> list[RunningJob]:
    chosen = [job for job in jobs if wanted in (job.name, *map(str, job.local.values()))]
    if not chosen and not may_be_none:
        raise CoterieError(
            f"this user has no job on this host with the name or pid {wanted!r}. "
            "Run `coterie status` to list them."
        )
    return chosen
