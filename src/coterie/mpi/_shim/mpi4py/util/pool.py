"""It can be imported, and any use of it raises."""

from typing import NoReturn

from coterie.mpi._errors import unsupported


def __getattr__(name: str) -> NoReturn:
    if name.startswith("__"):
        raise AttributeError(name)
    raise unsupported(f"mpi4py.util.pool.{name}", "use mpipool or schwimmbad, which run here")
