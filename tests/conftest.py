import os
import pathlib
import signal

import pytest
from harness import LAYOUTS
from jobs import Jobs

# Before any rank is started. The fork server imports the harness by this path.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(pathlib.Path(__file__).parent), os.environ.get("PYTHONPATH")])
)
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"
# A shell's background job ignores Ctrl-C, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Jobs get a home of their own, and must not each compile the adapters.
os.environ.setdefault(
    "COTERIE_CACHE_DIR", str(pathlib.Path(__file__).parents[1] / "build/adapters")
)


@pytest.fixture(params=LAYOUTS)
def layout(request):
    """Runs a test on shared memory, on TCP, and on unequal hosts that use both."""
    return LAYOUTS[request.param]


@pytest.fixture
def board(tmp_path):
    from faulting import Board  # It imports NumPy, which must see the settings above.

    return Board(tmp_path)


@pytest.fixture
def jobs(tmp_path):
    with Jobs(tmp_path) as started:
        yield started
