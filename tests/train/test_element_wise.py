"""An optimizer that would take other steps on shards is refused, and no other."""

import itertools

import numpy as np
import pytest
from harness import SHM

from coterie.train import ShardedOptimizer

norm = np.linalg.norm


def following(direction):
    def update(param, grad, state, lr):
        param -= lr * direction(param, grad, state)

    return update


def after_ten_steps(param, grad, state):
    state["t"] = state.get("t", 0) + 1
    return grad / norm(grad) if state["t"] > 10 else grad


def in_its_state(param, grad, state):
    state["largest"] = max(state.get("largest", 0), abs(grad).max())
    return grad


def test_whatever_looks_beyond_an_element_is_refused():
    def job(world):
        for direction in [
            lambda p, g, _: norm(p) / norm(g) * g,
            lambda p, g, _: g / max(1, norm(g) / 1000),
            lambda p, g, _: g * max(1, 1e-3 / norm(g)),
            lambda p, g, _: np.sign(g) * min(1, 500 / norm(p)),
            lambda p, g, _: g - g.mean(),
            lambda p, g, _: g / abs(g).max(),
            lambda p, g, _: g / len(g),
            lambda p, g, _: g * (np.arange(len(g)) % 2),
            lambda p, g, _: np.roll(g, 1),
            lambda p, g, _: g + p if g.any() else g,
            lambda p, g, _: g / norm(g) + np.random.normal(size=len(g)),
            after_ten_steps,
            in_its_state,
        ]:
            for lr in (1, 1e-8):
                with pytest.raises(TypeError, match="each element"):
                    ShardedOptimizer(world, [np.ones(4, "f4")], following(direction), lr=lr)

    SHM.run(job, 1)


def test_options_that_switch_a_norm_on_are_refused_when_they_do():
    def lars(param, grad, state, lr, trust):
        param -= lr * grad * (norm(param) if trust else 1)

    def job(world):
        x, y = np.ones(4), np.ones(4)
        with pytest.raises(TypeError, match="parameter group 1"):
            groups = [{"params": x}, {"params": y, "trust": True}]
            ShardedOptimizer(world, groups, lars, lr=1, trust=False)
        for start, change in [({"lr": 0, "trust": True}, "lr"), ({"lr": 1, "trust": 0}, "trust")]:
            optimizer = ShardedOptimizer(world, [x], lars, **start)
            optimizer.step([y])
            optimizer.param_groups[0][change] = 0.5
            with pytest.raises(TypeError, match="each element"):
                optimizer.step([y])
            assert optimizer.steps == 1

    SHM.run(job, 2)


def test_a_trial_leaves_no_trace_and_lets_noise_pass():
    def job(world):
        rng, rates, calls = np.random.default_rng(1), list(range(1, 99)), 0

        def noisy(param, grad, state):
            nonlocal calls
            calls += 1
            param -= rates.pop(0) * grad + rng.normal(size=len(grad))
            param -= np.random.normal(size=len(grad))

        np.random.seed(2)
        optimizer = ShardedOptimizer(world, [x := np.zeros(4)], noisy)
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step([np.ones(4)])
        noise = np.random.default_rng(1).normal(size=4), np.random.RandomState(2).normal(size=4)
        assert calls == 1 and (x == -(1 + noise[0]) - noise[1]).all()

    SHM.run(job, 1)


def test_element_wise_rules_of_any_dtype_pass():
    def job(world):
        for dtype, direction in itertools.product(
            ("f2", "f4", "f8", "c8"),
            [
                lambda p, g, _: np.tanh(g.real.astype("f4")),
                lambda p, g, _: g / abs(g) + 0.1 * p,
                lambda p, g, _: np.exp(g),
            ],
        ):
            x = np.zeros(3, dtype)
            assert ShardedOptimizer(world, [x], following(direction), lr=0.1).step([x + 1])

    SHM.run(job, 1)
