"""SparseRows."""

from __future__ import annotations

import functools
import importlib
import numbers
from typing import Any

import numpy as np

from coterie import _cuda
from coterie._arrays import checks, descriptors, dtypes, tensors
from coterie._arrays.inputs import Input, Kind, NDArray, Output, Spec, contents_of
from coterie._calls import ops
from coterie._native.sparse import are_plain, are_within
from coterie._sparse.entries import ROW, Entries, in_words, merge, unpacked

_LARGEST_SUMMAND = 2**43  # A world has at most 2**20 ranks.


class SparseRows:
    """A table of `height` rows that is zero but for `values[i]` in row `rows[i]`.

    Rows may come in any order, and repeats add up. `values` is kept without a copy, and what is
    made from it is of its kind: for a tensor, `rows` is a tensor too.
    """

    __module__ = "coterie"
    __slots__ = ("_height", "_rows", "_values")

    def __init__(self, rows: Any, values: Any, height: int) -> None:
        if are_plain(rows, values, height):
            self._rows, self._values, self._height = rows, values, height
            return
        self._height = checks.integer(height, "height")
        if not 0 <= self._height < 2**63:
            raise ValueError(f"height must be from 0 to 2**63 - 1, not {height}")
        indices = row_numbers(rows, "rows")
        if _cuda.is_device(values):
            spec = _cuda.location.GpuLocation.of(values, "values").read(values, "values").spec
        else:
            view, spec, kind = _checked_values(values)
            values = view if kind is Kind.NUMPY else values
        if indices.ndim != 1:
            raise ValueError(f"rows must have one dimension, but has shape {indices.shape}")
        if spec.shape[:1] != indices.shape:
            raise ValueError(f"there are {len(indices)} rows, but values is {spec}")
        if spec.name not in ops.DTYPES[1:]:
            raise TypeError(
                f"values has dtype {spec.name}, in which repeated rows can't be added; "
                f"use one of {', '.join(ops.DTYPES[1:])}"
            )
        check_range(indices, self._height, "rows")
        self._rows = indices if _is_plain(indices) else np.array(indices, ROW, order="C")
        self._values = values

    @property
    def rows(self) -> Any:
        """The row of each entry, as int64."""
        if tensors.is_tensor(self._values):
            rows = tensors.wrap(np.require(self._rows, requirements="W"), "int64")
            return rows if self._values.is_cpu else rows.to(self._values.device)
        return self._rows

    @property
    def values(self) -> Any:
        return self._values

    @property
    def height(self) -> int:
        return self._height

    def merged(self) -> SparseRows:
        """With rows sorted and distinct. Repeats are summed in the order given.

        If they are so already, the result shares this one's arrays.
        """
        table, kind, entries = take_apart(self)
        return assemble(table, kind, merge(table, entries))

    def to_dense(self) -> Any:
        """The whole table."""
        table, kind, entries = take_apart(self)
        rows, values = merge(table, entries)
        dense = np.zeros(table.shape, table.dtype)
        dense[rows] = values
        return _cuda.wrap(dense, table.name, kind)

    def add_to(self, table: Any, scale: complex = 1) -> Any:
        """Add `scale` times the merged rows to `table`, in place, and return that."""
        own, _, entries = take_apart(self)
        place = _cuda.location.GpuLocation.of(table, "table") if _cuda.is_device(table) else None
        target = place.read(table, "table", writing=True) if place else Output(table, "table")
        if target.spec.shape != own.shape:
            raise ValueError(f"table is {target.spec}, but this is {in_words(own)}")
        if target.spec.name != own.name:
            raise TypeError(f"table has dtype {target.spec.name}, but this is {in_words(own)}")
        factor = _factor(scale, own)
        rows, values = merge(own, entries)
        if not isinstance(target, Output):
            assert place is not None
            index = _cuda.host_copies.indices(place, rows, own.shape[0])
            change = _cuda.host_copies.upload(place, values, own.name)
            table[index] += change if factor == 1 else change * factor
        elif tensors.is_tensor(table):
            change = tensors.wrap(np.require(values, requirements="W"), own.name)
            index = tensors.wrap(np.require(rows, requirements="W"), "int64")
            table.index_add_(0, index, change if factor == 1 else change * factor)
        else:
            values = values.view(dtypes.named(own.name))
            target.view[rows] += values if factor == 1 else (values * factor).astype(values.dtype)
        return table

    @classmethod
    def from_dense(cls, table: Any) -> SparseRows:
        """The rows of `table` that have an element other than zero."""
        source = _cuda.on_host(table, "table")
        if not source.spec.shape:
            raise ValueError("a table needs a dimension for its rows, and a scalar has none")
        stands_in = dtypes.name_of(source.spec.dtype) != source.spec.name
        filled = _cuda.on_host(table != 0, "table").view if stands_in else source.view != 0
        rows = np.flatnonzero(filled.any(tuple(range(1, filled.ndim))))
        values = np.asarray(source.view[rows], source.spec.dtype)
        return cls(rows, _cuda.wrap(values, source.spec.name, source.kind), len(filled))

    @classmethod
    def from_torch(cls, tensor: Any) -> SparseRows:
        """From a sparse COO tensor, such as the gradient of `Embedding(sparse=True)`."""
        if not tensors.is_tensor(tensor) or not tensor.is_sparse or not tensor.sparse_dim():
            raise TypeError(
                "from_torch takes a sparse COO tensor with a sparse dimension; "
                "use from_dense for a dense one, and .to_sparse_coo() for other layouts"
            )
        torch = importlib.import_module("torch")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError("the tensor requires grad, and its graph would be cut; pass .detach()")
        if tensor.sparse_dim() == 1:
            return cls(tensor._indices()[0], tensor._values(), tensor.shape[0])
        rows, places = torch.unique(tensor._indices()[0], return_inverse=True)
        values = tensor._values().new_zeros((len(rows), *tensor.shape[1:]))
        values.index_put_((places, *tensor._indices()[1:]), tensor._values(), accumulate=True)
        return cls(rows, values, tensor.shape[0])

    def to_torch(self) -> Any:
        """A coalesced sparse COO tensor with one sparse dimension."""
        table, _, entries = take_apart(self)
        rows, values = (np.require(each, requirements="W") for each in merge(table, entries))
        return (
            importlib.import_module("torch")
            .sparse_coo_tensor(
                tensors.wrap(rows[None], "int64"),
                tensors.wrap(values, table.name),
                table.shape,
                is_coalesced=True,
                check_invariants=False,
                device="cpu",
            )
            .to(self._values.device if tensors.is_tensor(self._values) else "cpu")
        )

    @classmethod
    def from_scipy(cls, array: Any) -> SparseRows:
        """The rows in which a SciPy sparse array or matrix stores something."""
        if not importlib.import_module("scipy.sparse").issparse(array):
            raise TypeError(f"from_scipy takes a SciPy sparse array, not {type(array).__name__}")
        coo = array.tocoo()
        rows, places = np.unique(coo.coords[0], return_inverse=True)
        values = np.zeros((len(rows), *coo.shape[1:]), coo.dtype)
        np.add.at(values, (places, *coo.coords[1:]), coo.data)
        return cls(rows, values, coo.shape[0])

    def to_scipy(self) -> Any:
        """A `scipy.sparse.coo_array` that stores every element of the merged rows."""
        table, _, entries = take_apart(self)
        if table.name in ("float16", "bfloat16"):
            raise TypeError(f"SciPy's sparse arrays can't hold {table.name}; convert to float32")
        rows, values = merge(table, entries)
        places, *others = np.indices(values.shape).reshape(values.ndim, values.size)
        stored = values.flatten(), (rows[places], *others)
        return importlib.import_module("scipy.sparse").coo_array(stored, shape=table.shape)

    def __repr__(self) -> str:
        name = str(self._values.dtype).removeprefix("torch.")
        shape = [self._height, *self._values.shape[1:]]
        return f"<coterie.SparseRows of {name}{shape}: {len(self._rows)} entries>"

    def __reduce__(self) -> tuple[Any, ...]:
        # As bytes, since pickle keeps neither tensors nor NumPy's foreign dtypes out of band.
        values = self._values.detach() if tensors.is_tensor(self._values) else self._values
        source = _cuda.on_host(values, "values")
        data = source.dense().reshape(-1).view(np.uint8)
        return _unpickle, (
            self._rows,
            descriptors.encode(source.spec, int(source.kind)),
            data,
            self._height,
        )


