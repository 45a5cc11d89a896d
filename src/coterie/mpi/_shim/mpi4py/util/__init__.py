"""mpi4py's utilities."""
