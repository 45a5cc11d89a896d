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
from harness import MIXED, SHM

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")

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


@needs_torch
def test_on_three_ranks():
    assert len(CHECKS) > 10
    failures = MIXED.run(run_checks, 3, timeout=60, limit=110)
    if traces := [trace for by_name in failures for trace in by_name.values()]:
        pytest.fail("\n".join(traces), pytrace=False)


def compiled_and_checkpointed(world):
    import torch
    from torch.utils.checkpoint import checkpoint

    import coterie.torch as ct

    def loss(x):
        logits = ct.all_gather(world, ct.all_reduce(world, x * x, "prod").sin()) * x.sum()
        return ct.vocab_parallel_cross_entropy(world, logits, torch.tensor(1)) * 2

    def gradient(function):
        x = torch.tensor([1.0, world.rank + 0.5], requires_grad=True)
        function(x).backward()
        return x.grad

    expected = gradient(loss)
    assert "torch._dynamo" not in sys.modules
    for function in [
        torch.compile(loss, backend="aot_eager"),
        lambda x: checkpoint(loss, x, use_reentrant=True),
        lambda x: checkpoint(loss, x, use_reentrant=False),
    ]:
        torch.testing.assert_close(gradient(function), expected)


@needs_torch
@pytest.mark.slow
def test_under_compile_and_checkpointing():
    SHM.run(compiled_and_checkpointed, 2, timeout=60)


def test_without_torch_the_import_says_what_to_install():
    code = "import sys; sys.modules['torch'] = None; import coterie.torch"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ModuleNotFoundError: coterie.torch needs PyTorch" in done.stderr
    assert "pip install torch" in done.stderr
