"""mpi4py's interface on Coterie. It needs no MPI.

    from coterie.mpi import MPI

Or leave the program as it is, and start it with `coterie run --mpi4py` or `python -m coterie.mpi`.
"""

from coterie.mpi._options import rc

__all__ = ["MPI", "rc"]  # Importing MPI joins the job, so this file leaves that to the program.
