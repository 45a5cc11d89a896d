import itertools

import numpy as np
from common import MPI, comm, raises, rank, same, size


def both_forms(check):
    """Runs `check(call)` with the blocking and then the non-blocking collectives."""

    def run():
        check(lambda name, *arguments: getattr(comm, name)(*arguments))
        check(lambda name, *arguments: getattr(comm, f"I{name.lower()}")(*arguments).Wait())

    return run


@both_forms
def check_shapes_do_not_matter(call):
    x = np.arange(6.0).reshape([(6,), (2, 3), (3, 2)][rank])
    total = np.zeros((3, 2), order="F")
    call("Allreduce", x, total)
    same(total.T.ravel(), [3 * n for n in range(6)])
    x += rank
    call("Bcast", x, 1)
    same(x.ravel(), [1, 2, 3, 4, 5, 6])
    stacked = np.zeros((size, 6))
    call("Allgather", x, stacked)
    same(stacked[2], [1, 2, 3, 4, 5, 6])
    call("Barrier")


@both_forms
def check_equal_blocks(call):
    table = np.full((size, 2), rank)
    call("Gather", MPI.IN_PLACE if rank == 2 else table[0], table if rank == 2 else None, 2)
    assert rank != 2 or table[:, 1].tolist() == [0, 1, 2]
    own = np.full(2, -1)
    call("Scatter", table, MPI.IN_PLACE if rank == 2 else own, 2)
    same(own, [-1 if rank == 2 else rank] * 2)
    table = np.arange(4) + 10 * rank
    call("Alltoall", MPI.IN_PLACE, [table, 1, MPI.LONG])
    same(table, [rank, 10 + rank, 20 + rank, 10 * rank + 3])


@both_forms
def check_varying_blocks(call):
    own, counts = np.full(rank, rank), np.arange(size)
    packed = [1, 2, 2, -1, -1]
    for starts, expected in ((None, packed), ([0, 0, 1], packed), ([0, 4, 1], [-1, 2, 2, -1, 1])):
        room = np.full(5, -1)
        call("Allgatherv", own, [room, (counts, starts)])
        same(room, expected)
        room[:] = -1
        call("Gatherv", own, [room, counts, starts, MPI.LONG], 1)
        same(room, expected if rank == 1 else [-1] * 5)
        back = np.zeros(rank, int)
        call("Scatterv", [room, counts, starts, MPI.LONG], back, 1)
        same(back, own.tolist())
    room = np.full(size * 3, -1)
    call("Alltoallv", [np.arange(3) + 10 * rank, counts], [room, (rank, 3)])
    block = [[], [0], [1, 2]][rank]
    joined = np.zeros(3 * rank, int)
    call("Alltoallv", [np.arange(3) + 10 * rank, counts, MPI.LONG], [joined, [rank] * 3])
    same(joined, [n + 10 * r for r in range(3) for n in block])
    same(room.reshape(3, 3), [[n + 10 * r for n in block] + [-1] * (3 - rank) for r in range(3)])


@both_forms
def check_blocks_with_gaps(call):
    pair = MPI.LONG.Create_vector(2, 1, 2).Commit()
    x = np.arange(3) + 10 * rank
    call("Bcast", [x, 1, pair], 2)
    same(x, [20, 10 * rank + 1, 22])
    room, x = np.zeros(9, int), np.arange(6) + 10 * rank
    call(
        "Alltoallw",
        [x, [2] * 3, [0, 16, 32], [MPI.LONG] * 3],
        [room, [1] * 3, [0, 24, 48], [pair] * 3],
    )
    same(room.reshape(3, 3), [[10 * r + 2 * rank, 0, 10 * r + 2 * rank + 1] for r in range(3)])
    pair.Free()


@both_forms
def check_ops(call):
    values = np.array([[6, 0, 3], [3, 0, 1], [2, 5, 1]])
    ufuncs = [(MPI.SUM, np.add), (MPI.PROD, np.multiply), (MPI.MAX, np.maximum)]
    bitwise = [(MPI.BAND, np.bitwise_and), (MPI.BOR, np.bitwise_or), (MPI.BXOR, np.bitwise_xor)]
    logical = [(MPI.LAND, np.logical_and), (MPI.LOR, np.logical_or), (MPI.LXOR, np.logical_xor)]
    cases = [*itertools.product(ufuncs, "Bldg"), *itertools.product(bitwise + logical, "i")]
    for (op, ufunc), code in cases:
        x, prefixes = values[rank].astype(code), ufunc.accumulate(values).astype(code).tolist()
        out = np.zeros(3, code)
        call("Allreduce", x, out, op)
        same(out, prefixes[-1])
        call("Reduce_scatter_block", x, out[:1], op)
        assert out[0] == prefixes[-1][rank]
        call("Reduce_scatter", x, out[:rank], [0, 1, 2], op)
        same(out[:rank], [[], prefixes[-1][:1], prefixes[-1][1:]][rank])
        call("Exscan", x, out, op)
        assert rank < 2 or out.tolist() == prefixes[1]
        call("Reduce", x, out if rank == 1 else None, op, 1)
        assert rank != 1 or out.tolist() == prefixes[-1]
        call("Scan", MPI.IN_PLACE, x, op)
        assert rank == 0 or x.tolist() == prefixes[rank]


