"""It can be imported, and any use of it raises."""

from typing import NoReturn

from coterie.mpi._errors import unsupported


def __getattr__(name: str) -> NoReturn:
    if name.startswith("__"):
        raise AttributeError(name)
    raise unsupported(
        f"mpi4py.util.sync.{name}", "use Win.Lock and Win.Fetch_and_op, or a coterie.Window"
    )
