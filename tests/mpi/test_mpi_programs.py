"""One program of checks gives the same on Coterie and on Open MPI, however it is started."""

import pathlib
import re

import pytest
from jobs import COTERIE_RUN, PYTHON, TORCHRUN, Mpi

PROGRAMS = pathlib.Path(__file__).with_name("programs")
LAYER = [PYTHON, "-m", "coterie.mpi"]

WHOSE = """
import importlib.util
found = importlib.util.find_spec("mpi4py")
if found:
    from mpi4py import MPI
say(found and MPI.get_vendor()[0], found and MPI.COMM_WORLD.allreduce(1), sys.argv[1:], __name__)
"""


def assert_all_passed(jobs):
    sources = "".join(path.read_text() for path in PROGRAMS.glob("check_*.py"))
    checks = re.findall(r"^def (check_\w+)", sources, re.M)
    passed = re.findall(r"passed (check_\w+)", (jobs.folder / "output0").read_text())
    assert checks and sorted(passed) == sorted(checks)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_on_coterie(jobs, transport):
    jobs.run(*COTERIE_RUN, 3, "--mpi4py", PROGRAMS / "all.py", env={"COTERIE_TRANSPORT": transport})
    assert_all_passed(jobs)


@pytest.mark.slow
def test_on_open_mpi(jobs):
    mpi = Mpi("openmpi")
    jobs.run(*mpi.on_one_host(3), PYTHON, "-m", "mpi4py", PROGRAMS / "all.py", env=mpi.mpi4py)
    assert_all_passed(jobs)


def test_under_mpiexec_it_stands_in_for_a_real_mpi4py(jobs):
    mpi, program = Mpi("mpich"), jobs.program(WHOSE)
    jobs.run(*mpi.on_one_host(2), *LAYER, program.path, "-x", "y", env=mpi.mpi4py)
    assert program.said() == [["Coterie", 2, ["-x", "y"], "__main__"]] * 2


@pytest.mark.slow
def test_under_torchrun(jobs):
    program = jobs.program(WHOSE)
    options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    jobs.run(*TORCHRUN, *options, "-m", "coterie.mpi", program.path)
    assert program.said() == [["Coterie", 2, [], "__main__"]] * 2


def test_a_real_mpi4py_is_left_alone_unless_asked(jobs):
    source = """
        from coterie.mpi import MPI
        import mpi4py
        say(MPI.get_vendor()[0], MPI.COMM_WORLD.size, "launchers/mpich" in mpi4py.__file__)
    """
    program = jobs.program(source)
    jobs.run(*COTERIE_RUN, 2, program.path, env=Mpi("mpich").mpi4py)
    assert program.said() == [["Coterie", 2, True]] * 2


def test_under_spawn_and_alone(jobs):
    source = """
        from coterie.mpi import MPI

        def rank(world):
            return MPI.COMM_WORLD.allgather(world.rank)

        say(coterie.spawn(rank, 2, timeout=50), MPI.COMM_WORLD.size)
    """
    program = jobs.program(source)
    jobs.run(*program.command)
    assert program.said() == [[[[0, 1], [0, 1]], 1]]
