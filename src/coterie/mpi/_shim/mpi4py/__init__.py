"""Stands in for mpi4py. It is on the path only under `python -m coterie.mpi`."""

import sys

from coterie.mpi import rc
from coterie.mpi._errors import FOR_C, refusal

__version__ = "4.1.2"  # The release whose interface it has.
__all__ = ["MPI", "rc"]

sys.modules["mpi4py.rc"] = rc  # type: ignore[assignment]
get_include = refusal("mpi4py.get_include", FOR_C)
profile = refusal("mpi4py.profile", "use coterie run --trace")


def get_config() -> dict[str, str]:
    """The compilers that it was built with: none."""
    return {}
