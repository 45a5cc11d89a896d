"""A window's single calls. Most run on a plain array and on a shared one."""

import ml_dtypes
import numpy as np
import pytest
from harness import SHM
from holding import hold_gil, release_gil
from numpy.testing import assert_array_equal

import coterie


def test_every_rank_writes_and_reads_every_rank_and_itself(layout):
    def job(world):
        for make in (np.zeros, world.zeros):
            piece = 150_001
            array = make((world.size + world.rank, piece), np.int32)
            with world.window(array) as win:
                for rank in range(world.size):
                    x = np.arange(piece, dtype=np.int32) * (world.rank + 1) + rank
                    assert win.put(x, rank, world.rank * piece) is None
                world.barrier()
                factors = np.arange(1, world.size + 1)[:, None]
                assert_array_equal(array[: world.size], np.arange(piece) * factors + world.rank)
                assert not array[world.size :].any()
                outs = np.empty((world.size, world.size, piece - 1), np.int32)
                works = [win.get(out[0], rank, 1, async_op=True) for rank, out in enumerate(outs)]
                for rank, work in enumerate(works):
                    assert_array_equal(work.wait(), np.arange(1, piece) + rank)
                world.barrier()

    layout.run(job, 3)


def test_only_a_shared_array_on_this_host_is_mapped(layout):
    def job(world):
        array = world.zeros(4) if world.rank else np.zeros(4)
        routes = world.window(array)._routes()
        peers = world.stats()["peers"]
        assert [rank for rank, route in enumerate(routes) if route == "mapped"] == [
            rank for rank, peer in peers.items() if rank and peer["transport"] == "shm"
        ]

    layout.run(job, 3)


def test_blocks_go_where_their_offsets_say(layout):
    def job(world):
        rng = np.random.default_rng(5)
        lengths = rng.choice([0, 1, 3, 500, 20_000], 120)
        ends = np.cumsum(lengths + 2)
        there = ends - lengths
        here = rng.integers(0, 30_000, 120)
        x = rng.random(50_000)
        expected = np.zeros(ends[-1])
        for source, target, length in zip(here, there, lengths, strict=True):
            expected[target : target + length] = x[source : source + length]
        for make in (np.zeros, world.zeros):
            array, ahead = make(ends[-1]), (world.rank + 1) % world.size
            with world.window(array) as win:
                win.put_blocks(x, ahead, here, there.astype(np.uint32), lengths.tolist())
                world.barrier()
                assert_array_equal(array, expected)
                out = np.zeros(ends[-1] + 5)
                assert win.get_blocks(out, ahead, there, there + 5, lengths) is out
                assert_array_equal(out[5:], expected)
                strided = win.get_blocks(np.full(10, 7.0)[::2], ahead, [9, 700], [2, 0], 2)
                assert_array_equal(strided, [*expected[[700, 701, 9, 10]], 7])
                world.barrier()
                pages = np.arange(600)[::-1] * 301 + 3  # Enough to be written past the cache.
                win.put_blocks(x, ahead, np.arange(600), pages, 299)
                world.barrier()
                assert_array_equal(
                    array[pages[:, None] + np.arange(299)],
                    x[np.arange(600)[:, None] + np.arange(299)],
                )
                assert_array_equal(array[pages - 1], expected[pages - 1])
                assert_array_equal(array[pages + 299], expected[pages + 299])
                world.barrier()

    layout.run(job, 2)


def test_the_target_may_hold_the_gil_all_the_while(layout, board):
    def job(world):
        array = np.zeros(100_000, np.int64)
        win = world.window(array)
        if world.rank == 0:
            hold_gil(board)
            win.wait_notify(1, 7, timeout=0)
            return array[:2].tolist(), int(array.sum())
        board.when("holding")
        win.put(np.ones(100_000, np.int64), 0)
        win.accumulate([1, 2], 0)
        assert win.fetch_add(10, 0, 0) == 2
        assert win.compare_swap(3, 30, 0, 1) == 3
        assert_array_equal(win.get(np.empty(3, np.int64), 0), [12, 30, 1])
        batch = win.batch(0)
        batch.notify(7)
        batch.submit().wait()
        return release_gil(board)

    assert layout.run(job, 2)[0] == ([12, 30], 100_040)


