"""The reduce kernels of every instruction set that this processor has, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from oracle import COMPLEX, FLOATS, HALVES, PAIRS, ops_for, reduced, same, sample

from coterie import _native
from coterie._calls import ops

BLOCK = 2048
GUARD = 64

pytestmark = pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")


@pytest.fixture(params=_native.instruction_sets())
def reduce(request):
    def reduce(arrays, op, out=None):
        first = arrays[0]
        memory = np.full(first.nbytes + 2 * GUARD, 0xA5, np.uint8)
        out = memory[GUARD:-GUARD].view(first.dtype) if out is None else out
        reduction = ops.reduction(op, first.dtype.name, len(arrays))
        _native.reduce_with(request.param, reduction, list(arrays), out)
        assert set(memory[:GUARD]) == set(memory[-GUARD:]) == {0xA5}
        return out

    return reduce


def from_bits(bits, dtype):
    return np.array(bits, f"u{dtype.itemsize}").view(dtype)


def every_pair(values):
    return [np.repeat(values, len(values)), np.tile(values, len(values))]


def test_the_baseline_is_always_there():
    assert _native.instruction_sets()[-1] in ("sse2", "neon")


def test_every_op_and_dtype_for_one_to_nine_operands(reduce):
    for op, dtype in PAIRS:
        arrays = [sample(dtype, BLOCK // dtype.itemsize + 37, i) for i in range(9)]
        for count in range(1, 10):
            same(reduce(arrays[:count], op), reduced(arrays[:count], op), (op, count))


def test_lengths_around_vectors_and_blocks(reduce):
    for op, dtype in PAIRS:
        edges = [size // dtype.itemsize for size in (16, 32, 64, 128, 256, 1024, BLOCK, 2 * BLOCK)]
        lengths = sorted({0, 1, 2, 3} | {edge + step for edge in edges for step in (-1, 0, 1)})
        arrays = [sample(dtype, lengths[-1] + 1, i) for i in range(3)]
        for count in (2, 3):
            whole = reduced(arrays[:count], op)
            for length in lengths:
                # They start one element in, off the vectors' alignment.
                cuts = [array[1 : length + 1] for array in arrays[:count]]
                same(reduce(cuts, op), whole[1 : length + 1], (op, count, length))


def test_the_output_may_be_any_operand(reduce):
    for op, dtype in PAIRS:
        arrays = [sample(dtype, BLOCK // dtype.itemsize + 5, i) for i in range(5)]
        for count in (1, 2, 5):
            expected = reduced(arrays[:count], op)
            for place in range(count):
                copies = [array.copy() for array in arrays[:count]]
                same(reduce(copies, op, copies[place]), expected, (op, count, place))


def test_many_operands_reduce_in_pairs(reduce):
    arrays = [sample("float32", 50, i) for i in range(1025)]
    for count in (15, 16, 17, 63, 100, 1023, 1025):
        same(reduce(arrays[:count], "sum"), reduced(arrays[:count], "sum"), count)
    assert not np.array_equal(reduced(arrays, "sum"), sum(arrays))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_all_65536_values(reduce, dtype):
    values = from_bits(np.arange(2**16), dtype)
    numbers = values[~np.isnan(values.astype(np.float32))]
    same(reduce([numbers], "sum"), numbers)
    shuffled = np.random.default_rng(0).permutation(values)
    for op in ops_for(dtype):
        # The mean of two neighbours is a tie, so this also rounds every tie that there is.
        for others in ([shuffled], [np.roll(values, 1)], [shuffled, values[::-1].copy()]):
            same(reduce([values, *others], op), reduced([values, *others], op), op)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_the_scalar_tail_converts_as_the_vectors_do(reduce, dtype):
    values = from_bits(np.arange(2**16 + 6) % 2**16, dtype)
    pair = [values, np.roll(values, 1)]
    out = np.empty_like(values)
    for start in range(0, len(values), 7):
        reduce([each[start : start + 7] for each in pair], "avg", out[start : start + 7])
    same(out, reduced(pair, "avg"))


@pytest.mark.parametrize(
    ("dtype", "terms", "total"),
    [
        ("bfloat16", [256, 1], 256),
        ("bfloat16", [258, 1], 260),
        ("bfloat16", [256, 1, 2**-10], 258),
        ("bfloat16", [256, 1, 1, 1, 1], 260),
        ("float16", [2048, 1], 2048),
        ("float16", [2050, 1], 2052),
        ("float16", [2048, 1, 2**-10], 2050),
        ("float16", [65504, 15], 65504),
        ("float16", [65504, 16], np.inf),
        ("float16", [65504, 65504, -65504], 65504),
    ],
)
def test_halves_round_once_and_ties_go_to_even(reduce, dtype, terms, total):
    same(reduce([np.full(19, term, dtype) for term in terms], "sum"), np.full(19, total, dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_minus_zero_is_below_zero(reduce, dtype):
    pair = [np.tile(each, 17) for each in every_pair(np.array([0.0, -0.0], dtype))]
    for op, signs in (("min", [0, 1, 1, 1]), ("max", [0, 0, 0, 1]), ("sum", [0, 0, 0, 1])):
        assert np.signbit(reduce(pair, op)).tolist() == signs * 17


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_nan_becomes_the_canonical_one(reduce, dtype):
    quiet = {"float16": 0x7E00, "bfloat16": 0x7FC0, "float32": 0x7FC << 20, "float64": 0x7FF8 << 48}
    canonical, sign = quiet[dtype.name], 1 << (8 * dtype.itemsize - 1)
    signalling = (canonical & (canonical - 1)) | 1
    nans = np.tile(from_bits([canonical | sign, canonical | 5, signalling], dtype), 23)
    ones = np.ones_like(nans)
    for op in ("sum", "prod", "min", "max", "avg"):
        for arrays in ([nans, ones], [ones, nans], [nans, nans[::-1].copy()], [ones, ones, nans]):
            same(reduce(arrays, op), from_bits([canonical] * len(nans), dtype), op)


@pytest.mark.parametrize("dtype", FLOATS + COMPLEX, ids=str)
def test_every_pair_of_special_values(reduce, dtype):
    info = ml_dtypes.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 1, info.max, np.inf, np.nan]
    values = np.array([sign * float(size) for size in sizes for sign in (1, -1)], info.dtype)
    if dtype in COMPLEX:
        values = np.stack(every_pair(values), 1).view(dtype).reshape(-1)
    for op in ops_for(dtype):
        same(reduce(every_pair(values), op), reduced(every_pair(values), op), op)


def test_any_byte_but_zero_is_true(reduce):
    pair = every_pair(np.array([0, 1, 2, 128, 255], np.uint8))
    for op in ops_for(np.dtype(bool)):
        same(
            reduce([each.view(bool) for each in pair], op), reduced([x != 0 for x in pair], op), op
        )


def test_denormals_survive_flush_to_zero(reduce):
    torch = pytest.importorskip("torch")
    cases = []
    for dtype in FLOATS:
        tiny = from_bits(np.arange(1, 70), dtype)
        for op in ops_for(dtype):
            others = np.ones_like(tiny) if op == "prod" else tiny[::-1].copy()
            for arrays in ([tiny, others], [tiny, others, others]):
                cases.append((arrays, op, reduced(arrays, op)))
    probe = from_bits([1], np.dtype("float32"))
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor can't flush denormals")
    try:
        results = [reduce(arrays, op) for arrays, op, _ in cases]
        flushed = (probe + probe).tobytes()
    finally:
        torch.set_flush_denormal(False)
    assert flushed == bytes(4), "the caller's mode must be back after a reduction"
    same(results, [expected for _, _, expected in cases])
