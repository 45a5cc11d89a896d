"""coterie.torch, and a Group's calls in torch's graphs."""

import importlib.util
import pathlib
import subprocess
import sys

import pytest
from checking import run_checks
from harness import MIXED, SHM

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
HERE = pathlib.Path(__file__).parent


@needs_torch
def test_on_three_ranks():
    """Ranks 0 and 2 share memory, and rank 1 is on another host."""
    run_checks(MIXED, 3, HERE.glob("on_ranks/*.py"))


@needs_torch
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_compiled():
    run_checks(SHM, 2, HERE.glob("compiled/*.py"), limit=580)


def test_without_torch_the_import_says_what_to_install():
    code = "import sys; sys.modules['torch'] = None; import coterie.torch"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ModuleNotFoundError: coterie.torch needs PyTorch" in done.stderr
    assert "pip install torch" in done.stderr
