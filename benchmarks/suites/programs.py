"""Whole programs against the MPIs. In each round all contenders must reach the same answer."""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from driver.contenders import LAYER, MPIS, started
from driver.job import Job, JobError, TooSlowError
from driver.report import Result, progress
from driver.rounds import Samples, interleave
from driver.scores import Scores
from driver.settings import Settings
from driver.sweep import PEER_LIMIT_SECONDS
from ranks.programs import PROGRAMS

SCORES = Scores(PROGRAMS, MPIS, each=0.95, mean=1.3)
LAYER_SCORES = Scores(PROGRAMS, MPIS, each=0.9, mean=1.15, subject=LAYER)

NOMINAL_SECONDS = 0.02
"""In rounds of this length a program takes its `STEPS`, and in others proportionally many."""

# With more than two ranks, libraries add floats in different orders.
TOLERANCE = 1e-9

Answer = Sequence[Sequence[float]]
"""A vector from each rank."""


def compare_answers(program: str, answers: Mapping[str, Answer]) -> None:
    for (first, ours), (second, theirs) in itertools.pairwise(answers.items()):
        for rank, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            if len(a) != len(b) or not np.allclose(a, b, TOLERANCE, TOLERANCE):
                raise JobError(f"{first} and {second} answer {program} differently on rank {rank}")


def _measure(jobs: dict[str, Job], program: str, settings: Settings, notes: list[str]) -> Samples:
    """Time one program. An MPI too slow to go on with is stopped and taken out of `jobs`."""
    scale = settings.seconds / NOMINAL_SECONDS
    steps = max(2, round(PROGRAMS[program].STEPS * scale))
    for name, job in list(jobs.items()):
        limit = {"limit": PEER_LIMIT_SECONDS * max(1, scale)} if name in MPIS else {}
        try:
            job.ask("run", **limit, name=program, seed=0, steps=steps)
        except TooSlowError as error:
            if name not in MPIS:
                raise
            notes.append(f"{error} for {program}, and is left out from there on.")
            del jobs[name]

    # Each round has a new input, or a library could reuse what it worked out in the last one.
    seeds = {name: itertools.count(1) for name in jobs}
    answers: dict[str, Answer] = {}

    def run(name: str) -> float:
        job = jobs[name]
        seconds: float = max(job.ask("run", name=program, seed=next(seeds[name]), steps=steps))
        answers[job.name] = [vector for _, vector in sorted(job.ask("answer"))]
        if len(answers) == len(jobs):
            compare_answers(program, answers)
            answers.clear()
        return seconds

    return interleave({name: partial(run, name) for name in jobs}, settings.rounds)


def measure_layer(settings: Settings) -> Result:
    return measure(settings, LAYER_SCORES, "Whole programs written for mpi4py")


def measure(settings: Settings, scores: Scores = SCORES, title: str = "Whole programs") -> Result:
    result = Result(f"{title}, {settings.ranks} rank{'s' * (settings.ranks > 1)}")
    chosen = settings.choose(PROGRAMS)
    names = settings.available((scores.subject, *MPIS), result.notes)
    rows: dict[str, Samples] = {}
    with started(names, settings.ranks, "ranks.programs.timer:ProgramTimer") as jobs:
        for job in jobs.values():
            job.ask("answer")  # So that start-up doesn't count against an MPI's time limit.
        for program in chosen:
            progress(f"  {program}")
            rows[program] = _measure(jobs, program, settings, result.notes)
    if alone := [program for program, row in rows.items() if len(row) < 2]:
        result.notes.append(f"With one contender, no answers were compared: {', '.join(alone)}.")
    scores.report(result, rows, "ms")
    return result