@both_forms
def check_locations_and_functions(call):
    pairs = np.zeros(2, np.dtype("f8, i4", align=True))
    pairs["f0"], pairs["f1"] = [[1, 5], [0, 5], [0, 2]][rank], 10 - rank
    for op, expected in ((MPI.MINLOC, [(0, 8), (2, 8)]), (MPI.MAXLOC, [(1, 10), (5, 9)])):
        out = np.zeros_like(pairs)
        call("Allreduce", [pairs, MPI.DOUBLE_INT], [out, MPI.DOUBLE_INT], op)
        same(out, expected)

    def multiply(left, right, datatype):
        a, b = (np.frombuffer(each, int).reshape(-1, 2, 2) for each in (left, right))
        b[:] = a @ b

    matrix, op = MPI.LONG.Create_contiguous(4).Commit(), MPI.Op.Create(multiply)
    factors = [np.array([[1, r + 1], [r, 2]]) for r in range(size)]
    out = np.zeros((2, 2), int)
    call("Allreduce", [factors[rank], matrix], [out, matrix], op)
    same(out, np.linalg.multi_dot(factors).tolist())
    op.Free(), matrix.Free()


def check_bad_arguments():
    with raises(MPI.ERR_ROOT):
        comm.Bcast(np.zeros(1), size)
    with raises(MPI.ERR_OP):
        comm.Allreduce(np.zeros(1), np.zeros(1), MPI.BAND)


def check_objects():
    own = [rank]
    assert comm.bcast(own, 1) == [1] and comm.bcast(own, 0) is not own
    assert comm.allgather(own) == [[0], [1], [2]]
    assert comm.gather(own, root=2) == ([[0], [1], [2]] if rank == 2 else None)
    assert comm.scatter(iter("abc") if rank == 0 else None) == "abc"[rank]
    assert comm.alltoall([(rank, to) for to in range(size)]) == [(r, rank) for r in range(size)]
    large = comm.bcast(np.arange(100_000))
    large += 1
    assert large[-1] == 100_000


def check_reductions_of_objects_are_pythons_and_in_rank_order():
    for length in (1, 500_000):  # The longer go from rank to rank, even if only one is that long.
        words = ["a", "b" * length, "c"]
        assert comm.allreduce(words[rank]) == "".join(words)
        assert comm.reduce(words[rank], root=1) == ("".join(words) if rank == 1 else None)
        assert comm.scan(words[rank]) == "".join(words[: rank + 1])
        assert comm.exscan(words[rank]) == ("".join(words[:rank]) or None)
    for numbers in ([1, 0.5, True], [np.float64(1), 2, 3], [1, np.int64(2), 3], [1, 2**70, -0.5]):
        totals = list(itertools.accumulate(numbers))
        found = [call(numbers[rank]) for call in (comm.allreduce, comm.scan, comm.exscan)]
        found.append(comm.reduce(numbers[rank], root=2))
        expected = [totals[2], totals[rank], [None, *totals][rank], [None, None, totals[2]][rank]]
        assert repr(found) == repr(expected)
    assert comm.allreduce(2**62) == 3 * 2**62 and comm.allreduce(rank == 1, MPI.MAX) is True
    assert comm.allreduce([rank]) == [0, 1, 2] and comm.allreduce(2**70) == 3 * 2**70
    assert comm.allreduce({rank}, MPI.BOR) == {0, 1, 2} and comm.allreduce(rank, MPI.LAND) is False
    same(comm.allreduce(np.ones(2) if rank else 0), [2, 2])
    assert comm.allreduce((rank % 2, rank), MPI.MINLOC) == (0, 0)
    assert comm.allreduce(rank + 1, lambda a, b: 10 * a + b) == 123
    op = MPI.Op.Create(lambda a, b, datatype: [*a, datatype, *b])
    assert comm.allreduce([rank], op) == [0, None, 1, None, 2]
    op.Free()


@both_forms
def check_in_place_with_a_datatype(call):
    total, ranks = np.ones(2), np.full(size, rank)
    call("Allreduce", [MPI.IN_PLACE, MPI.DOUBLE], total)
    call("Allgather", (MPI.IN_PLACE, 0, MPI.BYTE), ranks)
    same(total, [3, 3]), same(ranks, [0, 1, 2])


@both_forms
def check_scatterv_into_room_for_the_longest_block(call):
    room = np.full(3, -1)
    call("Scatterv", [np.arange(6), [2, 1, 3]], room)
    same(room, [[0, 1, -1], [2, -1, -1], [3, 4, 5]][rank])
