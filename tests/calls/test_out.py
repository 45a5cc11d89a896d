"""Strides, and `out`: where a result goes, and that nothing else is written."""

import numpy as np
import oracle
import pytest
from harness import SHM
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from oracle import same, sample, samples

FILLER = 0x5A
STYLES = ["dense", "columns", "reversed", "fortran", "spaced", "swapped", "unaligned"]


def placed(values, style):
    """A view with these 2-d values, and the bytes that it lies among."""
    rows, columns = values.shape
    dtype = values.dtype.newbyteorder() if style == "swapped" else values.dtype
    memory = np.full(((2 * rows + 2) * (2 * columns + 2) + 2) * dtype.itemsize, FILLER, np.uint8)
    start = dtype.itemsize + (style == "unaligned")
    if style in ("columns", "spaced"):
        grid = np.ndarray((2 * rows + 2, 2 * columns + 2), dtype, memory, start)
        view = grid[:rows, 1 : columns + 1] if style == "columns" else grid[2::2, -3::-2]
    else:
        order = "F" if style == "fortran" else "C"
        view = np.ndarray(values.shape, dtype, memory, start, order=order)
        view = view[::-1, ::-1] if style == "reversed" else view
    view[...] = values
    return view, memory


@pytest.mark.parametrize("shape", [(7, 4), (3001, 4)], ids=["small", "chunked"])
def test_any_layout_in_and_out_and_each_rank_its_own(layout, shape):
    def job(world):
        rank, xs = world.rank, samples(world, "float32", shape)
        for name, call, expected in oracle.array_calls(world, xs, oracle.hosts(world)):
            for i in range(len(STYLES)):
                style, out_style = STYLES[(i + rank) % 7], STYLES[(2 * i + 3 * rank) % 7]
                note = name, style, out_style
                x, memory = placed(xs[rank], style)
                result = call(x)
                same(result, None if expected is None else expected.astype(x.dtype), note)
                if expected is None:
                    call(x)  # To keep in step with those that have a result.
                else:
                    out, around = placed(np.zeros_like(expected), out_style)
                    assert call(x, out=out) is out, note
                    same(around, placed(expected, out_style)[1], note)
                same(memory, placed(xs[rank], style)[1], note)

    layout.run(job, 3)


@pytest.mark.parametrize("shape", [(6, 3), (60_000, 3)], ids=["small", "chunked"])
def test_out_may_be_x_or_overlap_it_anyhow(layout, shape):
    def job(world):
        xs = samples(world, "float32", shape)
        size = xs[0].size
        for name, call, expected in oracle.array_calls(world, xs, oracle.hosts(world)):
            for memory in (np.empty(5 * size, "f4"), world.empty(5 * size, "f4")):
                x = memory[size : 2 * size].reshape(shape)
                for start, step in [(size, 1), (size + 1, 1), (size - 2, 1), (size, -1)]:
                    x[...] = xs[world.rank]
                    out = None
                    if expected is not None:
                        out = memory[start : start + expected.size][::step].reshape(expected.shape)
                        out = x if (start, step, out.shape) == (size, 1, shape) else out
                    same(call(x, out=out), expected, (name, start, step))
        whole = np.zeros((3, size), "f4")
        whole[world.rank] = xs[world.rank].ravel()
        world.all_gather(whole[world.rank : world.rank + 1], out=whole)
        same(whole, np.stack(xs).reshape(3, size))

    layout.run(job, 3)


def test_a_view_of_some_fields_leaves_the_others_alone():
    def job(world):
        x = np.array([(1, 2, 3), (4, 5, 6)], "i4,i4,i4")[["f0", "f2"]]
        calls = [
            lambda out: world.broadcast(x, out=out),
            lambda out: world.all_gather(x[world.rank : world.rank + 1], out=out),
            lambda out: world.shift(x, periodic=True, out=out),
            lambda out: world.exchange(
                {1 - world.rank: x}, [1 - world.rank], out={1 - world.rank: out}
            ),
        ]
        for call in calls:
            table = np.zeros(2, "i4,i4,i4")
            call(table[["f0", "f2"]])
            assert table.tolist() == [(1, 0, 3), (4, 0, 6)]

    SHM.run(job, 2)


def test_a_bad_out_is_refused_and_left_alone(layout):
    def job(world):
        xs = samples(world, "float32", (4, 4))
        for name, call, expected in oracle.array_calls(world, xs, oracle.hosts(world)):
            # A rank that gets no result has its `out` checked all the same.
            rows, columns = (
                (8 if "gather" in name else 4, 4) if expected is None else expected.shape
            )
            frozen = np.zeros((rows, columns), "f4")
            frozen.flags.writeable = False
            row = np.zeros(rows * columns, "f4")
            bad = [
                (ValueError, frozen),
                (ValueError, as_strided(row, (rows, columns), (0, 4))),
                (ValueError, sliding_window_view(row, columns, writeable=True)[:rows]),
                (ValueError, bytes(row.nbytes)),
                (ValueError, row),
                (ValueError, np.zeros((rows, columns + 1), "f4")),
                ((TypeError, ValueError), np.zeros((rows, columns), "i4")),
                (TypeError, frozen.tolist()),
                (TypeError, np.float32(0)),
                (TypeError, np.ma.zeros((rows, columns), "f4")),
                (TypeError, "out"),
            ]
            if "axis': -1" in name:
                del bad[5]  # Its length along the axis is found wrong only on arrival.
            for error, out in bad:
                with pytest.raises(error, match="out"):
                    call(xs[world.rank], out=out)
                assert not isinstance(out, np.ndarray) or not out.any(), name
            same(call(xs[world.rank]), expected, name)

    layout.run(job, 2)


