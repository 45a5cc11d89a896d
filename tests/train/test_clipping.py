import math

import ml_dtypes
import numpy as np
import pytest
from harness import SHM

import coterie
from coterie.train import clip_by_global_norm


def test_each_parameter_of_a_mesh_counts_once(layout):
    def job(world):
        mesh = world.mesh(pp=2, tp=2)
        pp, tp = mesh["pp"], mesh["tp"]
        whole = np.random.default_rng(0).normal(size=(4, 2, 2, 5))
        parts = [whole[0], whole[1, pp.rank], whole[2, :, tp.rank], whole[3, pp.rank, tp.rank]]
        copied, staged, split, both = mine = [part.copy() for part in parts]
        sharded = {pp: [staged, both], tp: [split, both]}
        norm = clip_by_global_norm([copied, copied, staged, split, None], 0.5, sharded=sharded)
        assert norm == pytest.approx(np.linalg.norm(whole), rel=1e-14)
        for found, part in zip(mine, parts, strict=True):
            np.testing.assert_allclose(found, part * 0.5 / norm, rtol=1e-14)
        return norm

    assert len(set(layout.run(job, 4))) == 1


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.complex64])
def test_squares_are_summed_in_float64(dtype):
    value = 2.0**15 if dtype is np.float16 else 2.0**100
    x = np.full(10_000, value, dtype)
    assert clip_by_global_norm(x, math.inf) == 100 * value
    assert (x == dtype(value)).all()
    clip_by_global_norm(x, 200)
    assert (x == dtype(2)).all()


def test_repeated_rows_add_up_before_they_are_squared():
    rows = coterie.SparseRows([2, 0, 2], np.array([1.0, 4.0, 2.0]), 3)
    assert clip_by_global_norm([rows], 2.5) == 5
    assert rows.to_dense().tolist() == [2, 0, 1.5]


def test_a_norm_that_is_not_finite_changes_nothing():
    for bad in (np.inf, np.nan):
        x = np.array([3.0, bad])
        assert not math.isfinite(clip_by_global_norm([x], 1))
        assert x[0] == 3


def test_a_generator_may_be_empty_but_not_used_up():
    gradients = (x for x in [])
    assert clip_by_global_norm(gradients, 1) == 0
    with pytest.raises(ValueError, match="used up"):
        clip_by_global_norm(gradients, 1)


def test_bad_arguments_are_refused():
    def job(world):
        x, pair = np.ones(2), world.mesh(dp=2, tp=2)["tp"]
        with pytest.raises(ValueError, match="different axes"):
            clip_by_global_norm([x], 1, sharded={world: [x], pair: []})
        with pytest.raises(TypeError, match="groups as keys"):
            clip_by_global_norm([x], 1, sharded=[x])
        for limit in (0, math.nan):
            with pytest.raises(ValueError, match="above 0"):
                clip_by_global_norm([x], limit)
        assert clip_by_global_norm([], 1, sharded={world: [x] * (world.rank > 1)}) == 2

    SHM.run(job, 4)