def test_no_update_is_lost_whoever_makes_it_and_however(layout, rounds=150):
    def job(world):
        for make in (np.zeros, world.zeros):
            array = make(3000, np.int64)
            # Two windows on one array, and the target is among the origins.
            first, second = world.window(array), world.window(array)
            ones, tickets = np.ones(2999, np.int64), []
            for _ in range(rounds):
                work = second.accumulate(ones, 0, 1, async_op=True)
                tickets.append(first.fetch_add(1, 0, 0))
                for offset in (1, 1500, 2999):
                    first.fetch_add(1, 0, offset)
                guess = 0
                while (old := first.compare_swap(guess, guess + 1, 0, 700)) != guess:
                    guess = old
                work.wait()
            total = rounds * world.size
            assert sorted(world.all_gather(np.array(tickets))) == list(range(total))
            if world.rank == 0:
                expected = np.full(3000, total)
                expected[[1, 700, 1500, 2999]] *= 2
                assert_array_equal(array, expected)

    layout.run(job, 4)


CASES = [
    (np.uint8, "sum", 200, 100, 44),
    (np.int16, "bxor", 6, 3, 5),
    (np.float16, "sum", 1.5, 2, 3.5),
    (ml_dtypes.bfloat16, "max", 1, 4, 4),
    (np.float32, "prod", 1.5, 4, 6),
    (np.float64, "min", 1, -2, -2),
    (np.complex64, "sum", 1j, 2, 2 + 1j),
    (np.complex128, "prod", 1j, 1j, -1),
    (np.bool_, "any", False, True, True),
]


def test_accumulates_and_atomics_work_on_every_kind_of_number(layout):
    def job(world):
        for index, (dtype, op, start, operand, result) in enumerate(CASES):
            array = (world.empty if index % 3 else np.empty)(40, dtype)
            array[:] = start
            with world.window(array) as win:
                win._tune(largest=24)  # Pieces must still hold whole elements.
                win.accumulate(np.full(38, operand, dtype), 1 - world.rank, 2, op)
                assert win.compare_swap(result, operand, 1 - world.rank, 0) == start
                assert win.compare_swap(start, result, 1 - world.rank, 0) == start
                if dtype is not np.bool_:
                    old = win.fetch_add(dtype(1), 1 - world.rank, 1)
                    assert (type(old), old) == (dtype, start)
                world.barrier()
            second = start if dtype is np.bool_ else start + 1
            assert_array_equal(array, np.array([result, second] + [result] * 38, dtype))

    layout.run(job, 2)


def test_any_array_can_be_a_window_and_any_can_be_sent(layout):
    def job(world):
        other = 1 - world.rank
        whole = np.zeros((6, 5, 8))
        for view in (whole.T, whole[::-2, 1:4], whole[:, :, ::3], whole[2, 3, 4, ...]):
            whole[:] = 0
            x = np.arange(2.0 * view.size)[::2]
            with world.window(view) as win:
                win.put(x, other)
                win.accumulate(x.astype(">f8"), other)
                assert win.fetch_add(1, other, view.size - 1) == 2 * x[-1]
                out = np.zeros((view.size, 2))[:, 0]
                assert win.get(out, other) is out
                world.barrier()
            assert_array_equal(out, 2 * x + (x == x[-1]))
            assert_array_equal(view.ravel(), out)
            assert whole.sum() == out.sum()

        buffer = bytearray(4) if world.rank else b"text"
        with world.window(buffer) as win:
            win.put(win.get(bytearray(4), 0), 1)
            with pytest.raises(ValueError, match="rank 0 in this window is read-only"):
                win.put(b"no", 0)
            world.barrier()
        assert buffer == b"text"

        records = np.zeros(3 * world.rank, [("n", "i1"), ("s", "S2")])
        with world.window(records) as win:
            win.put(np.array([(7, b"ab")], records.dtype), 1, world.rank + 1)
            win.put(records[:0], 0)
            world.barrier()
        assert records.tolist() == [(0, b""), (7, b"ab"), (7, b"ab")][: 3 * world.rank]

    layout.run(job, 2)


def test_a_rank_may_move_data_within_its_own_window():
    def job(world):
        array = np.arange(200_000)
        win = world.window(array)
        win.put(array[:-1], 0, 1)
        assert_array_equal(array[1:], np.arange(199_999))
        win.get(array[1:], 0, 0)
        assert_array_equal(array[2:], np.arange(199_998))
        batch = win.batch(0)
        batch.put(array[10:20], 20)
        batch.submit().wait()
        batch.put(array[10:20], 15)
        with pytest.raises(ValueError, match=r"descriptor 1 .* overlap"):
            batch.submit()

    SHM.run(job, 1)


