import copy
import pickle

import numpy as np
import oracle
import pytest
import scipy.sparse
import tables
import torch
from tables import check, sample

from coterie import SparseRows

DTYPES = oracle.DTYPES[1:]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_merging_sums_repeats_in_the_order_given(dtype):
    for count, height, shape in [(0, 5, (3,)), (100, 7, ()), (3000, 40, (2, 9)), (9, 3, (1500,))]:
        x = sample(count, height, dtype, shape, count)
        check(x.merged(), tables.merged(x), height)


@pytest.mark.parametrize("bits", [1, 11, 12, 23, 32, 33, 40, 63])
@pytest.mark.parametrize("count", [127, 128, 5000])
def test_rows_of_any_size_are_sorted(bits, count):
    rng, height = np.random.default_rng(bits), 2**bits - 1
    for rows in [
        rng.choice(rng.integers(0, height, count // 2), count),
        rng.integers(0, height, count) >> bits // 2 << bits // 2,
        np.sort(rng.integers(0, height, count) // 3),
        np.full(count, height - 1),
    ]:
        x = SparseRows(rows, oracle.sample("float32", count), height)
        check(x.merged(), tables.merged(x), height)


def test_any_integers_and_any_memory_layout_will_do():
    values = np.arange(24.0).reshape(4, 6)
    expected = np.array([0, 2, 3]), np.array([values[1], values[0] + values[3], values[2]])
    given = [2, 0, 3, 2]
    for rows in [given, tuple(given), np.array(given, ">u2"), np.repeat(given, 2)[::2]]:
        for each in [values, np.asfortranarray(values), values.tolist()]:
            check(SparseRows(rows, each, np.int32(4)).merged(), expected, 4)
    swapped = SparseRows(given, values.astype(">f8"), 4).merged()
    check(swapped, (expected[0], expected[1].astype(">f8")), 4)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (([0, 7], [1.0, 2.0], 7), ValueError, r"rows\[1\] is 7, but the table has 7 rows"),
        (([-1], [1.0], 7), ValueError, r"rows\[0\] is -1"),
        ((np.array([2**64 - 1], np.uint64), [1.0], 7), ValueError, str(2**64 - 1)),
        (([1, 2**70], [1.0, 1.0], 7), ValueError, str(2**70)),
        (([1, 2], np.ones((3, 4)), 7), ValueError, r"2 rows, but values is float64\[3, 4\]"),
        (([1], 1.0, 7), ValueError, r"values is float64\[\]"),
        (([1.0, 2.5], [1, 2], 7), TypeError, "integers, not float64, as in 2.5"),
        (([True], [1], 7), TypeError, "integers, not bool, as in True"),
        (([[1]], [1], 7), ValueError, r"one dimension, but has shape \(1, 1\)"),
        (([1], [True], 7), TypeError, "dtype bool"),
        (([1], [1], 7.0), TypeError, "height must be an integer, not 7.0"),
        (([], [], -1), ValueError, "not -1"),
        (([], [], 2**63), ValueError, f"not {2**63}"),
        (([1], torch.ones(1, requires_grad=True), 7), ValueError, "requires grad"),
    ],
)
def test_bad_input_is_refused_with_the_offending_value(arguments, error, words):
    with pytest.raises(error, match=words):
        SparseRows(*arguments)


def test_rows_that_were_changed_afterwards_are_checked_again():
    rows = np.array([1, 2])
    x = SparseRows(rows, np.ones(2), 3)
    rows[0] = -1
    with pytest.raises(ValueError, match=r"rows\[0\] is -1"):
        x.add_to(np.zeros(3))


def test_an_empty_one_keeps_its_type_and_a_tall_one_takes_no_room():
    for rows in ([], [2**40 - 1, 5]):
        x = SparseRows(rows, np.ones((len(rows), 3), np.float32), 2**40)
        for y in [
            x.merged(),
            SparseRows.from_scipy(x.to_scipy()),
            SparseRows.from_torch(x.to_torch()),
        ]:
            assert (y.height, y.rows.tolist()) == (2**40, sorted(rows))
            oracle.same(np.asarray(y.values), x.values)
        assert repr(x) == f"<coterie.SparseRows of float32[{2**40}, 3]: {len(rows)} entries>"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_to_and_from_a_dense_table(dtype):
    x = SparseRows([3, 1, 3, 0], np.array([[1, 0], [0, 2], [4, 0], [0, 0]], dtype), 5)
    dense = np.array([[0, 0], [0, 2], [0, 0], [5, 0], [0, 0]], dtype)
    oracle.same(x.to_dense(), dense)
    check(SparseRows.from_dense(dense), (np.array([1, 3]), dense[[1, 3]]), 5)
    check(SparseRows.from_dense(dense[:, 0]), (np.array([3]), dense[[3], 0]), 5)
    table = np.ones((2, 5), dtype).T
    assert x.add_to(table) is table
    x.add_to(table, scale=2)
    oracle.same(table, (1 + 3 * dense.real.astype(int)).astype(dtype))


def test_add_to_refuses_what_does_not_fit_and_changes_nothing():
    x, table = SparseRows([1], [[1, 2]], 3), np.zeros((3, 2), int)
    for error, words, arguments in [
        (ValueError, r"table is int64\[2, 2\]", [table[:2]]),
        (TypeError, "dtype float64", [np.zeros((3, 2))]),
        (TypeError, "scaled by 0.5", [table, 0.5]),
        (TypeError, "must be a number", [table, "2"]),
        (ValueError, "read-only", [np.broadcast_to(0, (3, 2))]),
    ]:
        with pytest.raises(error, match=words):
            x.add_to(*arguments)
    assert not table.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_embedding_gradient_stays_a_tensor(dtype):
    layer = torch.nn.Embedding(6, 2, sparse=True, dtype=dtype)
    layer(torch.tensor([4, 1, 4])).sum().backward()
    x, dense = SparseRows.from_torch(layer.weight.grad), layer.weight.grad.to_dense()
    for y in [x.merged(), SparseRows.from_dense(dense), SparseRows.from_torch(dense.to_sparse())]:
        torch.testing.assert_close((y.rows, y.values), (torch.tensor([1, 4]), dense[[1, 4]]))
    torch.testing.assert_close(x.to_dense(), dense)
    torch.testing.assert_close(x.to_torch(), layer.weight.grad.coalesce())
    with pytest.raises(ValueError, match="requires grad"):
        x.add_to(layer.weight)
    with torch.no_grad():
        expected = layer.weight - 0.5 * dense
        torch.testing.assert_close(x.add_to(layer.weight, -0.5), expected, rtol=0, atol=0)
    with pytest.raises(TypeError, match="sparse COO"):
        SparseRows.from_torch(dense)


def test_scipy_arrays_of_any_format():
    coo = scipy.sparse.coo_array(([1.0, 2.0, 4.0], ([3, 0, 3], [1, 2, 1])), shape=(5, 3))
    for array in [coo, coo.tocsr(), coo.tocsc(), scipy.sparse.lil_matrix(coo)]:
        x = SparseRows.from_scipy(array)
        check(x, (np.array([0, 3]), coo.toarray()[[0, 3]]), 5)
        oracle.same(x.to_scipy().toarray(), coo.toarray())
    with pytest.raises(TypeError, match="not ndarray"):
        SparseRows.from_scipy(np.eye(2))


@pytest.mark.parametrize(
    "values",
    [
        np.arange(3000.0)[::3],
        np.arange(1000).astype(oracle.bfloat16),
        np.ones((1000, 0)),
        torch.arange(1000).bfloat16(),
    ],
)
def test_pickling_keeps_the_arrays_out_of_band(values):
    x, buffers = SparseRows(np.arange(1000) % 7, values, 9), []
    pickled = pickle.dumps(x, 5, buffer_callback=buffers.append)
    assert len(pickled) < 600
    read_only = [bytes(buffer) for buffer in buffers]
    for y in [pickle.loads(pickled, buffers=read_only), copy.deepcopy(x)]:
        assert (type(y.values), y.values.dtype, y.height) == (type(values), values.dtype, 9)
        assert (y.rows.tolist(), y.values.tolist()) == (x.rows.tolist(), values.tolist())
