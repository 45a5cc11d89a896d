import json
import pathlib

import ml_dtypes
import numpy as np
import pytest
from harness import SHM

import coterie
from coterie.train import LossScaler

FLOATS = [ml_dtypes.bfloat16, np.float32, np.float64, np.complex64, np.complex128]


def scales_after(scaler, steps):
    """Each character is a step: finite, or not."""
    scales = []
    for step in steps:
        assert scaler.unscale([np.array(1.0 if step == "." else np.inf)]) == (step == ".")
        scales.append(scaler.loss_scale)
    return scales


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_element_is_unscaled_and_checked(dtype):
    for length in (0, 1, 15, 16, 17, 2047, 2049, 70_001):
        values = np.random.default_rng(length).normal(size=length).astype(dtype)
        x = values.copy()
        assert LossScaler([], 8).unscale([x])
        assert x.tobytes() == (values * dtype(0.125)).tobytes()
        for at in {0, length // 2, length - 1} if length else ():
            for bad in (np.inf, -np.inf, np.nan):
                x = values.copy()
                x[at] = complex(0, bad) if x.dtype.kind == "c" else bad
                assert not LossScaler([], 8).unscale([x, values.copy()])
    assert LossScaler([], 1).unscale(np.full(100, ml_dtypes.finfo(dtype).max, dtype))


def test_float16_is_refused_before_anything_changes():
    scaler, x, half = LossScaler([], 2**16), np.ones(2), np.full(2, 2**-10, np.float16)
    for bad in (half, coterie.SparseRows([0, 1], half, 2)):
        with pytest.raises(ValueError, match=r"gradients\[1\] is float16.*ShardedOptimizer"):
            scaler.unscale([x, bad])
    assert x[0] == 1 and half[0] == 2**-10 and scaler.state_dict()["finite_in_a_row"] == 0


def test_memory_that_is_listed_twice_is_never_unscaled_twice():
    table = np.full((2, 4), 8.0)
    with pytest.raises(ValueError, match=r"gradients\[0\] and gradients\[1\] share"):
        LossScaler([], 2).unscale([table, table[1]])
    assert LossScaler([], 2).unscale([table, table.T, table.reshape(-1)])
    assert LossScaler([], 2).unscale([table[:, :2], table[:, 2:]])
    assert (table == 2).all()


def test_any_layout_is_unscaled_once():
    base = np.full((4, 6), 8.0)
    turned, swapped, tied = np.full((2, 3, 4), 8.0).T, np.full(3, 8, ">f4"), np.full(2, 8.0)
    rows = coterie.SparseRows([1, 1], np.full(2, 8.0), 5)
    gradients = [base[::-1, ::2], turned, swapped, tied, tied[:], None, rows]
    assert LossScaler([], 8).unscale(dict(enumerate(gradients)))
    assert base.tolist() == [[1, 8] * 3] * 4
    assert all((x == 1).all() for x in (turned, swapped, tied, rows.values))


def test_the_scale_follows_its_schedule_within_bounds():
    assert scales_after(LossScaler([], 4, growth_interval=2), "...x..") == [4, 8, 8, 4, 4, 8]
    assert scales_after(LossScaler([], 16, patience=2), "x.xxx.") == [16, 16, 16, 8, 4, 4]
    assert scales_after(LossScaler([], 3), "xxx") == [1.5, 1, 1]
    assert scales_after(LossScaler([], 2**126, growth_interval=1), "...") == [2.0**127] * 3
    assert LossScaler([]).scale(2.0) == 2**17


def test_one_ranks_overflow_makes_a_whole_mesh_skip(layout):
    def job(world):
        scaler = LossScaler(world.mesh(pp=2, tp=2))
        steps = []
        for culprit in (None, 1, 2, 3, None):
            x = np.array([np.nan if world.rank == culprit else 1.0])
            steps.append((scaler.unscale([x] if world.rank else []), scaler.loss_scale))
        return steps

    expected = [(True, 2**16), (False, 2**15), (False, 2**14), (False, 2**13), (True, 2**13)]
    assert layout.run(job, 4) == [expected] * 4


def test_a_single_group_will_do():
    def job(world):
        return LossScaler(world).unscale([np.array([np.inf])] * world.rank)

    assert SHM.run(job, 2) == [False, False]


def test_state_of_version_1_loads_and_is_still_what_is_saved():
    stored = json.loads((pathlib.Path(__file__).parent / "stored/scaler-1.json").read_text())
    saver, loader = LossScaler([], 8, growth_interval=3), LossScaler([], growth_interval=3)
    scales_after(saver, "x..")
    assert saver.state_dict() == stored
    loader.load_state_dict(stored)
    assert scales_after(loader, ".") == [8]


def test_bad_state_and_arguments_change_nothing():
    scaler = LossScaler([], 4)
    good = scaler.state_dict()
    for change, words in [
        ({"version": 2}, "version 2"),
        ({"format": "other"}, "not the state of a LossScaler"),
        ({"scale": float("nan")}, "damaged"),
        ({"scale": 0.5}, "damaged"),
        ({"scale": 2.0, "skipped_in_a_row": -1}, "skipped_in_a_row"),
    ]:
        with pytest.raises(ValueError, match=words):
            scaler.load_state_dict(good | change)
    x = np.ones(2)
    for bad in (np.arange(2), 1.0, np.broadcast_to(1.0, 2)):
        with pytest.raises((TypeError, ValueError), match=r"gradients\[1\]"):
            scaler.unscale([x, bad])
    assert x.tolist() == [1, 1] and scaler.state_dict() == good
    bad = {"init_scale": 1e39, "growth": 0.5, "backoff": 2, "growth_interval": 0, "patience": 0}
    for name, value in bad.items():
        with pytest.raises(ValueError, match=name):
            LossScaler([], **{name: value})
    with pytest.raises(TypeError, match="Group"):
        LossScaler(1024)
