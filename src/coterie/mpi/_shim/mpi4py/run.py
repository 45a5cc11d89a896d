"""mpi4py's runner, which has an error end the job. Here it does so anyway."""

from coterie.mpi.__main__ import main


def set_abort_status(status: object) -> None:
    """A rank that ends fails the calls that wait for it, so there is nothing to arrange."""


if __name__ == "__main__":
    main()
