"""Runs many scenarios on the backend "coterie" in one job, since importing torch takes seconds."""

import datetime
import os
import sys
import traceback
import warnings

import cloudpickle
import pytest
from harness import SHM

TIMEOUT = datetime.timedelta(seconds=60)


def single(name):
    """torch's call on one tensor, which has been renamed."""
    import torch.distributed as dist

    before = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}
    return getattr(dist, f"{name}_single", None) or getattr(dist, before[name])


def premul_sum(factor):
    import torch

    return torch._C._distributed_c10d._make_nccl_premul_sum(factor)


class Scenarios:
    """Decorates functions of (world, folder). Each gets a new default process group.

    `world` is a Group apart from it, for ranks to signal each other.
    """

    def __init__(self, size):
        self._size = size
        self._functions = []

    def __call__(self, function):
        self._functions.append(function)
        return function

    def run(self, root, dying=()):
        """Fails with all that went wrong. The last scenario must end the ranks in `dying`."""
        cloudpickle.register_pickle_by_value(sys.modules[self._functions[0].__module__])
        outcomes = SHM.outcomes(_run, self._size, self._functions, root, timeout=120, limit=280)
        problems = [path.read_text() for path in sorted(root.glob("*/failure*"))]
        for rank, outcome in enumerate(outcomes):
            if outcome.error or (outcome.exitcode is not None) != (rank in dying):
                problems.append(f"rank {rank} ended with {outcome.trace or outcome.exitcode}")
        if problems:
            pytest.fail("\n".join(problems), pytrace=False)


def _run(world, functions, root):
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["COTERIE_INTERFACE"] = "lo"
    warnings.simplefilter("ignore", FutureWarning)
    for function in functions:
        world.barrier()
        (folder := root / function.__name__).mkdir(exist_ok=True)
        place = {"rank": world.rank, "world_size": world.size, "timeout": TIMEOUT}
        dist.init_process_group("coterie", f"file://{folder}/store", **place)
        try:
            function(world, folder)
        except BaseException:
            words = f"{function.__name__}, rank {world.rank}: {traceback.format_exc()}"
            (folder / f"failure{world.rank}").write_text(words)
        dist.destroy_process_group()
