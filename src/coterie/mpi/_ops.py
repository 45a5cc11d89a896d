"""Op. Coterie's kernels reduce what they can, and NumPy or the program's function the rest."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from coterie._arrays.inputs import NDArray
from coterie.mpi import _constants as c
from coterie.mpi._buffers import items, located, parse
from coterie.mpi._datatypes import Datatype
from coterie.mpi._errors import FOR_DATATYPES, MpiError, unsupported
from coterie.mpi._handles import Handle, Null, predefine
from coterie.mpi._memory import buffer

Binary = Callable[[Any, Any], Any]

NAMES = ["a function"]
"""By `Operator.number`."""


@dataclasses.dataclass(eq=False, slots=True)
class Operator:
    """Its functions take the lower rank's operand first."""

    number: int
    on_objects: Binary
    on_arrays: Callable[[NDArray, NDArray, Datatype], NDArray]
    kernel: str = ""  # Coterie's op.
    dtypes: frozenset[np.dtype[Any]] = frozenset()  # Those that it takes.
    is_commutative: bool = True
    function: Any = None  # That of Op.Create.

    def combiner(self, spec: Any) -> Binary:
        """A function of two vectors like that in the buffer `spec`. It leaves them alone."""
        datatype = parse(spec, False)[3]

        def combine(left: NDArray, right: NDArray) -> NDArray:
            if left.shape != right.shape or left.dtype != right.dtype:
                both = " and ".join(f"{each.dtype}[{each.size}]" for each in (left, right))
                raise MpiError(c.ERR_NOT_SAME, f"ranks have passed {both} to one reduction")
            return self.on_arrays(left, right, datatype)

        if self.number:  # Every rank finds a datatype that doesn't suit, and before it sends.
            combine(*np.empty((2, 0), datatype._state.base))
        elif not datatype._state.is_dense:
            raise unsupported("Op.Create's functions on datatypes with gaps", FOR_DATATYPES)
        combine.__qualname__ = NAMES[self.number]
        return combine


class Op(Handle):
    _null = Null("MPI_OP_NULL", c.ERR_OP)
    _state: Operator

    @classmethod
    def Create(cls, function: Callable[[Any, Any, Any], Any], commute: bool = False) -> Self:
        """For buffers, `function(left, right, datatype)` leaves its result in `right`.

        For objects it gets None for a datatype, and returns its result.
        """

        def on_arrays(left: NDArray, right: NDArray, datatype: Datatype) -> NDArray:
            result = right.copy()
            function(buffer(left), buffer(result), datatype)
            return result

        def on_objects(left: Any, right: Any) -> Any:
            return function(left, right, None)

        state = Operator(0, on_objects, on_arrays, is_commutative=bool(commute), function=function)
        return cls._of(state)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.is_predefined:
            return super().__reduce__()
        return type(self).Create, (self._state.function, self._state.is_commutative)

    def __call__(self, x: Any, y: Any, /) -> Any:
        if not self:
            raise ValueError("a null op can't be called")
        return self._state.on_objects(x, y)

    def Is_commutative(self) -> bool:
        return self._state.is_commutative

    is_commutative = property(Is_commutative)
    is_predefined = property(lambda self: not self or self._state.number > 0)

    def Reduce_local(self, inbuf: Any, inoutbuf: Any) -> None:
        given, taken = located(inbuf, False), located(inoutbuf, True)
        if given[1:3] != taken[1:3]:
            raise ValueError("the two buffers differ in their datatypes or counts")
        result = items(*taken, False)
        result[...] = self._state.combiner(inoutbuf)(items(*given, False), result)


def _define(name: str, on_objects: Binary, on_arrays: Any, kernel: str = "", codes: str = "") -> Op:
    NAMES.append(f"MPI.{name}")
    dtypes = frozenset(map(np.dtype, codes if kernel else ""))
    commutes = name not in ("REPLACE", "NO_OP")
    state = Operator(len(NAMES) - 1, on_objects, on_arrays, kernel, dtypes, commutes)
    return predefine(name, Op._of(state))


def _undefined(name: str, datatype: Datatype) -> MpiError:
    return MpiError(c.ERR_OP, f"MPI.{name} is not defined for {datatype.name or 'this datatype'}")


def _element_wise(name: str, on_objects: Binary, ufunc: np.ufunc, kernel: str, codes: str) -> Op:
    def on_arrays(left: NDArray, right: NDArray, datatype: Datatype) -> NDArray:
        if left.dtype.char not in codes:
            raise _undefined(name, datatype)
        with np.errstate(all="ignore"):
            return np.asarray(ufunc(left, right), left.dtype)

    return _define(name, on_objects, on_arrays, kernel, codes.replace("g", "").replace("G", ""))


def _with_location(name: str, is_better: Binary) -> Op:
    """Of equal values, the one with the lower location wins."""

    def on_objects(left: Any, right: Any) -> Any:
        (a, i), (b, j) = left, right
        return (b, j) if is_better(b, a) or (not is_better(a, b) and j < i) else (a, i)

    def on_arrays(left: NDArray, right: NDArray, datatype: Datatype) -> NDArray:
        if (pair := datatype._state.pair) is None:
            raise _undefined(name, datatype)
        (a, i), (b, j) = ((each.view(pair)["f0"], each.view(pair)["f1"]) for each in (left, right))
        return np.where(is_better(b, a) | (~is_better(a, b) & (j < i)), right, left)

    return _define(name, on_objects, on_arrays)


def _of_truths(bitwise: Binary, left: Any, right: Any) -> bool:
    return bool(bitwise(bool(left), bool(right)))


_and, _or, _xor = (
    functools.partial(_of_truths, each) for each in (operator.and_, operator.or_, operator.xor)
)
_WHOLE = "bhilqBHILQ"
_BITS, _REAL = "?" + _WHOLE, _WHOLE + "efdg"

OP_NULL = predefine("OP_NULL", Op())
SUM = _element_wise("SUM", operator.add, np.add, "sum", _REAL + "FDG")
PROD = _element_wise("PROD", operator.mul, np.multiply, "prod", _REAL + "FDG")
MAX = _element_wise("MAX", max, np.maximum, "max", "?" + _REAL)
MIN = _element_wise("MIN", min, np.minimum, "min", "?" + _REAL)
LAND = _element_wise("LAND", _and, np.logical_and, "all", _BITS)
LOR = _element_wise("LOR", _or, np.logical_or, "any", _BITS)
LXOR = _element_wise("LXOR", _xor, np.logical_xor, "", _BITS)
BAND = _element_wise("BAND", operator.and_, np.bitwise_and, "band", _BITS)
BOR = _element_wise("BOR", operator.or_, np.bitwise_or, "bor", _BITS)
BXOR = _element_wise("BXOR", operator.xor, np.bitwise_xor, "bxor", _BITS)
MAXLOC = _with_location("MAXLOC", operator.gt)
MINLOC = _with_location("MINLOC", operator.lt)
REPLACE = _define("REPLACE", lambda _, right: right, lambda _, right, __: right)
NO_OP = _define("NO_OP", lambda left, _: left, lambda left, *_: left)
