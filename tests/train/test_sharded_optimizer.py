import copy
import pathlib
import pickle

import numpy as np
import pytest
from harness import SHM
from training import adam, assert_same, gradients, model, serial

import coterie
from coterie.train import LossScaler, ShardedOptimizer


def descend(param, grad, state, lr=1):
    param -= lr * grad


def train(world, steps, state=None, **options):
    params = model() if state is None else serial(state["steps"])
    optimizer = ShardedOptimizer(world, params, adam, lr=0.1 if state is None else 9, **options)
    if state is not None:
        optimizer.load_state_dict(state)
    for step in range(optimizer.steps, steps):
        assert optimizer.step(gradients(step, world))
    assert_same(params, serial(steps))
    return optimizer


def test_it_has_the_bits_of_the_serial_run(layout):
    def job(world):
        for replicas in (1, 2, 7):
            train(world, 4, replicas=replicas)

    layout.run(job, 3)


def test_a_rank_holds_its_share_of_the_state():
    def job(world, replicas):
        seen = []
        params = [np.zeros(length, np.float32) for length in (1000, 1, 199)]
        optimizer = ShardedOptimizer(
            world, params, lambda param, grad, state: seen.append(len(param)), replicas=replicas
        )
        optimizer.step(params)
        return sum(seen)

    assert SHM.run(job, 4, 1) == [300] * 4
    assert SHM.run(job, 4, 2) == [600] * 4


def test_state_loads_on_another_number_of_ranks():
    states = SHM.run(lambda world: train(world, 3).state_dict(root=1), 3)
    assert states[0] is None and states[2] is None
    for size in (1, 2, 10):  # With 10, some ranks have nothing of a dtype.
        SHM.run(lambda world: train(world, 5, states[1], replicas=2).steps, size)


def test_state_of_version_1_loads():
    state = pickle.loads((pathlib.Path(__file__).parent / "stored/optimizer-1.pickle").read_bytes())
    assert (state["version"], state["steps"]) == (1, 3)
    SHM.run(lambda world: train(world, 5, state).steps, 2)


def test_bad_state_is_refused_whole():
    def job(world):
        params = serial(2)
        optimizer = ShardedOptimizer(world, params, adam, lr=0.1)
        optimizer.load_state_dict(train(world, 2).state_dict())
        other = train(world, 1).state_dict()
        for damage, words in [
            (lambda s: s.update(version=2), "version 2"),
            (lambda s: s.update(LossScaler([]).state_dict()), "not the state of a Sharded"),
            (lambda s: s.update(optimizer="SGD"), "SGD there and a function here"),
            (lambda s: s.pop("steps"), "damaged.*steps"),
            (lambda s: s["params"].pop(), "5 there and 6 here"),
            (lambda s: s["param_groups"].append({}), "groups is 2 there"),
            (lambda s: s["params"][4].update(shape=[4, 2]), r"'wide' is float64\[4, 2\] there"),
            (lambda s: s["params"][4].update(name="narrow"), "narrow there and wide here"),
            (lambda s: s["params"][5]["state"].update(m=np.ones(8)), r"'half'.*shape \(8,\)"),
            (lambda s: s["params"][5].update(float32=None), "'half' is damaged"),
            (lambda s: s["params"][5]["float32"].fill(0), "not what was saved"),
            (lambda s: s["params"][0]["state"]["m"].put(20, 1), "not what was saved"),
            (lambda s: s["params"][0]["state"].clear(), "not what was saved"),
            (lambda s: s["params"][0]["state"].pop("v"), "lacks the entry 'v'"),
            (lambda s: s["param_groups"][0].clear(), "'lr' is missing"),
            (lambda s: s["param_groups"][0].update(lr="0.1"), "must be a number"),
            (lambda s: s["param_groups"][0].update(lr=np.nan), "'lr' is NaN"),
            (lambda s: s["param_groups"][0].update(lr=np.inf), "not finite"),
            (lambda s: s["param_groups"][0].update(lr=None), "raised TypeError"),
            (lambda s: s["param_groups"][0].update(rate=1), "unexpected keyword"),
        ]:
            damage(state := copy.deepcopy(other))
            with pytest.raises(ValueError, match=words):
                optimizer.load_state_dict(state)
        optimizer.step(gradients(2, world))
        assert_same(params, serial(3))

    SHM.run(job, 2)


def test_a_state_without_checksums_is_examined():
    def job(world):
        good = train(world, 2).state_dict()
        for param in good["params"]:
            del param["checksum"]
        optimizer = ShardedOptimizer(world, model(), adam, lr=0.1)
        size = good["params"][0]["state"]["m"].size
        for name, entry, words in [
            ("m", None, "'m' is None, not a vector of float"),
            ("m", 0.5, "'m' is a number"),
            ("m", np.ones(size, int), "a vector of int"),
            ("m", np.ones(size, object), "'table' is damaged"),
            ("m", np.where(np.arange(size) == 9, np.nan, 0), "holds a NaN"),
            ("m", np.where(np.arange(size) == 9, np.inf, 0), "not finite"),
            ("v", np.where(np.arange(size) == 9, -1.0, 1), "not finite"),
            ("t", -3, "counts steps"),
            ("t", np.ones(size), "not a number"),
        ]:
            state = copy.deepcopy(good)
            state["params"][0]["state"][name] = entry
            with pytest.raises(ValueError, match=words):
                optimizer.load_state_dict(state)
        assert optimizer.steps == 0
        good["param_groups"][0]["lr"] = 0
        optimizer.load_state_dict(good)

    SHM.run(job, 1)


