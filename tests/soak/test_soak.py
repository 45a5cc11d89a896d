"""A short soak, and the proof that each of its checks can fail."""

import re

import pytest
from processes import Processes
from soak import job, sabotage

SHM, TCP, MIXED, LARGE, TORCH = 15, 1, 2, 3, 4  # Seeds of small jobs with these layouts.


def outcome(*args, **options):
    """Jobs mostly wait, so they run side by side, each from a process of its own."""
    try:
        return dict(job.run(*args, **options))
    except job.Failure as failure:
        return str(failure)


@pytest.mark.parametrize(
    "seeds", [(SHM, TCP, MIXED), pytest.param((LARGE, TORCH), marks=pytest.mark.slow)]
)
def test_each_layout_survives_each_fault(seeds):
    faults = ["kill", "pause", "freeze", "blip", "partition", "interrupt", "kill"]
    with Processes() as processes:
        jobs = [processes.start(outcome, seed, faults) for seed in seeds]
        for each in jobs:
            counts = each.value(patience=110)
            assert isinstance(counts, dict), counts
            assert counts["kill"] == 2 and counts["freeze"] == 1 and counts["checked results"] > 50
            assert {"Ctrl-C", "cancellation"} & counts.keys()


@pytest.mark.slow
def test_each_check_can_fail():
    complaints = {
        sabotage.wrong_element: "wrong answer from all_reduce",
        sabotage.late_write: "a late write reached",
        sabotage.needless_error: "an error that the fault doesn't explain",
        sabotage.own_verdict: "two verdicts",
        sabotage.two_groups: "two groups",
        sabotage.leaked_descriptor: "leak, with all groups closed: {'descriptor socket'",
        sabotage.leaked_thread: "leak, with all groups closed: {'thread'",
        sabotage.leaked_mapping: "leak, with all groups closed: {'shared mapping'",
        sabotage.leaked_process: "leak, with all groups closed: {'child process'",
    }
    with Processes() as processes:
        hung = processes.start(outcome, SHM, ["kill"], sabotage.hang, patience=15)
        harms = sabotage.lost_message, sabotage.doubled_message
        mangled = [
            processes.start(outcome, SHM, ["cancel"] * 3, each, patience=15) for each in harms
        ]
        for harm, complaint in complaints.items():
            first_line = f"seed {SHM} (shm, hosts "
            found = processes.start(outcome, SHM, ["kill"] * 2, harm).value(patience=60)
            assert isinstance(found, str) and found.startswith(first_line), (harm, found)
            assert complaint in found.partition("What led up to it")[0], found
        for each in mangled:
            assert re.search("wrong answer from numbered_messages|hang in", each.value(patience=60))
        assert "hang in the recovery" in hung.value(patience=60)
