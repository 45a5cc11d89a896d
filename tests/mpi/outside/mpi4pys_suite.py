"""Runs five files of mpi4py's own tests, from the folder given. Only those listed here may fail."""

import collections
import io
import sys
import unittest

from mpi4py import MPI

FILES = ["test_cco_obj", "test_p2p_obj", "test_cco_buf", "test_cco_vec", "test_p2p_buf"]
# Each runs on four communicators. The first words are those of its error.
EXPECTED = {
    "testBcastTypeIndexed": ("Create_indexed_block", "it needs an indexed datatype"),
    "testAlltoallwBottom": ("Create_struct", "it needs a struct datatype of absolute addresses"),
    "testConstructor": ("Prequest.handle", "it needs a request's handle for C"),
    "testCommLock": ("_comm_lock_table", "it looks at mpi4py's private table of locks"),
}

sys.path.insert(0, sys.argv[1])
suite = unittest.defaultTestLoader.loadTestsFromNames(FILES)
result = unittest.TextTestRunner(io.StringIO()).run(suite)
own = {
    getattr(test, "test_case", test).id(): trace for test, trace in result.errors + result.failures
}
failed = {name: trace for each in MPI.COMM_WORLD.allgather(own) for name, trace in each.items()}

known, unknown = collections.Counter(), []
for name, trace in failed.items():
    method = name.rpartition(".")[2]
    if method in EXPECTED and EXPECTED[method][0] in trace:
        known[method] += 1
    else:
        unknown.append(f"{name}\n{trace}")
if MPI.COMM_WORLD.rank == 0:
    passed = result.testsRun - len(failed) - len(result.skipped)
    print(f"{passed} of {result.testsRun} passed, and {len(result.skipped)} were skipped")
    for method, count in known.items():
        print(f"{method} failed {count} times, as {EXPECTED[method][1]}")
    sys.exit("\n".join(unknown) or passed < 290)