def test_a_saved_state_is_apart_from_the_optimizers():
    def job(world):
        first = train(world, 2)
        state = first.state_dict()
        saved = pickle.dumps(state)
        first.step(gradients(2, world))
        train(world, 4, state)
        assert pickle.dumps(state) == saved

    for size in (1, 2):
        SHM.run(job, size)


def test_the_scaler_and_clipping_see_the_whole_mesh(layout):
    def job(world):
        mesh = world.mesh(dp=2, tp=2)
        dp, tp = mesh["dp"], mesh["tp"]
        copied, split = params = [np.zeros(3, np.float16), np.zeros(1)]
        scaler = LossScaler(tp, 1024)  # The optimizer adds its own group.
        optimizer = ShardedOptimizer(dp, params, descend, scaler=scaler, replicas=2)
        for culprit in (3, None):
            scaled = [
                scaler.scale(x) for x in (np.float16([2, 4, 2]), np.array([6.0 + 2 * tp.rank]))
            ]
            scaled[1] *= 2 * dp.rank
            if world.rank == culprit:
                scaled[0][0] = np.inf
            stepped = optimizer.step(scaled, max_norm=124**0.5 / 2, sharded={tp: [split]})
            assert stepped == (culprit is None) == copied.any()
        assert (scaler.loss_scale, optimizer.steps, optimizer.grad_norm) == (512, 2, 124**0.5)
        assert (copied.tolist(), split.tolist()) == ([-1, -2, -1], [-3 - tp.rank])

    layout.run(job, 4)


def test_groups_edits_sparse_gradients_and_small_steps():
    def job(world):
        table, half = np.zeros((2, 4)).T, np.ones(4, np.float16)
        groups = [{"params": [table], "lr": 2}, {"params": half}]
        optimizer = ShardedOptimizer(world, groups, descend, lr=2**-13)
        rows = coterie.SparseRows([3, 3], np.ones((2, 2)), 4) if world.rank else None
        for step in range(8):
            if step == 4:
                optimizer.param_groups[0]["lr"] = 1
                table[0], half[0] = 5, 0.25
            optimizer.step([rows, np.ones(4, np.float16)])
        assert table[:, 0].tolist() == [5, 0, 0, -12]
        # Each step alone is too small for a float16 near 1.
        assert half.tolist() == [0.25 - 2**-11] + [1 - 2**-10] * 3
        assert not optimizer.step([None, np.full(4, np.nan, np.float16)], max_norm=1)
        assert np.isfinite(half).all()

    SHM.run(job, 2)


def test_state_that_is_the_gradient_itself_is_kept():
    def delayed(param, grad, state):
        param -= state.get("last", 0)
        state["last"] = grad

    def job(world):
        optimizer = ShardedOptimizer(world, [x := np.zeros(2)], delayed)
        for value in (1.0, 10.0):
            optimizer.step([np.full(2, value)])
        return x.tolist()

    assert SHM.run(job, 1) == [[-1, -1]]


def test_nothing_is_unscaled_twice():
    def job(world):
        x, scaler = np.zeros(2), LossScaler(world, 4)
        first, second = (ShardedOptimizer(world, [x], descend, scaler=scaler) for _ in range(2))
        for unscale in (scaler.unscale, first.step):
            with pytest.raises(ValueError, match="last given to"):
                unscale([np.ones(2)])
        second.step([np.ones(2)])
        return x.tolist()

    assert SHM.run(job, 1) == [[-0.25, -0.25]]


def test_misuse_is_refused():
    def job(world):
        x = np.ones(4)
        for params, update, error, words in [
            ([x, x], descend, ValueError, "one and the same"),
            ([x, x[2:]], descend, ValueError, "one and the same"),
            ([np.ma.array(x)], descend, TypeError, "mask"),
            ([np.broadcast_to(1.0, 1)], descend, ValueError, "read-only"),
            ([{"lr": 1}], descend, ValueError, "no entry 'params'"),
            ([x], dict, TypeError, "or a function"),
            ([x], adam, TypeError, "missing .* 'lr'"),
        ]:
            with pytest.raises(error, match=words):
                ShardedOptimizer(world, params, update)
        optimizer = ShardedOptimizer(world, [x], descend)
        for given, options, error, words in [
            (None, {}, TypeError, "sequence or a dict"),
            ([x, x], {}, ValueError, "2 gradients for 1"),
            ([x[:1]], {}, ValueError, "has shape"),
            ([x], {"sharded": {world: [x]}}, ValueError, "overlap"),
            ([x], {"sharded": {world.subgroup([world.rank]): [x + 1]}}, ValueError, "not one of"),
        ]:
            with pytest.raises(error, match=words):
                optimizer.step(given, **options)
        optimizer.param_groups[0]["params"].append(np.ones(1))
        with pytest.raises(ValueError, match="parameters are fixed"):
            optimizer.step([x])
        optimizer.param_groups[0]["params"].pop()
        assert optimizer.step([np.ones(4)]) and not x.any()
        with pytest.raises(TypeError, match="state_dict"):
            pickle.dumps(optimizer)
        with pytest.raises(coterie.MismatchError, match="values of parameter 0"):
            ShardedOptimizer(world, [x + world.rank], descend).step([x])
        for update, words in [
            (lambda param, grad, state: param - grad, "in place"),
            (lambda param, grad, state: state.update(past=[grad]), "is a list"),
        ]:
            optimizer = ShardedOptimizer(world, [x], update)
            with pytest.raises((TypeError, ValueError), match=words):
                optimizer.step([x])
            with pytest.raises(coterie.CoterieError, match="interrupted"):
                optimizer.step([x])

    SHM.run(job, 2)
