"""coterie.torch. Importing torch takes seconds on every rank, so all checks share one job.

They are the functions named check_* under on_ranks/. Each gets groups of its own.
"""

import importlib.util
import pathlib
import re
import runpy
import subprocess
import sys
import traceback

import pytest
from harness import MIXED

CHECKS = [
    (str(path), name)
    for path in sorted((pathlib.Path(__file__).parent / "on_ranks").glob("*.py"))
    for name in re.findall(r"^def (check_\w+)", path.read_text(), re.M)
]


def run_checks(world):
    """Ranks 0 and 2 share memory, and rank 1 is on another host."""
    modules = {path: runpy.run_path(path) for path in dict(CHECKS)}
    world.barrier()
    failures = {}
    for path, name in CHECKS:
        try:
            with world.subgroup(range(world.size)) as group:
                modules[path][name](group)
        except (Exception, pytest.fail.Exception):
            failures[name] = f"rank {world.rank}: {traceback.format_exc()}"
    return failures


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
def test_on_three_ranks():
    assert len(CHECKS) > 10
    failures = MIXED.run(run_checks, 3, timeout=60, limit=110)
    if traces := [trace for by_name in failures for trace in by_name.values()]:
        pytest.fail("\n".join(traces), pytrace=False)


def test_without_torch_the_import_says_what_to_install():
    code = "import sys; sys.modules['torch'] = None; import coterie.torch"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ModuleNotFoundError: coterie.torch needs PyTorch" in done.stderr
    assert "pip install 'coterie[torch]'" in done.stderr
