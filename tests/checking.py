"""Runs the functions named check_* of some files in one job, since importing a framework is slow.

Each gets a group of its own. CHECKS=pattern in the environment picks some of them.
"""

import importlib.util
import os
import pathlib
import re
import sys
import traceback

import pytest


def run_checks(layout, size, paths, limit=110):
    checks = [
        (str(path), name)
        for path in sorted(paths)
        for name in re.findall(r"^def (check_\w+)", path.read_text(), re.M)
    ]
    assert checks
    chosen = [check for check in checks if re.search(os.environ.get("CHECKS", ""), check[1])]
    failures = layout.run(_run, size, chosen, timeout=limit / 2, limit=limit)
    if traces := [trace for each in failures for trace in each]:
        pytest.fail("\n".join(traces), pytrace=False)


def _imported(path):
    """Under a name, since torch.compile looks a function's module up."""
    spec = importlib.util.spec_from_file_location(f"checks_{pathlib.Path(path).stem}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _run(world, checks):
    modules = {path: vars(_imported(path)) for path in dict(checks)}
    world.barrier()
    failures = []
    for path, name in checks:
        try:
            with world.subgroup(range(world.size)) as group:
                modules[path][name](group)
        except (Exception, pytest.fail.Exception) as error:
            # A rank that only lost a peer is not the cause.
            only_lost = "left after" in str(error)
            words = repr(error)[:100] if only_lost else traceback.format_exc()
            failures.append(f"{name}, rank {world.rank}: {words}")
    return failures
