"""Between NumPy's dtypes and datatypes."""

from coterie.mpi._datatypes import from_numpy_dtype, to_numpy_dtype

__all__ = ["from_numpy_dtype", "to_numpy_dtype"]
