"""Runs every check on three ranks, and prints the name of each that has passed."""

import check_collectives
import check_communicators
import check_messages
import check_windows
from common import comm, rank

for module in (check_messages, check_collectives, check_communicators, check_windows):
    for name, check in vars(module).items():
        if name.startswith("check_"):
            check()
            comm.Barrier()
            if rank == 0:
                print("passed", name, flush=True)
