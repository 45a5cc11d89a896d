"""Every call on device arrays, against NumPy or the same call on host arrays."""

import numpy as np
import pytest
from gpu.machines import CuPy, everywhere, same, values

import coterie


def uneven_all_gather(world, kit):
    lengths = (1, 1, 3, 3)[: world.size]
    joined = world.all_gather(kit.put(np.full(lengths[world.rank], world.rank, "float32")))
    same(kit, joined, np.repeat(np.arange(world.size, dtype="float32"), lengths))
    other = "staged" if kit.route == "nccl" else "nccl"
    assert world.stats()["gpu"]["route"] == kit.route
    assert world.stats()["gpu"]["calls"] == {kit.route: 1, other: 0}
    assert world.stats()["calls"]["all_gather"]["calls"] == 1


@everywhere
def test_all_gather_of_lengths_1_1_3_3(machine, tmp_path):
    machine.run(tmp_path, uneven_all_gather, 4)


def convert(function, value):
    if isinstance(value, dict):
        return {key: convert(function, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(convert(function, each) for each in value)
    return function(value) if hasattr(value, "shape") else value


def compare(world, kit, call, x, *args, **options):
    """With a new result, in the background, and into an `out` that is contiguous or is not."""
    method = getattr(world, call)
    expected = method(x, *args, **options)

    def check(result):
        np.testing.assert_equal(convert(kit.get, result), expected, f"{call} {args} {options}")
        types = [
            convert(lambda a: (str(a.dtype).split(".")[-1], tuple(a.shape)), r)
            for r in (result, expected)
        ]
        assert types[0] == types[1]

    def strided(array):
        return kit.put(np.repeat(array, 2, 0))[::2] if array.ndim else kit.put(array)

    given = convert(kit.put, x)
    check(method(given, *args, **options))
    check(method(convert(strided, x), *args, **options, async_op=True).wait())
    blank = convert(np.zeros_like, expected[0] if options.get("return_counts") else expected)
    for make in (kit.put, strided):
        out = convert(make, blank)
        result = method(given, *args, **options, out=out)
        check(result)
        assert result is out or not hasattr(result, "shape")
    np.testing.assert_equal(convert(kit.get, given), x)


def reductions(world, kit):
    rank, size = world.rank, world.size
    for shape in [(), (0,), (700, 3)]:
        compare(world, kit, "all_reduce", values(rank, *shape))
    x = values(rank, 431, 2, dtype="int64")
    compare(world, kit, "reduce", x, "max", root=size - 1)
    compare(world, kit, "scan", x)
    compare(world, kit, "scan", x, "prod", exclusive=True)
    compare(world, kit, "reduce_scatter", x)
    compare(world, kit, "reduce_scatter", x[: 100 * size])
    compare(world, kit, "reduce_scatter", x, "bxor", counts=[0] * (size - 1) + [431])
    many = [
        x,
        values(rank, 3),
        values(rank, 0),
        values(rank, 600, dtype="int16"),
        values(rank, 400),
    ]
    compare(world, kit, "all_reduce_many", many)

    on_nccl = "int8 sum, uint64 min, float16 prod, float64 avg, complex64 sum, bool any, bool all"
    staged = "int16 sum, int32 band, float32 max, complex128 prod, bool bxor, uint8 any"
    on_nccl += "" if isinstance(kit, CuPy) else ", bfloat16 sum"
    for pairs, route in [(on_nccl, kit.route), (staged, "staged")]:
        for dtype, op in map(str.split, pairs.split(", ")):
            x = (values(rank, 300) - 1).astype(dtype)
            if op == "max":
                x[rank] = np.nan
            before = world.stats()["gpu"]["calls"][route]
            result, expected = kit.get(world.all_reduce(kit.put(x), op)), world.all_reduce(x, op)
            np.testing.assert_allclose(result.astype(complex), expected.astype(complex), 1e-12)
            assert world.stats()["gpu"]["calls"][route] == before + 1, (dtype, op)
    if kit.route == "staged":
        x = np.random.default_rng(rank).normal(size=2000).astype("float32")
        same(kit, world.all_reduce(kit.put(x), "avg"), world.all_reduce(x, "avg"))


@everywhere
def test_reductions(machine, tmp_path):
    machine.run(tmp_path, reductions, 3)


def moves(world, kit):
    rank, size, last = world.rank, world.size, world.size - 1
    compare(world, kit, "all_gather", values(rank))
    compare(world, kit, "all_gather", values(rank, 300))
    compare(world, kit, "all_gather", values(rank, 2, 90 * rank, 3), axis=1, return_counts=True)
    compare(world, kit, "all_gather", values(rank, rank + 1, 0), return_counts=True)
    compare(world, kit, "gather", values(rank, 200 * (last - rank), 2), root=last)
    compare(world, kit, "broadcast", values(rank, 333, 2, dtype="int16"), root=last)
    compare(world, kit, "scatter", values(0, 500, 2), root=last)
    compare(world, kit, "shift", values(rank, 100 + 300 * rank))
    compare(world, kit, "shift", values(rank, 5, rank), -1, periodic=True)
    counts = [70 * ((rank + to) % 3) for to in range(size)]
    compare(
        world, kit, "all_to_all", values(rank, sum(counts), 2), counts=counts, return_counts=True
    )
    compare(world, kit, "all_to_all", values(rank, 2, 7), split_axis=1, concat_axis=1)
    compare(world, kit, "all_to_all", values(rank, rank + 1, 2, 7), split_axis=2, concat_axis=0)
    compare(world, kit, "all_to_all", values(rank, 2, 7, rank + 1), split_axis=1, concat_axis=2)
    blocks = [values(rank, to, 200, dtype="uint8" if rank else "float64") for to in range(size)]
    compare(world, kit, "all_to_all", blocks, return_counts=True)
    sent = {(rank + 1) % size: values(rank, 400 + rank), rank: values(rank, 2)}
    compare(world, kit, "exchange", sent, {(rank - 1) % size, rank})

    x = values(0, 400)
    out = kit.put(0 * x)
    same(kit, world.broadcast(kit.put(x) if rank == 0 else None, out=out), x)
    room = kit.put(np.zeros(size + 2, "int64"))
    joined, _ = world.all_gather(kit.put([rank + 1]), out=room, return_counts=True)
    same(kit, joined, range(1, size + 1))
    same(kit, room, [*range(1, size + 1), 0, 0])


@everywhere
def test_moves(machine, tmp_path):
    machine.run(tmp_path, moves, 3)


def overlapping(world, kit):
    rank, size, n = world.rank, world.size, 900
    x = values(rank, n * size)
    total = world.all_reduce(x)
    own = slice(rank * n, rank * n + n)

    both = kit.put(x)
    assert world.all_reduce(both, out=both) is both
    same(kit, both, total)
    both = kit.put(np.append(x, x[:300]))
    same(kit, world.all_reduce(both[:-300], out=both[300:]), total)
    for part in (own, slice(n * size - n, None)):
        both = kit.put(x)
        same(kit, world.reduce_scatter(both, out=both[part]), total[own])
        both = kit.put(x)
        same(kit, world.all_gather(both[part], out=both), world.all_gather(x[part]))
    both = kit.put(x)
    same(kit, world.all_to_all(both, out=both), world.all_to_all(x))
    both = kit.put(x)
    same(kit, world.shift(both, periodic=True, out=both), world.shift(x, periodic=True))
    first, second = kit.put(x), kit.put(2 * x)
    world.all_reduce_many([first, second], out=[second, first])
    same(kit, first, 2 * total)
    same(kit, second, total)


@everywhere
def test_out_may_overlap_the_input(machine, tmp_path):
    machine.run(tmp_path, overlapping, 3)


def streams(world, kit):
    x = values(world.rank, 1500)
    total, joined = world.all_reduce(x), world.all_gather(x)
    with kit.other_stream():
        given = kit.put(x)
        kit.keep_busy()
        # Inputs that are still to be computed, and are dropped at once.
        result = world.all_reduce(world.all_reduce(given * 2) * 3) * 5
        works = [world.all_gather(given * n, async_op=True) for n in range(4)]
        between = world.all_reduce(1)
        given[...] = given * 0
        same(kit, result, 30 * world.size * total)
    for n, work in reversed(list(enumerate(works))):
        same(kit, work.wait(), n * joined)  # On another stream than the call's.
    assert between == world.size

    with world.subgroup(range(world.size)) as group:
        result = group.all_reduce(kit.put(x))
    same(kit, result, total)


@everywhere
def test_calls_are_ordered_with_the_callers_stream(machine, tmp_path):
    machine.run(tmp_path, streams, 2)


def messages(world, kit):
    rank, size = world.rank, world.size
    ahead, behind = (rank + 1) % size, (rank - 1) % size
    small, large = values(behind, 8), values(behind, 700)
    world.send(kit.put(values(rank, 8)), ahead)  # All send first, so it mustn't wait.
    same(kit, world.recv(behind), small)

    # They are received in another order, and by every kind of receive.
    sends = [
        world.send(kit.put(values(rank, 700) + t), ahead, tag=t, async_op=True) for t in range(5)
    ]
    out = kit.put(0 * large)
    assert world.recv(tag=4, out=out, return_source=True) == (out, behind) or size == 1
    same(kit, out, large + 4)
    same(kit, world.recv(behind, tag=3), large + 3)
    np.testing.assert_array_equal(world.recv(behind, tag=2, out=np.empty_like(large)), large + 2)
    with pytest.raises(ValueError, match=r"is float32\[700\]. It is still there"):
        world.recv(behind, tag=1, out=kit.put(small))
    works = [
        world.recv(behind, tag=1, out=kit.put(np.zeros(1400, "float32"))[::2], async_op=True),
        world.recv(behind, tag=0, async_op=True),
    ]
    same(kit, works[1].wait(), large)
    same(kit, works[0].wait(), large + 1)
    assert [work.wait() for work in sends] == [None] * 5

    # Messages of all kinds keep their order.
    x = values(rank, 700)
    sends = [world.send(each, ahead, async_op=True) for each in (kit.put(x), x + 1, kit.put(x + 2))]
    for extra in range(3):
        same(kit, world.recv(behind, out=out), large + extra)
    [work.wait() for work in sends]
    unmatched = world.recv(behind, tag=9, out=out, async_op=True)
    assert unmatched.cancel()
    if size > 1:
        arrival = world.recv(behind, out=out, async_op=True)
        given = kit.put(x)
        world.send(given, ahead)
        given[...] = given * 0
        kit.get(given)
        same(kit, arrival.wait(), large)
        # Each pair of ranks has its own route.
        apart = [(other - rank) % kit.gpus != 0 for other in (ahead, behind)]
        assert (world.stats()["gpu"]["calls"]["nccl"] > 0) == any(apart)


@everywhere
def test_messages(machine, tmp_path):
    if machine.kit.__name__ == "SimulatedDlpack":
        pytest.skip("a rank can't make an array of an unknown library without one to go by")
    machine.run(tmp_path, messages, 3)


def sparse_rows_and_values(world, kit):
    rank, size = world.rank, world.size
    rows, given = np.array([rank, 5, 5]), values(rank, 3, 200)
    host, x = (
        coterie.SparseRows(rows, given, 9),
        coterie.SparseRows(kit.put(rows), kit.put(given), 9),
    )
    total = world.all_reduce(x)
    same(kit, total.values, world.all_reduce(host).values)
    same(
        kit, world.reduce_scatter(x, async_op=True).wait().values, world.reduce_scatter(host).values
    )
    same(kit, world.all_gather(x)[-1].to_dense(), world.all_gather(host)[-1].to_dense())
    same(kit, world.broadcast(None if rank else x).values, world.broadcast(host).values)
    table = kit.put(np.ones((9, 200), "float32"))
    same(kit, x.add_to(table, 2), 1 + 2 * host.to_dense())
    same(kit, coterie.SparseRows.from_dense(x.to_dense()).values, host.merged().values)
    ids = np.array([[2 * size, rank], [0, 0]])
    same(kit, world.gather_rows(kit.put(given), kit.put(ids)), world.gather_rows(given, ids))
    world.send(x, rank)
    same(kit, world.recv(rank).values, host.merged().values)

    world.publish("dense", kit.put(given), readers="any")
    world.publish("sparse", x, readers="any")
    dense, sparse = world.fetch([(size - 1, "dense"), (size - 1, "sparse")])
    same(kit, dense, values(size - 1, 3, 200))
    same(kit, sparse.values, values(size - 1, 3, 200))
    world.barrier()


def windows(world, kit):
    peer, x = (world.rank + 1) % world.size, values(world.rank, 700)
    with pytest.raises(TypeError, match="a window lies in host memory"):
        world.window(kit.put(x))
    with world.window(np.zeros(700, "float32")) as window:
        window.put(kit.put(x), peer)
        window.accumulate(kit.put(np.repeat(x, 2))[::2], peer)
        out = kit.put(0 * x)
        assert window.get(out, peer) is out
        same(kit, out, 2 * x)
        same(kit, window.get(kit.put(np.repeat(x, 2))[::2], peer, async_op=True).wait(), 2 * x)
        same(kit, window.fetch_add(kit.put(x[0]), peer), 2 * x[0])

        given, out = kit.put(x), kit.put(0 * x - 1)
        window.put_blocks(given, peer, [0, 300], [400, 0], 300)
        window.get_blocks(out, peer, [400, 0], [0, 350], [300, 10])
        expected = 0 * x - 1
        expected[:300], expected[350:360] = x[:300], x[300:310]
        same(kit, out, expected)
        with pytest.raises(ValueError, match="700"):
            window.get_blocks(out, peer, [0], [699], [2])

        batch = window.batch(peer)
        batch.put(given)
        batch.fence()
        batch.get(out)
        for factor in (1, 3):  # Each submission reads the array anew.
            given[...] = kit.put(x * factor)
            batch.submit().wait()
            same(kit, out, x * factor)
        batch.put(out)
        with pytest.raises(ValueError, match="both reads and writes"):
            batch.submit()
        world.barrier()


@everywhere
@pytest.mark.parametrize("scenario", [sparse_rows_and_values, windows])
def test_calls_that_work_on_the_host(machine, scenario, tmp_path):
    if "Dlpack" in machine.kit.__name__ and scenario is sparse_rows_and_values:
        pytest.skip("a rank can't make an array of an unknown library without one to go by")
    machine.run(tmp_path, scenario, 2)