def _checked_values(values: Any) -> Input:
    """A list becomes an array here, so Python's ints must be too small to wrap in any later sum."""
    source = Input.of(values, "values")
    if not isinstance(values, list | tuple | range) or source.view.dtype.kind not in "iu":
        return source
    largest = abs(source.view.astype(float)).sum(0).max(initial=0)
    if largest >= _LARGEST_SUMMAND and int in contents_of(values, "values").types:
        raise OverflowError(
            "values has Python ints that could overflow 64 bits when the rows of many ranks are "
            "added. Pass np.array(values) if they may wrap, or floats if they may be rounded"
        )
    return source


def _unpickle(rows: NDArray, descriptor: bytes, data: NDArray, height: int) -> SparseRows:
    if descriptor[0] & descriptors.LIBRARY == Kind.TORCH:
        data = np.require(data, requirements="W")  # Tensors can't be read-only.
    return SparseRows(rows, _cuda.unpack(descriptor, data), height)


def take_apart(x: SparseRows) -> tuple[Spec, Kind, Entries]:
    """The dense table's type, the kind of `x`, and its entries."""
    # The arrays are the user's, and may have changed since.
    rows, values = x._rows, x._values
    if are_plain(rows, values, x._height):
        return _table(values.dtype, x._height, values.shape[1:]), Kind.NUMPY, Entries(rows, values)
    source = _cuda.on_host(values, "values")
    check_range(x._rows, x._height, "rows")
    if source.spec.shape[:1] != x._rows.shape:
        raise ValueError(f"there are {len(x._rows)} rows, but values is {source.spec}")
    table = source.spec.shaped(x._height, *source.spec.shape[1:])
    return table, source.kind, Entries(x._rows, source.dense())


