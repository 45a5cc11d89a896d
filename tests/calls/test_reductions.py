"""What each op gives for each dtype, in every collective that reduces."""

import numpy as np
import oracle
import pytest
from harness import SHM
from oracle import cut, reduced, same, samples, scanned

import coterie

REDUCTIONS = ["all_reduce", "reduce", "reduce_scatter", "scan"]


def check_reductions(world, xs, op, hosts, root=0):
    rank, x, total = world.rank, xs[world.rank], reduced(xs, op, hosts)
    note = (op, x.dtype, x.shape)
    same(world.all_reduce(x, op), total, note)
    same(world.all_reduce_many([x], op), [total], note)
    same(world.reduce(x, op, root=root), total if rank == root else None, note)
    same(world.reduce_scatter(x, op), cut(total, world.size)[rank], note)
    same(world.scan(x, op), scanned(xs, op, rank + 1), note)
    same(world.scan(x, op, exclusive=True), scanned(xs, op, rank), note)


def test_every_op_on_every_dtype(run):
    def job(world):
        size, hosts = world.size, oracle.hosts(world)
        for i, (op, dtype) in enumerate(oracle.PAIRS):
            check_reductions(world, samples(world, dtype, (23, 3), i), op, hosts, i % size)

    run(job)


def test_a_pair_without_one_meaning_is_refused_with_advice():
    def job(world):
        advice = {"sum": "op='any'.*astype", "avg": r"astype\(float\)", "min": "abs", "max": "abs"}
        advice |= {"any": "x != 0", "all": "x != 0", "band": "view", "bor": "view", "bxor": "view"}
        for dtype in oracle.DTYPES:
            for op in sorted(set(oracle.OPS) - set(oracle.ops_for(dtype))):
                for name in REDUCTIONS:
                    with pytest.raises(TypeError, match=f"'{op}'.*{dtype}.*{advice[op]}"):
                        getattr(world, name)(np.ones(2, dtype), op)
                with pytest.raises(TypeError, match=advice[op]):
                    world.all_reduce_many([np.ones(2, dtype)], op)
        for dtype in ["U3", "M8[s]", "m8[s]", "i4,f4", "V2", np.longdouble]:
            with pytest.raises(TypeError, match="astype"):
                world.all_reduce(np.zeros(2, dtype))
        return world.all_reduce(1)

    assert SHM.run(job, 2) == [2, 2]


def test_an_op_is_a_string_or_a_member_and_ranks_may_mix_them():
    def job(world):
        assert [op.name.lower() for op in coterie.ReduceOp] == oracle.OPS
        for op in coterie.ReduceOp:
            xs = samples(world, "float32" if op == "avg" else "int8", 9)
            given = op if world.rank else op.name.lower()
            same(world.all_reduce(xs[world.rank], given), reduced(xs, op.value))

    SHM.run(job, 2)


def test_a_nan_on_any_rank_survives_min_and_max(layout):
    def job(world):
        hosts = oracle.hosts(world)
        for dtype in oracle.FLOATS:
            for owner in range(world.size):
                xs = samples(world, dtype, 131)
                xs[owner][[0, 40, 130]] = np.nan
                for op in ("min", "max"):
                    result = world.all_reduce(xs[world.rank], op)
                    assert np.flatnonzero(np.isnan(result)).tolist() == [0, 40, 130]
                    check_reductions(world, xs, op, hosts)

    layout.run(job, 4)


