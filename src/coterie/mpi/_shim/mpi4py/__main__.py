"""`python -m mpi4py` has an error end the job, as it does here anyway."""

from coterie.mpi.__main__ import main

main()
