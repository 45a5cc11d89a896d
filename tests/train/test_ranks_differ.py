"""Whatever must be the same on all ranks is compared, in calls that a step makes anyway."""

import functools

import numpy as np
import pytest
from harness import SHM
from training import adam, assert_same, gradients, model, serial

import coterie
from coterie.train import LossScaler, ShardedOptimizer, _consistency, clip_by_global_norm


def descend(param, grad, state, lr=1):
    param -= lr * grad


def differs(words):
    return pytest.raises(coterie.MismatchError, match=words)


def test_one_scaler_that_differs_is_an_error_on_the_whole_mesh(layout):
    def job(world):
        mesh, is_odd = world.mesh(dp=2, tp=2), world.rank == 3
        usual = LossScaler([]).state_dict()
        for settings, state, words in [
            ({"init_scale": 8}, {}, r"world rank 3\): the scale is 8"),
            ({"growth": 4}, {}, "growth=4"),
            ({"backoff": 0.25}, {}, "backoff=0.25"),
            ({"growth_interval": 5}, {}, "growth_interval=5"),
            ({"patience": 2}, {}, "patience=2"),
            ({}, {"finite_in_a_row": 7}, "7 finite"),
        ]:
            scaler = LossScaler(mesh, **(settings if is_odd else {}))
            if is_odd and state:
                scaler.load_state_dict(usual | state)
            with differs(words):
                scaler.unscale([np.ones(2)])
        x = np.zeros(2)
        optimizer = ShardedOptimizer(mesh["dp"], [x], descend, scaler=scaler)
        with differs("7 finite"):
            optimizer.step([np.ones(2)])
        scaler.load_state_dict(usual)
        assert optimizer.step([scaler.scale(np.ones(2))]) and x.tolist() == [-1, -1]

        sharded = {group: [x] for group in mesh.values()}
        with differs("max_norm=2"):
            clip_by_global_norm([x], 1 + is_odd, sharded=sharded)
        assert x.tolist() == [-1, -1]

    layout.run(job, 4)


def test_an_optimizer_that_differs_at_any_step_changes_nothing():
    def job(world):
        params, alone = model(), world.subgroup([world.rank])
        optimizer = ShardedOptimizer(world, params, adam, lr=0.1)
        optimizer.step(gradients(0, world))
        given, options = gradients(1, world), optimizer.param_groups[0]

        options["lr"] = 0.1 + world.rank
        for call in (functools.partial(optimizer.step, given), optimizer.state_dict):
            with differs("rank 1: parameter group 0 has lr=1.1"):
                call()
        options["lr"] = 0.1
        for limit in (None, 5):
            with differs("max_norm"):
                optimizer.step(given, max_norm=1 if world.rank else limit)
        with differs(r"sharded=\[\[1\]\]"):
            optimizer.step(given, max_norm=1, sharded={alone: [params["bias"]] * world.rank})
        for name in ("table", "half"):
            before = params[name].copy()
            params[name].flat[0] += world.rank
            with differs(f"values of parameter '{name}'"):
                optimizer.step(given)
            params[name][...] = before

        optimizer.step(given)
        assert_same(params, serial(2))

    SHM.run(job, 2)


def test_optimizers_whose_code_differs():
    def job(world):
        rate = 1 + world.rank
        for update in (
            functools.partial(descend, lr=rate),
            lambda param, grad, state: descend(param, grad, state, rate),
        ):
            with differs("steps have the lengths"):
                ShardedOptimizer(world, [np.zeros(2)], update).step([np.ones(2)])
        with differs("parameter 1 is"):
            ShardedOptimizer(world, list(np.zeros((rate, 2))), descend).step([None] * rate)

    SHM.run(job, 2)


def test_ranks_that_loaded_different_states():
    def job(world):
        def stepped(seed):
            optimizer = ShardedOptimizer(world, [np.zeros(4)], adam, lr=0)
            optimizer.step([np.full(4, seed + 1.0)])
            return optimizer

        states = [stepped(seed).state_dict() for seed in range(2)]
        for has_stepped, state in [
            (False, states[world.rank]),
            (False, [states[1], None][world.rank]),
            (True, [states[1], None][world.rank]),
        ]:
            fresh = ShardedOptimizer(world, [np.zeros(4)], adam, lr=0)
            optimizer = stepped(0) if has_stepped else fresh
            if state is not None:
                optimizer.load_state_dict(state)
            with differs("loaded|has taken"):
                optimizer.step([np.ones(4)])
            with differs("loaded|has taken"):
                optimizer.state_dict(root=0)
            with differs("loaded"):
                optimizer.regroup(world)
            optimizer.load_state_dict(states[0])
            optimizer.regroup(world)
            assert optimizer.step([np.ones(4)]) and optimizer.steps == 2

    SHM.run(job, 2)


def test_the_checks_add_no_call_to_a_step():
    def job(world):
        def calls():
            return sum(each["calls"] for each in world.stats()["calls"].values())

        scaler = LossScaler(world)
        optimizer = ShardedOptimizer(world, [np.zeros(2)], descend, scaler=scaler)
        optimizer.step([np.ones(2)])
        before = calls()
        optimizer.step([np.ones(2)], max_norm=1)
        return calls() - before

    # Who has gradients, their reduction, the overflow, the norm, and the parameters.
    assert SHM.run(job, 2) == [5, 5]


def test_a_checksum_sees_every_element_and_their_order():
    x = np.random.default_rng(0).normal(size=(64, 64))
    variants = [x, x.T, x[::-1], -x]
    for at in (0, 1022, 4083, 4095):
        variants.append(x.copy())
        variants[-1].flat[at] = np.nextafter(x.flat[at], 9)
    assert len(set(map(_consistency.checksum, variants))) == len(variants)
    assert _consistency.checksum(np.asfortranarray(x)) == _consistency.checksum(x)
