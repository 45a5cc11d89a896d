"""Importing this gives coterie.mpi.MPI itself."""

import sys

from coterie.mpi import MPI

sys.modules[__name__] = MPI