@functools.lru_cache(maxsize=256)
def _table(dtype: dtypes.DType, height: int, row_shape: tuple[int, ...]) -> Spec:
    return Spec(dtypes.name_of(dtype), dtype, (height, *row_shape))


def assemble(table: Spec, kind: Kind, entries: tuple[NDArray, NDArray]) -> SparseRows:
    x = SparseRows.__new__(SparseRows)
    (x._rows, values), x._height = entries, table.shape[0]
    x._values = values if kind is Kind.NUMPY else _cuda.wrap(values, table.name, kind)
    return x


def unpack(table: Spec, kind: Kind, block: NDArray) -> SparseRows:
    return assemble(table, kind, unpacked(table, block))


def refuse_out(out: object) -> None:
    if out is not None:
        raise TypeError(
            "a call on SparseRows takes no out=, since the number of rows in its result is not "
            "known beforehand; use the SparseRows that it returns"
        )


def row_numbers(value: Any, what: str) -> NDArray:
    """An array of integers, of any shape and size."""
    if isinstance(value, list | tuple):
        for number in value:
            if type(number) is int and not -(2**63) <= number < 2**63:
                raise ValueError(f"{what} has {number}, which is out of range for any table")
    source = _cuda.on_host(value, what)
    if source.view.size == 0:
        return np.empty(source.view.shape, ROW)  # An empty list is float64 to NumPy.
    if not source.spec.name.startswith(("int", "uint")):
        flat = source.view.ravel()
        odd = flat[flat != np.floor(flat)] if flat.dtype.kind == "f" else flat[:0]
        example = f", as in {[*odd[:1], flat[0]][0]}" if flat.dtype.name == source.spec.name else ""
        raise TypeError(f"{what} must be integers, not {source.spec.name}{example}")
    return source.view


def _is_plain(rows: NDArray) -> bool:
    flags = rows.flags
    return rows.dtype == ROW and flags.c_contiguous and flags.aligned


def check_range(rows: NDArray, height: int, what: str) -> None:
    # What is too large for int64 becomes negative.
    if not are_within(rows if _is_plain(rows) else rows.astype(ROW, order="C"), height):
        at = np.argwhere((rows < 0) | (rows >= height))[0].tolist()
        raise ValueError(f"{what}{at} is {rows[tuple(at)]}, but the table has {height} rows")


def _factor(scale: Any, table: Spec) -> Any:
    """`scale` as a Python number, which leaves the dtype of a product alone."""
    if not isinstance(scale, numbers.Complex):
        raise TypeError(f"scale must be a number, not {scale!r}")
    if isinstance(scale, numbers.Integral):
        return int(scale)
    if "int" in table.name or not (isinstance(scale, numbers.Real) or "complex" in table.name):
        raise TypeError(f"a table of {table.name} can't take rows that are scaled by {scale!r}")
    return float(scale) if isinstance(scale, numbers.Real) else complex(scale)
