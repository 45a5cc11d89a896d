"""The measurements of `coterie bench`, on real ranks."""

import pytest

import coterie
from coterie._tools.bench.measure import measure
from coterie._tools.bench.options import BenchOptions, Collective

# Past the period of the values, and no multiple of three ranks' blocks.
SIZES = (8, 70_000)
QUICK = 1e-5
MOVING_DATA = [collective for collective in Collective if collective != "barrier"]

# nccl-tests' factors on three ranks.
BUS_FACTORS = {
    **dict.fromkeys(Collective, 1),
    **dict.fromkeys(["all_reduce", "all_reduce_many"], 4 / 3),
    **dict.fromkeys(["reduce_scatter", "all_gather", "gather", "scatter", "all_to_all"], 2 / 3),
}


def measure_all(world, requests):
    return [measure(world, request) for request in requests]


@pytest.mark.parametrize(
    ("shared", "transport"), [(False, "shm"), (True, "shm"), (False, "tcp")], ids=str
)
def test_every_collective_is_right_and_its_figures_agree(shared, transport):
    requests = [BenchOptions(c, SIZES, shared=shared, seconds=QUICK) for c in Collective]
    first, *others = coterie.spawn(measure_all, 3, (requests,), transport=transport, timeout=30)
    assert others == [first, first]
    for collective, rows in zip(Collective, first, strict=True):
        if collective == "barrier":
            expected = [(0, 0)]
        elif BUS_FACTORS[collective] == 2 / 3:
            expected = [(12, 1), (69_996, 5_833)]
        else:
            expected = [(8, 2), (70_000, 17_500)]
        assert [(row.size, row.count) for row in rows] == expected, collective
        for row in rows:
            assert row.wrong == 0, collective
            assert row.algbw_gb_s == pytest.approx(row.size / row.time_us / 1e3)
            assert row.busbw_gb_s == pytest.approx(row.algbw_gb_s * BUS_FACTORS[collective])


def test_every_op_is_right_on_its_dtypes():
    pytest.importorskip("ml_dtypes")
    # A scan shows the reductions over one, two and three ranks at once.
    pairs = [
        (["bool"], "any all"),
        (["int8", "uint64"], "sum prod min max band bor bxor"),
        (["float16", "bfloat16", "float64"], "sum prod min max avg"),
        (["complex64", "complex128"], "sum prod avg"),
    ]
    requests = [
        BenchOptions(Collective.scan, (4096,), dtype, op, seconds=QUICK)
        for dtypes, ops in pairs
        for dtype in dtypes
        for op in ops.split()
    ]
    results = coterie.spawn(measure_all, 3, (requests,), timeout=30)[0]
    assert [r for r, (row,) in zip(requests, results, strict=True) if row.wrong] == []


class Forgetful:
    """A group whose results never reach `out` on rank 1."""

    def __init__(self, world):
        self.world = world

    def __getattr__(self, name):
        member = getattr(self.world, name)
        if self.world.rank != 1 or not callable(member):
            return member
        return lambda *args, out=None, **options: member(*args, **options)


def test_results_left_unwritten_are_counted_in_every_collective():
    requests = [BenchOptions(collective, (400,), seconds=QUICK) for collective in MOVING_DATA]
    results = coterie.spawn(lambda world: measure_all(Forgetful(world), requests), 2, timeout=30)
    wrong = {c: row.wrong for c, (row,) in zip(MOVING_DATA, results[0], strict=True)}
    assert wrong == dict.fromkeys(MOVING_DATA, 100) | {"reduce_scatter": 50, "scatter": 50}
