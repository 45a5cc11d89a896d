"""The predefined datatypes, and the two derived ones that are a NumPy view: runs and vectors."""

from __future__ import annotations

import dataclasses
import math
import operator
from typing import Any, Self

import numpy as np

from coterie._native.buffers import ItemLayout
from coterie.mpi import _constants as c
from coterie.mpi._errors import FOR_DATATYPES, MpiError, refuse_methods, unsupported
from coterie.mpi._handles import PREDEFINED, Named, Null, predefine


@dataclasses.dataclass(eq=False)
class Item:
    """One item of a datatype: an array of `base` with this `shape`, and `strides` in bytes."""

    base: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    extent: int
    numpy: np.dtype[Any] | None = None  # The same as a dtype, if there is one.
    pair: np.dtype[Any] | None = None  # The fields in `base`, for MINLOC and MAXLOC.
    combiner: int = c.COMBINER_NAMED
    name: str = ""
    layout: ItemLayout | None = None  # Once it is committed.
    attributes: dict[int, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.numbers = math.prod(self.shape)
        self.nbytes = self.numbers * self.base.itemsize  # As it travels.
        steps = zip(self.shape, self.strides, strict=True)
        self.is_dense = self.nbytes == self.extent and all(
            length == 1 or stride == self.base.itemsize * math.prod(self.shape[axis + 1 :])
            for axis, (length, stride) in enumerate(steps)
        )

    def duplicate(self) -> Item:
        return dataclasses.replace(self, combiner=c.COMBINER_DUP, name="", attributes={})

    def commit(self) -> None:
        gaps = ((), ()) if self.is_dense or not self.numbers else (self.shape, self.strides)
        self.layout = ItemLayout(self.base, self.extent, self.extent, *gaps)


class Datatype(Named):
    _null = Null("MPI_DATATYPE_NULL", c.ERR_TYPE)
    _state: Item

    def Get_size(self) -> int:
        item = self._state
        if item.pair is None:
            return item.nbytes
        return item.numbers * (item.pair[0].itemsize + item.pair[1].itemsize)

    def Get_extent(self) -> tuple[int, int]:
        return 0, self._state.extent

    Get_true_extent = Get_extent
    size = property(Get_size)
    extent = ub = true_extent = true_ub = property(lambda self: self._state.extent)
    lb = true_lb = property(lambda self: self.Get_extent()[0])
    combiner = property(lambda self: self._state.combiner if self else c.COMBINER_NAMED)
    is_named = is_predefined = property(lambda self: self.combiner == c.COMBINER_NAMED)

    @property
    def typechar(self) -> str:
        if not self:
            return ""
        numpy = self._state.numpy
        return numpy.char.replace("S", "c") if numpy is not None and self.is_named else "V"

    @property
    def typestr(self) -> str:
        if not self:
            return ""
        numpy = self._state.numpy
        return numpy.str[1:] if numpy is not None and self.is_named else f"V{self.extent}"

    def tocode(self) -> str:
        if self.typechar in ("", "V"):
            raise ValueError("cannot map this datatype to a character code")
        return self.typechar

    @classmethod
    def fromcode(cls, code: str) -> Datatype:
        if code not in BY_CODE:
            raise ValueError(f"cannot map the code {code!r} to a datatype")
        return BY_CODE[code]

    @classmethod
    def Match_size(cls, typeclass: int, size: int) -> Datatype:
        kinds = {c.TYPECLASS_INTEGER: "i", c.TYPECLASS_REAL: "f", c.TYPECLASS_COMPLEX: "c"}
        if (code := f"{kinds.get(typeclass)}{size}") not in BY_CODE:
            raise MpiError(c.ERR_ARG, f"no datatype of class {typeclass} has {size} bytes")
        return BY_CODE[code]

    def Dup(self) -> Self:
        copy = self._of(self._state.duplicate())
        self._copy_attributes(copy)
        return copy

    Create_dup = Dup

    def Create_contiguous(self, count: int) -> Self:
        made = self._repeated(1, count, 0, c.COMBINER_CONTIGUOUS)
        if (numpy := self._state.numpy) is not None:
            made._state.numpy = np.dtype((numpy, (count,)))
        return made

    def Create_vector(self, count: int, blocklength: int, stride: int) -> Self:
        if stride < 0:
            raise unsupported("MPI.Datatype.Create_vector with a negative stride", FOR_DATATYPES)
        return self._repeated(count, blocklength, stride, c.COMBINER_VECTOR)

    def _repeated(self, blocks: int, length: int, stride: int, combiner: int) -> Self:
        blocks, length, stride = map(operator.index, (blocks, length, stride))
        if min(blocks, length) < 0:
            raise MpiError(c.ERR_COUNT, "a count is negative")
        old = self._state
        shape = (blocks, length, *old.shape)
        strides = (stride * old.extent, old.extent, *old.strides)
        extent = ((blocks - 1) * stride + length) * old.extent if blocks and length else 0
        return self._of(Item(old.base, shape, strides, extent, None, old.pair, combiner))

    def Commit(self) -> Self:
        self._state.commit()
        return self

    def Free(self) -> None:
        if not self.is_named:
            self._delete_attributes()
        super().Free()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.is_named:
            return super().__reduce__()
        return _committed, (
            type(self),
            dataclasses.replace(self._state, layout=None, attributes={}),
        )

    def Pack_size(self, count: int, comm: object) -> int:
        """Programs ask this to size the buffer for Bsend."""
        return count * self._state.nbytes


def _committed(cls: type[Datatype], item: Item) -> Datatype:
    return cls._of(item).Commit()


refuse_methods(
    Datatype,
    "Create_hvector Create_indexed Create_hindexed Create_indexed_block Create_hindexed_block "
    "Create_struct Create_subarray Create_darray Create_resized Create_f90_integer Create_f90_real "
    "Create_f90_complex Get_value_index Get_envelope Get_contents decode Pack Unpack Pack_external "
    "Unpack_external Pack_external_size Resized",
    FOR_DATATYPES,
)


def _define(names: str, numpy: Any, base: Any = None, pair: Any = None) -> None:
    """`names` has a word for each datatype. Other names for the same one follow an `=`."""
    numbers = np.dtype(base or numpy)
    for group in names.split():
        name, *others = group.split("=")
        item = Item(numbers, (), (), numbers.itemsize, np.dtype(numpy), pair, name=f"MPI_{name}")
        datatype = Datatype._of(item).Commit()
        for each in (name, *others):
            predefine(each, datatype)


for _code, _names in {
    "?": "C_BOOL=BOOL CXX_BOOL LOGICAL1",
    "b": "SIGNED_CHAR INT8_T=SINT8_T INTEGER1",
    "h": "SHORT=SIGNED_SHORT INT16_T=SINT16_T INTEGER2 LOGICAL2",
    "i": "INT=SIGNED_INT INT32_T=SINT32_T INTEGER=F_INT INTEGER4 LOGICAL=F_BOOL LOGICAL4",
    "l": "LONG=SIGNED_LONG INT64_T=SINT64_T AINT OFFSET COUNT INTEGER8 LOGICAL8",
    "q": "LONG_LONG=SIGNED_LONG_LONG",
    "B": "BYTE PACKED UNSIGNED_CHAR UINT8_T",
    "H": "UNSIGNED_SHORT UINT16_T",
    "I": "UNSIGNED=UNSIGNED_INT UINT32_T",
    "L": "UNSIGNED_LONG UINT64_T",
    "Q": "UNSIGNED_LONG_LONG",
    "e": "FLOAT16_T",
    "f": "FLOAT FLOAT32_T REAL=F_FLOAT REAL4",
    "d": "DOUBLE FLOAT64_T DOUBLE_PRECISION=F_DOUBLE REAL8",
    "g": "LONG_DOUBLE",
    "F": "C_FLOAT_COMPLEX=C_COMPLEX CXX_FLOAT_COMPLEX COMPLEX=F_COMPLEX=F_FLOAT_COMPLEX COMPLEX8",
    "D": "C_DOUBLE_COMPLEX CXX_DOUBLE_COMPLEX DOUBLE_COMPLEX=F_DOUBLE_COMPLEX COMPLEX16",
    "G": "C_LONG_DOUBLE_COMPLEX CXX_LONG_DOUBLE_COMPLEX",
}.items():
    _define(_names, _code)
_define("CHAR CHARACTER", "S1", "b")
_define("WCHAR", "U1", "I")
for _code, _names in {
    "h": "SHORT_INT",
    "i": "TWOINT=INT_INT",
    "l": "LONG_INT",
    "f": "FLOAT_INT",
    "d": "DOUBLE_INT",
    "g": "LONG_DOUBLE_INT",
}.items():
    _pair = np.dtype([("f0", _code), ("f1", "i")], align=True)
    _define(_names, _pair, f"V{_pair.itemsize}", _pair)

DATATYPE_NULL = predefine("DATATYPE_NULL", Datatype())
# As MPI has it, a datatype that NumPy lacks is null.
for _name in ("BFLOAT16_T", "LOGICAL16", "INTEGER16", "REAL2", "REAL16", "COMPLEX4", "COMPLEX32"):
    predefine(_name, Datatype())

BYTE: Datatype = PREDEFINED["BYTE"]

BY_CODE: dict[str, Datatype] = {
    code: PREDEFINED[name]
    for name, codes in {
        "C_BOOL": "? b1",
        "SIGNED_CHAR": "b",
        "SHORT": "h",
        "INT": "i",
        "LONG": "l",
        "LONG_LONG": "q",
        "UNSIGNED_CHAR": "B",
        "UNSIGNED_SHORT": "H",
        "UNSIGNED": "I",
        "UNSIGNED_LONG": "L N P",
        "UNSIGNED_LONG_LONG": "Q",
        "COUNT": "n",
        "AINT": "p",
        "FLOAT16_T": "e f2",
        "FLOAT": "f f4",
        "DOUBLE": "d f8",
        "LONG_DOUBLE": "g f16",
        "C_FLOAT_COMPLEX": "F Zf c8",
        "C_DOUBLE_COMPLEX": "D Zd c16",
        "C_LONG_DOUBLE_COMPLEX": "G Zg c32",
        "INT8_T": "i1",
        "INT16_T": "i2",
        "INT32_T": "i4",
        "INT64_T": "i8 M M8 m m8",
        "UINT8_T": "u1",
        "UINT16_T": "u2 u 1u",
        "UINT32_T": "u4",
        "UINT64_T": "u8",
        "CHAR": "c a S S1 s 1s",
        "WCHAR": "U U1 w 1w",
    }.items()
    for code in codes.split()
}
"""By the codes of NumPy and of the buffer protocol. Libraries know it as `MPI._typedict`."""


def as_datatype(given: Any) -> Datatype:
    if isinstance(given, Datatype):
        return given
    if not isinstance(given, str) or given not in BY_CODE:
        raise KeyError(f"cannot map {given!r} to an MPI datatype")
    return BY_CODE[given]


def from_numpy_dtype(dtype: Any) -> Datatype:
    """A new datatype for one element. That of a record is its bytes, padding and all."""
    numpy = np.dtype(dtype)
    if numpy.hasobject or not numpy.isnative:
        raise ValueError(f"{numpy} holds objects, or is not in the machine's byte order")
    if numpy.subdtype is not None:
        made = from_numpy_dtype(numpy.base).Create_contiguous(math.prod(numpy.shape))
    elif numpy.kind in "VSU":
        each = BY_CODE.get(numpy.kind, BYTE)
        made = each.Create_contiguous(numpy.itemsize // each.extent)
    else:
        made = as_datatype(numpy.char).Dup()
    made._state.numpy = numpy
    return made


def to_numpy_dtype(datatype: Datatype) -> np.dtype[Any]:
    if not datatype or datatype._state.numpy is None:
        raise ValueError("this datatype is null, or has gaps that no dtype describes")
    return datatype._state.numpy
