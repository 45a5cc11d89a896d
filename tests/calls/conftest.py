import pytest
from harness import MIXED, SHM, TCP

JOBS = {
    "alone": (SHM, 1),
    "shm-2": (SHM, 2),
    "shm-5": (SHM, 5),
    "tcp-2": (TCP, 2),
    "tcp-3": (TCP, 3),
    "mixed-6": (MIXED, 6),
}


@pytest.fixture(params=JOBS)
def run(request):
    """Runs a function on one rank, on two, and on odd or unequal numbers in every layout."""
    layout, size = JOBS[request.param]
    return lambda fn: layout.run(fn, size)
