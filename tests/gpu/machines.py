"""Where the scenarios run: on the simulation, or on real GPUs with torch or CuPy.

A scenario gets its group and a kit, which makes arrays on the rank's GPU and reads them.
"""

import dataclasses
import functools
import importlib.util
import sys

import cloudpickle
import numpy as np
import pytest
from gpu import simulated_arrays, simulated_cupy, simulation
from harness import SHM, TRUSTED

from coterie._cuda import devices, pipeline
from coterie._cuda.interface import UnavailableError
from coterie._gpu import messages


class Simulated:
    kind = simulated_cupy.Array

    def __init__(self, folder, ordinal):
        self.driver = simulation.install(folder, ordinal)
        simulated_arrays.Array.ordinal = ordinal
        simulated_cupy.install()

    def put(self, array):
        return self.kind.computed(np.copy, np.array(array))

    def get(self, array):
        assert type(array) is self.kind
        return array.get()

    def other_stream(self):
        return simulated_arrays.using(simulation.Stream())

    def keep_busy(self):
        """All of the simulation's work is late."""

    def stall(self, condition):
        simulated_arrays.current().add(lambda: bool(condition()))


class SimulatedDlpack(Simulated):
    kind = simulated_arrays.ByDlpack


class Torch:
    def __init__(self, folder, ordinal):
        self.torch = importlib.import_module("torch")
        self.torch.cuda.set_device(ordinal)

    def put(self, array):
        array = np.array(array)
        if array.dtype.name == "bfloat16":
            return self.torch.from_numpy(array.view("i2")).cuda().view(self.torch.bfloat16)
        return self.torch.from_numpy(array).cuda()

    def get(self, tensor):
        assert tensor.is_cuda and tensor.device.index == self.torch.cuda.current_device()
        if tensor.dtype == self.torch.bfloat16:
            return tensor.view(self.torch.int16).cpu().numpy().view("bfloat16")
        return tensor.cpu().numpy()

    def other_stream(self):
        return self.torch.cuda.stream(self.torch.cuda.Stream())

    def keep_busy(self):
        self.torch.cuda._sleep(100_000_000)


class CuPy:
    def __init__(self, folder, ordinal):
        self.cupy = importlib.import_module("cupy")
        self.cupy.cuda.Device(ordinal).use()

    def put(self, array):
        return self.cupy.asarray(np.array(array))

    def get(self, array):
        assert isinstance(array, self.cupy.ndarray)
        return array.get()

    def other_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def keep_busy(self):
        self.cupy.random.rand(1 << 24).sort()


@functools.cache
def real_gpus():
    """How many there are, or why there is none."""
    try:
        return devices.driver().count() or "CUDA finds no device"
    except UnavailableError as error:
        return str(error)


def require_gpus(module):
    if isinstance(count := real_gpus(), str):
        pytest.skip(f"no GPU: {count}")
    if importlib.util.find_spec(module) is None:
        pytest.skip(f"{module} is not installed")
    return count


@dataclasses.dataclass(frozen=True)
class Machine:
    """Ranks take turns with `gpus` GPUs. With None each has a real one, and so there may be few."""

    kit: type
    gpus: int | None
    layout: object = SHM

    def run(self, folder, scenario, size, *args, **options):
        size, arguments = self._job(folder, scenario, size, args)
        return self.layout.run(_rank, size, *arguments, **options)

    def outcomes(self, folder, scenario, size, *args, **options):
        size, arguments = self._job(folder, scenario, size, args)
        return self.layout.outcomes(_rank, size, *arguments, **options)

    def _job(self, folder, scenario, size, args):
        gpus = self.gpus
        if not issubclass(self.kit, Simulated):
            count = require_gpus(self.kit.__name__.lower())
            gpus, size = (gpus, size) if gpus else (count, min(size, count))
        cloudpickle.register_pickle_by_value(sys.modules[scenario.__module__])
        return size, (self.kit, folder, gpus, scenario, args)


def _rank(world, kind, folder, gpus, scenario, args):
    kit = kind(folder, world.rank % gpus)
    kit.gpus, kit.route = gpus, "nccl" if gpus >= world.size else "staged"
    pipeline.CHUNK, messages.LARGEST_EAGER = 1024, 256  # So that small arrays reach the edges.
    try:
        return scenario(world, kit, *args)
    finally:
        assert not simulation.faults
        assert simulation.opened <= {world.rank % gpus}


NCCL = Machine(Simulated, 8)
STAGED = Machine(Simulated, 1)
MACHINES = [
    pytest.param(NCCL, id="simulated-nccl"),
    pytest.param(STAGED, id="simulated-staged"),
    pytest.param(Machine(SimulatedDlpack, 8), id="simulated-dlpack", marks=pytest.mark.slow),
    pytest.param(Machine(Simulated, 2, TRUSTED), id="simulated-hosts", marks=pytest.mark.slow),
    *(
        pytest.param(Machine(kit, gpus), id=f"{kit.__name__}-{words}", marks=pytest.mark.gpu)
        for kit in (Torch, CuPy)
        for gpus, words in ((1, "one-gpu"), (None, "a-gpu-each"))
    ),
]
everywhere = pytest.mark.parametrize("machine", MACHINES)
both_routes = pytest.mark.parametrize("machine", [NCCL, STAGED], ids=["nccl", "staged"])

# The calls that NCCL can make, for two ranks. In each, rank 1 needs data from rank 0.
CALLS = {
    "all_reduce": lambda g, x, **k: g.all_reduce(x, **k),
    "all_reduce_many": lambda g, x, **k: g.all_reduce_many([x, x[:2]], **k),
    "reduce": lambda g, x, **k: g.reduce(x, root=1, **k),
    "reduce_scatter": lambda g, x, **k: g.reduce_scatter(x, **k),
    "all_gather": lambda g, x, **k: g.all_gather(x, **k),
    "gather": lambda g, x, **k: g.gather(x, root=1, **k),
    "scatter": lambda g, x, **k: g.scatter(x, **k),
    "broadcast": lambda g, x, **k: g.broadcast(x, **k),
    "all_to_all": lambda g, x, **k: g.all_to_all(x, split_axis=0, concat_axis=1, **k),
    "shift": lambda g, x, **k: g.shift(x, **k),
    "exchange": lambda g, x, **k: g.exchange({1 - g.rank: x}, [1 - g.rank], **k),
    "message": lambda g, x, **k: g.recv(0, out=x, **k) if g.rank else g.send(x, 1, **k),
}


def same(kit, array, expected):
    np.testing.assert_array_equal(kit.get(array), np.asarray(expected), strict=True)


def values(rank, *shape, dtype="float32"):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng([rank, *shape]).integers(1, 4, shape).astype(dtype)
