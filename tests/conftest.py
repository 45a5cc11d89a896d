import os
import pathlib

import pytest
from harness import LAYOUTS

# Before any rank is started. The fork server imports the harness by this path.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(pathlib.Path(__file__).parent), os.environ.get("PYTHONPATH")])
)
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"


@pytest.fixture(params=LAYOUTS)
def layout(request):
    """Runs a test on shared memory, on TCP, and on unequal hosts that use both."""
    return LAYOUTS[request.param]