@pytest.mark.slow
def test_tensors_make_windows_and_travel_by_name():
    def job(world):
        import torch

        other = 1 - world.rank
        for tensor in (torch.zeros(6, dtype=torch.bfloat16), world.zeros(6, torch.bfloat16)):
            with world.window(tensor) as win:
                win.put(torch.arange(6, dtype=torch.bfloat16), other)
                win.accumulate([0.5, 0.5], other, 4)
                assert win.fetch_add(2, other, 1) == 1
                old = win.compare_swap(2, torch.tensor(9, dtype=torch.bfloat16), other, 2)
                assert (old.dtype, old.item()) == (torch.bfloat16, 2)
                with pytest.raises(TypeError, match="uint16, but the window holds bfloat16"):
                    win.put(np.ones(1, np.uint16), other)
                out = win.get(torch.empty(6, dtype=torch.bfloat16), other)
                win.put_blocks(out[:1], other, [0], [0], [1])
                assert win.get_blocks(out.clone(), other, [2], [0], [1])[0] == 9
                world.barrier()
            assert out.tolist() == tensor.tolist() == [0, 3, 9, 3, 4.5, 5.5]
        handle = world.publish("x", tensor)
        assert torch.equal(world.fetch([(other, "x")])[0], tensor)
        handle.wait()

    SHM.run(job, 2)


def test_bad_arguments_are_refused_and_break_nothing():
    def job(world):
        for error, words, arguments in [
            (TypeError, "needs an array", {"array": [1, 2]}),
            (TypeError, "pointers", {"array": np.array([None])}),
            (ValueError, "byte order", {"array": np.zeros(2, ">f4")}),
            (ValueError, "queue_depth", {"array": np.zeros(2), "queue_depth": 0}),
        ]:
            with pytest.raises(error, match=words):
                world.window(**arguments)
        with pytest.raises(coterie.MismatchError, match=r"rank 1: window.array of int8"):
            world.window(np.zeros(4, ["f4", "i1"][world.rank]))

        array = np.zeros(4 + world.rank, np.int8)
        win, x = world.window(array), np.ones(2, np.int8)
        for error, words, call in [
            (ValueError, "offset 3 of the window of rank 0, which has 4", lambda: win.put(x, 0, 3)),
            (ValueError, "offset -1", lambda: win.get(x, 1, -1)),
            (ValueError, "offset 5", lambda: win.fetch_add(1, 1, 5)),
            (ValueError, "any window", lambda: win.put(x, 0, 2**63)),
            (TypeError, "offset must be an integer", lambda: win.put(x, 0, 1.0)),
            (ValueError, "ranks are 0 to 1", lambda: win.put(x, 2)),
            (TypeError, "rank must be an integer", lambda: win.put(x, True)),
            (TypeError, "float64, but the window holds int8", lambda: win.put(np.ones(1), 0)),
            (TypeError, "float64, but the window holds int8", lambda: win.fetch_add(0.5, 0)),
            (ValueError, "300, beyond int8", lambda: win.compare_swap(0, 300, 0)),
            (ValueError, "one number", lambda: win.fetch_add(x, 0)),
            (ValueError, "avg", lambda: win.accumulate(x, 0, op="avg")),
            (ValueError, "read-only", lambda: win.get(np.frombuffer(b"ab", np.int8), 0)),
            (TypeError, "must be integers", lambda: win.put_blocks(x, 0, [0.0], [0], [1])),
            (ValueError, "dst_offsets has 2", lambda: win.put_blocks(x, 0, [0], [0, 1], 1)),
            (ValueError, "1 has a negative", lambda: win.put_blocks(x, 0, 0, 0, [1, -1])),
            (ValueError, "local array", lambda: win.get_blocks(x, 0, 0, 1, 2)),
            (ValueError, "contiguous", lambda: win.batch(0).put(np.ones(4, np.int8)[::2])),
            (ValueError, "timeout", lambda: win.put(x, 0, timeout=-1)),
        ]:
            with pytest.raises(error, match=words):
                call()
        win.put(x, 1, 3)
        world.barrier()
        assert array.tolist() == [[0] * 4, [0, 0, 0, 1, 1]][world.rank]

    SHM.run(job, 2)


class Unprintable:
    def __repr__(self):
        return "\udc80"  # As in the name of a file that isn't in UTF-8.


@pytest.mark.parametrize("bad", [{"array": "text"}, {"queue_depth": Unprintable()}])
def test_a_window_that_one_rank_refuses_is_a_mismatch_for_the_others(bad):
    def job(world):
        with pytest.raises(coterie.MismatchError if world.rank else TypeError):
            world.window(**{"array": np.ones(2)} | ({} if world.rank else bad), timeout=10)
        if world.rank:
            world.send(0, 0)
        else:
            world.recv(1)

    SHM.run(job, 2)