def test_interleaved_axes_are_refused_only_if_elements_coincide():
    def job(world):
        memory = np.zeros(32)
        with pytest.raises(ValueError, match="share their memory"):
            world.all_reduce(np.ones((4, 3)), out=as_strided(memory, (4, 3), (16, 24)))
        x, out = sample("f8", (3, 3)), as_strided(memory, (3, 3), (16, 24))
        same(world.all_reduce(x, out=out), x)

    SHM.run(job, 1)


def test_an_out_found_wrong_on_arrival_fails_only_its_own_rank(layout):
    def job(world):
        rank = world.rank
        for rows in (3, 30_000):
            xs = samples(world, "float32", (rows, 2))
            for name, call, expected in oracle.array_calls(world, xs, oracle.hosts(world)):
                if name.startswith(("all_reduce", "reduce", "scan", "many")):
                    continue
                unlucky = 2 if name.startswith("gather") else 1
                for change, style in [(-1, "dense"), (1, "dense"), (-1, "columns")]:
                    if rank != unlucky:
                        same(call(xs[rank]), expected, name)
                        continue
                    shape = list(expected.shape)
                    shape[-1 if "axis': -1" in name else 0] += change
                    out, memory = placed(np.zeros(shape, "f4"), style)
                    # Given an array like the root's, broadcast would know at once.
                    with pytest.raises(ValueError, match=r"out.* is float32\[.*, but"):
                        call(None if name.startswith("broadcast") else xs[rank], out=out)
                    same(memory, placed(np.zeros(shape, "f4"), style)[1], name)
        return world.all_reduce(1)

    assert layout.run(job, 3) == [3] * 3


def test_with_return_counts_out_may_be_longer(layout):
    def job(world):
        rank = world.rank
        for axis in (0, 1):
            xs = samples(world, "i4", lambda r, axis=axis: np.roll([3 * r, 2], axis))
            even = samples(world, "i4", (3, 3))
            blocks = [oracle.cut(x, 3, axis=axis)[rank] for x in xs]
            turned = [oracle.cut(x, 3, axis=1 - axis)[rank] for x in even]
            cases = [
                (world.all_gather, xs, {"axis": axis}, xs),
                *[(world.gather, xs, {"axis": axis, "root": root}, xs) for root in range(3)],
                (world.all_to_all, xs, {"split_axis": axis, "concat_axis": axis}, blocks),
                (world.all_to_all, even, {"split_axis": 1 - axis, "concat_axis": axis}, turned),
            ]
            for call, inputs, options, parts in cases:
                joined, counts = np.concatenate(parts, axis), [x.shape[axis] for x in parts]
                for spare, style in [(0, "dense"), (2, "dense"), (2, "spaced")]:
                    padded = np.pad(joined, np.roll([(0, spare), (0, 0)], axis, 0))
                    out, memory = placed(np.zeros_like(padded), style)
                    got = call(inputs[rank], **options, out=out, return_counts=True)
                    if options.get("root", rank) != rank:
                        same((got, out), ((None, None), np.zeros_like(padded)))
                        continue
                    same(got, (joined, counts))
                    same(memory, placed(padded, style)[1])
                    assert np.shares_memory(got[0], out) if spare else got[0] is out
        with pytest.raises(ValueError, match=r"out is int64\[2\], but the result is int64\[3\]"):
            world.all_gather(rank, out=np.empty(2, int), return_counts=True)
        for buffer in (bytearray(5), memoryview(bytearray(5))):
            got = world.all_gather(bytes([rank + 1]), out=buffer, return_counts=True)
            same(got, (np.array([1, 2, 3], "u1"), [1, 1, 1]))
            assert bytes(buffer) == b"\1\2\3\0\0"

    layout.run(job, 3)


def test_out_is_untouched_where_the_result_is_none(layout):
    def job(world):
        x, out = np.ones(2), np.zeros(2)
        calls = [
            lambda: world.reduce(x, root=1, out=out),
            lambda: world.scan(x, exclusive=True, out=out),
            lambda: world.shift(x, out=out),
            lambda: world.gather(x[:1], root=1, out=out),
        ]
        return [call() is None for call in calls], out.tolist()

    assert layout.run(job, 2) == [([True] * 4, [0, 0]), ([False] * 4, [1, 1])]


def test_a_call_in_the_background_fills_or_refuses_out_alike(layout):
    def job(world):
        xs = samples(world, "float32", (6, 4))
        x, calls = placed(xs[world.rank], "reversed")[0], []
        for name, call, expected in oracle.array_calls(world, xs, None)[:-3]:
            for style in ("dense", "spaced", "swapped"):
                out, memory = placed(np.zeros_like(x if expected is None else expected), style)
                work = call(x, out=None if expected is None else out, async_op=True)
                calls.append((name, work, expected, style, out, memory))
        short = world.all_gather(x, out=np.zeros_like(x), async_op=True)
        with pytest.raises(ValueError, match=r"the result is float32\[12, 4\]"):
            short.wait()
        for name, work, expected, style, out, memory in calls:
            assert work.wait() is (None if expected is None else out), name
            if expected is not None:
                same(memory, placed(expected, style)[1], name)

    layout.run(job, 2)


def test_an_out_with_a_row_for_each_rank_gets_advice(layout):
    def job(world):
        x, out = np.full(5, world.rank), np.empty((world.size, 5), int)
        with pytest.raises(ValueError, match=r"x\[None\]"):
            world.all_gather(x, out=out)
        return world.all_gather(x[None], out=out)[:, 0].tolist()

    assert layout.run(job, 3) == [[0, 1, 2]] * 3
