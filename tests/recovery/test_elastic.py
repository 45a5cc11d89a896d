"""coterie.elastic, its example, and the code in docs/recovery.md."""

import os
import random
import re
import signal
import threading

import numpy as np
import pytest
import training
from faulting import die
from harness import SHM, reserved_port
from manual import ROOT, blocks_of, output_of_job
from meetings import Meeting, values

import coterie
from coterie._elastic.snapshot import Snapshot
from coterie.train import ShardedOptimizer


def survivors(outcomes):
    assert not [each.trace for each in outcomes if each.error]
    return [each.value for each in outcomes if each.exitcode is None]


def test_a_half_applied_step_is_undone_and_run_again(layout):
    def work(world):
        total, sizes = np.zeros(2), []
        state = {"total": total, "steps": []}

        def step(group, state):
            number = len(state["steps"])
            state["steps"].append(number)
            total[0] += 1
            if (number, group.generation, group.rank) == (2, 0, 0):
                die()
            # At first ranks 2 and 3 finish the step that rank 1 fails.
            (group if group.generation else group.mesh(a=2, b=2)["b"]).barrier()
            total[1] += 1
            if (number, group.generation, group.rank) == (4, 1, 1):
                die()  # The others have done this step, and it counts.
            return number == 5 and group.rank == 1

        group = coterie.elastic(world, lambda group: sizes.append(group.size), step, state, size=1)
        assert state["total"] is total
        return state["steps"], total.tolist(), sizes, group.ranks

    expected = ([0, 1, 2, 3, 4, 5], [6, 6], [4, 3, 2], [1, 3])
    assert survivors(layout.outcomes(work, 4)) == [expected] * 2


@pytest.mark.parametrize("seed", range(2))
def test_a_sharded_optimizer_has_the_serial_bits_after_kills_at_any_moment(layout, seed):
    rng = random.Random(seed)
    kills = [(rng.randrange(5 - count), rng.uniform(0, 0.004)) for count in range(3)]

    def work(world):
        params, state = training.model(), {"step": 0}
        optimizer = ShardedOptimizer(world, params, training.adam, replicas=2, lr=0.1)

        def step(group, state):
            if group.generation < 3 and group.rank == kills[group.generation][0]:
                threading.Timer(kills[group.generation][1], die).start()
            optimizer.step(training.gradients(state["step"], group))
            state["step"] += 1
            return group.generation == 3

        coterie.elastic(world, lambda g: optimizer.regroup(g, steps=state["step"]), step, state)
        training.assert_same(params, training.serial(state["step"]))
        return state["step"]

    first, second = survivors(layout.outcomes(work, 5))
    assert first == second


def count_to_three_ranks(group):
    state = {"step": 0, "weights": np.zeros(3), "origin": os.getpid()}
    weights, seen = state["weights"], []

    def step(group, state):
        state["weights"] += group.all_reduce(1.0, "max")
        state["step"] += 1
        return group.size == 3

    coterie.elastic(group, lambda group: seen.append(state["step"]), step, state, size=3)
    assert (weights == state["step"]).all()
    return state["origin"], seen[-1], state["step"]


def test_a_newcomer_is_taken_in_between_steps_and_gets_the_state_before_setup():
    with reserved_port() as port, Meeting("127.0.0.1", port) as job:
        ranks = job.ranks(2, count_to_three_ranks)
        address, token = job.address, job.token
        ranks.append(job.start(lambda: count_to_three_ranks(coterie.join(address, token=token))))
        results = values(ranks)
    steps = results[0][2]
    assert steps > 1
    assert results == [(ranks[rank].pid, steps - 1, steps) for rank in (0, 1, 0)]


def test_what_elastic_does_not_recover_from():
    def work(world):
        def wait_in_vain(group, state):
            state["tries"] = tries.append(None)
            group.barrier()
            return group.recv(1 - group.rank, timeout=0.01)

        tries, state = [], {}
        with pytest.raises((coterie.DeadlineError, coterie.PeerLostError), match="tried 3 times"):
            coterie.elastic(world.subgroup([0, 1]), None, wait_in_vain, state)
        assert len(tries) == 3 and state == {}
        with pytest.raises(ZeroDivisionError):
            coterie.elastic(world, None, lambda *_: 1 / 0, {})
        with pytest.raises(TypeError, match="what step returns must be True or False"):
            coterie.elastic(world, None, lambda *_: 0.25, {})
        with pytest.raises(TypeError, match="state must be a dict"):
            coterie.elastic(world, None, print, [])

    SHM.run(work, 2)


def test_a_snapshot_restores_in_place_and_untangles_aliases():
    first, second = np.zeros(2), np.ones(2)
    log = [first]
    state = {"a": first, "b": second, "log": log, "pair": (second, 1), "rng": random.Random(1)}
    snapshot = Snapshot(state)
    for _ in range(2):
        first += 5
        log.append(state.pop("rng").random())
        state |= {"a": second, "new": 1}
        snapshot.restore()
        assert list(state) == ["a", "b", "log", "pair", "rng"] and len(log) == 1
        assert state["a"] is log[0] is first and state["b"] is second and state["log"] is log
        assert (first.tolist(), second.tolist()) == ([0, 0], [1, 1])
    assert state["rng"].random() == random.Random(1).random()

    blank = {"a": first, "b": first, "stale": 1}
    newcomers = Snapshot(blank)
    newcomers.content = Snapshot({"a": np.full(2, 3.0), "b": np.full(2, 4.0)}).content
    newcomers.restore()
    assert blank["a"] is first
    assert {key: x.tolist() for key, x in blank.items()} == {"a": [3, 3], "b": [4, 4]}


@pytest.mark.slow
def test_a_snapshot_restores_torch_modules_and_optimizers():
    torch = pytest.importorskip("torch")
    model, extra = torch.nn.Linear(2, 1), torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([*model.parameters(), extra], lr=0.1, momentum=0.9)

    def step():
        optimizer.zero_grad()
        (model(torch.ones(2)) * extra).sum().backward()
        optimizer.step()
        return model.weight.tolist(), extra.tolist()

    step()
    snapshot = Snapshot({"model": model, "optimizer": optimizer, "extra": extra})
    expected = step()
    for _ in range(2):
        snapshot.restore()
        assert step() == expected


def test_the_example_loses_no_step():
    output = output_of_job(4, "--max-restarts", 3, ROOT / "examples/elastic_training.py")
    assert "generation 6: " in output
    assert float(re.search(r"200 steps; distance from the serial run: (\S+)", output)[1]) < 1e-12


@pytest.mark.parametrize("block", range(2))
def test_the_docs_programs_outlast_a_kill(tmp_path, block):
    source = blocks_of("docs/recovery.md")[block]
    sabotage = f"""
import os, coterie
reduce, calls = coterie.Group.all_reduce, iter(range(1000))
def fatal(group, *args):
    if (next(calls), group.rank, group.generation) == (5, 0, 0):
        os.kill(os.getpid(), {signal.SIGKILL.value})
    return reduce(group, *args)
coterie.Group.all_reduce = fatal
"""
    (tmp_path / "main.py").write_text(sabotage + source)
    lines = sorted(output_of_job(3, "--max-restarts", 1, tmp_path / "main.py").splitlines())
    assert lines == [f"[{rank}] 100 [300. 300.]" for rank in range(3)]