def test_values_that_other_libraries_get_wrong(layout):
    def job(world):
        rank = world.rank

        def gives(dtype, values, op, expected, length=37):
            x, total = np.full(length, values[rank], dtype), np.full(length, expected, dtype)
            same(world.all_reduce(x, op), total, op)
            same(world.all_reduce_many([x, x], op), [total, total], op)
            same(world.reduce(x, op, root=1), total if rank == 1 else None, op)
            same(world.reduce_scatter(x, op), cut(total, 5)[rank], op)
            running = world.scan(x, op)
            if rank == 4:
                same(running, total, op)

        for bits in (8, 16, 32, 64):
            gives(f"uint{bits}", [1, 2 ** (bits - 1), 2**bits - 1, 3, 2], "max", 2**bits - 1)
            gives(f"uint{bits}", [2, 2 ** (bits - 1), 2**bits - 1, 1, 2], "min", 1)
            gives(f"int{bits}", [1, -1, 0, 3, 2], "min", -1)
        for length in [*range(70), 1023, 1024, 1025, 40_001]:
            gives("int16", [30_000] * 5, "sum", 150_000 - 2 * 2**16, length)
        for length in (37, 70_001):
            gives(oracle.bfloat16, [256, 1, 1, 1, 1], "sum", 260, length)
            gives("float16", [2048, 1, 1, 1, 1], "sum", 2052, length)
            gives("float16", [60_000] * 5, "avg", 60_000, length)
        for dtype in oracle.FLOATS:
            gives(dtype, [0.0, 0.0, -0.0, 0.0, 0.0], "min", -0.0)
            gives(dtype, [-0.0, -0.0, 0.0, -0.0, -0.0], "max", 0.0)
            gives(dtype, [1, 2, 3, 4, 10], "avg", 4)
        same(world.scan(10.0, "avg"), 2.0 * (rank + 1))
        same(world.scan(10.0, "avg", exclusive=True), 2.0 * rank if rank else None)

    layout.run(job, 5)


def test_reduce_scatter_cuts_by_counts(layout):
    def job(world):
        hosts = oracle.hosts(world)
        for counts in ([3, 0, 5, 1], [0, 0, 0, 2], [0] * 4, [1, 90_000, 0, 9000]):
            xs = samples(world, "float32", (sum(counts), 2))
            block = cut(reduced(xs, "sum", hosts), 4, counts)[world.rank]
            for given in (counts, tuple(counts), np.array(counts), iter(counts)):
                same(world.reduce_scatter(xs[world.rank], counts=given), block)
        for shape in (3, (0, 2), (5, 0)):
            check_reductions(world, samples(world, "float32", shape), "sum", hosts)

    layout.run(job, 4)


def test_all_reduce_many_takes_any_mixture(layout):
    def job(world):
        hosts = oracle.hosts(world)
        kinds = [("f4", (3, 2)), ("i1", 5), ("f4", ()), ("f8", 20_000), ("f4", 0), (">f4", 7)]
        kinds += [(oracle.bfloat16, 9), ("i1", 70_000), ("c8", (1, 1)), ("u2", (1,)), ("i8", ())]
        inputs = [samples(world, dtype, shape, i) for i, (dtype, shape) in enumerate(kinds)]
        xs, totals = [each[world.rank] for each in inputs], []
        for each in inputs:
            native = [x.astype(x.dtype.newbyteorder("=")) for x in each]
            totals.append(reduced(native, "sum", hosts).astype(each[0].dtype))
        copies = [x.copy() for x in xs]
        same(world.all_reduce_many(xs), totals)
        same(xs, copies)
        outs = [np.empty_like(x) for x in xs]
        for out in (outs, tuple(xs)):
            results = world.all_reduce_many(tuple(xs), out=out)
            assert all(result is each for result, each in zip(results, out, strict=True))
            same(results, totals)
        same(world.all_reduce_many([]), [])
        same(world.all_reduce_many([1, 2.5, [1, 2]]), [3, 7.5, np.array([3, 6])])

    layout.run(job, 3)


def test_all_reduce_many_reads_every_input_before_it_writes(layout):
    def job(world):
        for length in (4, 20_000):
            a, b, c = (np.full(length, value) for value in (1.0, 10.0, 100.0))
            world.all_reduce_many([a, b, c[:4]], out=[b, a, c[:4]])
            assert (set(a), set(b), set(c[:4])) == ({30}, {3}, {300})
            world.all_reduce_many([a, a], out=[a, a])  # As with tied weights.
            assert set(a) == {90}

    layout.run(job, 3)
