"""The comparison in benchmarks/: its checks and verdicts can fail, and it runs."""

import importlib
import json
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from manual import ROOT

BENCHMARKS = ROOT / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


@pytest.mark.parametrize(
    ("ours", "bare", "outcome"),
    [
        (5.0, None, "met"),
        (5.1, None, "missed"),
        (5.1, 4.0, "met by the bare-loop allowance"),
        (5.3, 4.0, "missed"),
        (10.5, 11.0, "missed"),
    ],
)
@pytest.mark.parametrize("mean", [False, True])
def test_a_target_is_judged_against_the_fastest_peer(load, ours, bare, outcome, mean):
    times = {"coterie": ours, "intel": 10.0, "mpich": 99.0} | ({"bare": bare} if bare else {})
    row = {name: [t * 1e-6 * drift for drift in (1, 4, 2)] for name, t in times.items()}
    target = load("driver.targets").Target(1.99, [8], mean=mean)
    assert target.judge({8: row}, ["mpich", "intel"]).outcome == outcome


@pytest.mark.parametrize("mean", [False, True])
def test_a_target_is_not_met_by_leaving_sizes_out(load, mean):
    target = load("driver.targets").Target(2, [8, 1024], mean=mean)
    assert target.judge({8: {"coterie": [1], "intel": [9]}}, ["intel"]).outcome == "not judged"


@pytest.mark.parametrize(
    ("small", "large", "outcome"),
    [(0.24, 119, "met"), (0.26, 119, "missed"), (0.24, 121, "missed")],
)
def test_nearness_to_the_bare_loop_is_a_time_or_a_factor(load, small, large, outcome):
    rows = {8: {"coterie": [small * 1e-6], "bare": [0.1e-6]}}
    target = load("driver.targets").NearBareLoop(1.2, 0.15e-6, [8, 1024])
    assert target.judge(rows, []).outcome == "not judged"
    rows[1024] = {"coterie": [large * 1e-6], "bare": [100e-6]}
    assert target.judge(rows, []).outcome == outcome


def test_a_library_that_moves_nothing_is_caught_in_every_collective(load):
    class Idle(load("ranks.library").Library):
        rank, size = 0, 2
        all_reduce = broadcast = lambda *_: len
        all_gather = reduce_scatter = all_to_all = lambda *_: len

    for name, make in load("ranks.cases").CASES.items():
        case = make(Idle(), 64, False)
        case.reset(2)
        case.run()
        assert case.count_wrong() >= 32, name


def test_a_library_that_moves_nothing_is_caught_in_every_everyday_case(load):
    def echo(x, *_, **__):
        return x

    calls = ["all_gather", "all_to_all", "broadcast_object"]
    world = Mock(zeros=np.zeros, all_gather_object=lambda x: [x, x], **dict.fromkeys(calls, echo))
    world.all_reduce = lambda x, async_op=False, **_: Mock() if async_op else x
    cases = dict(load("ranks.everyday").EVERYDAY)
    assert len(cases) == 25
    del cases["barrier"]  # Its check needs a second rank.
    for name, (make, nbytes) in cases.items():
        case = make(Mock(world=world, rank=1, is_mpi=False), nbytes)
        case.reset(2)
        case.run()
        assert case.count_wrong(), name


@pytest.mark.parametrize("other", [[[1.0], [2.0, 3.001]], [[1.0], [2.0]], [[2.0, 3.0], [1.0]]])
def test_programs_must_give_the_same_answer_on_each_rank(load, other):
    compare = load("suites.programs").compare_answers
    answers = {"Coterie": [[1.0], [2.0, 3.0]], "MPICH": [[1.0], [2.0, 3.0 + 1e-12]]}
    compare("solver", answers)
    with pytest.raises(load("driver.job").JobError, match="MPICH and Intel MPI answer solver"):
        compare("solver", answers | {"Intel MPI": other})


@pytest.mark.parametrize(
    ("ours", "outcomes"),
    [
        ({"a": 10, "b": 2}, ["met", "met"]),
        ({"a": 10, "b": 3}, ["met", "missed"]),
        ({"a": 11, "b": 1}, ["missed", "met"]),
        ({"a": 1}, ["not judged", "not judged"]),
        ({"a": 11}, ["missed", "not judged"]),
    ],
)
def test_cases_are_judged_singly_and_on_their_mean(load, ours, outcomes):
    scores = load("driver.scores").Scores(["a", "b"], ["mpich", "intel"], each=0.95, mean=2)
    rows = {case: {"coterie": [t], "mpich": [99], "intel": [10]} for case, t in ours.items()}
    assert [verdict.outcome for verdict in scores.judge(rows)] == outcomes


UNCLAIMED_WORKER = """
import os, signal, time
signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So its child's time is added to no parent's.
if os.fork() == 0:
    while time.process_time() < 0.3:
        pass
    print(flush=True)
    os.read(0, 1)
else:
    try:
        os.wait()
    except ChildProcessError:
        pass
"""


def test_workers_that_nobody_waits_for_are_no_disturbance(load):
    machine = load("driver.machine")
    machine.note_descendants()
    usage, pipe = machine.Usage(), subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", UNCLAIMED_WORKER], stdin=pipe, stdout=pipe) as job:
        job.stdout.readline()
        machine.note_descendants()
    assert usage.seconds() >= 0.25


def test_a_short_run_of_coterie_alone(tmp_path):
    suites = ["all_reduce", "reduce_scatter"]
    options = ["--contenders", "coterie", "--sizes", "8,128K", "--rounds", "2", "--ms", "1"]
    command = [BENCHMARKS / "compare.py", "--suites", ",".join(suites), *options, "--json", "out"]
    done = subprocess.run([sys.executable, *command], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "out").read_text())["suites"]
    for suite in suites:
        rows = results[suite]["data"]["seconds"]
        assert {size: len(row["coterie"]) for size, row in rows.items()} == {"8": 2, "131072": 2}


def test_a_short_run_of_all_cases_and_programs_beside_a_baseline(tmp_path):
    options = ["--contenders", "coterie", "--baseline", sys.executable, "--ranks", "3"]
    options += ["--rounds", "1", "--ms", "0.01", "--json", "out"]
    command = [sys.executable, BENCHMARKS / "compare.py", "--suites", "everyday,programs", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "out").read_text())["suites"]
    for suite, count in (("everyday", 25), ("programs", 5)):
        rows = results[suite]["data"]["seconds"].values()
        assert [list(row) for row in rows] == [["coterie", "baseline"]] * count
