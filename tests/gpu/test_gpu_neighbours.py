"""A call leaves the array libraries as it found them: their streams, GPUs and exports."""

import gc
import importlib
import pathlib
import threading
import tomllib
import types

import numpy as np
import pytest
from gpu import simulated_arrays, simulated_cupy, simulation
from gpu.machines import CALLS, NCCL, Machine, SimulatedDlpack, both_routes, same
from gpu.simulated_arrays import ByInterface
from harness import SHM
from packaging.requirements import Requirement

import coterie
from coterie._arrays.inputs import Spec
from coterie._cuda import libraries


def uses_a_stream(world, kit):
    first, second = simulated_cupy.Stream(), simulated_cupy.Stream()
    first.use()
    total = world.all_reduce(kit.put(np.ones(8)) * 2) * 3
    assert simulated_cupy.get_current_stream() == first
    same(kit, total, np.full(8, 12.0))
    with world.window(np.ones(8)) as window:
        # The waiting thread fills `out` in the stream of the call.
        work = window.get(kit.put(np.zeros(16))[::2], 0, async_op=True)
        second.use()
        same(kit, work.wait(), np.ones(8))
        assert simulated_cupy.get_current_stream() == second
        world.barrier()


@both_routes
def test_a_stream_that_cupy_was_told_to_use_stays_current(machine, tmp_path):
    machine.run(tmp_path, uses_a_stream, 2)


def stays_on_its_gpu(world, kit):
    x, found = kit.put(np.ones(600)), []
    world.all_gather(x, async_op=True).wait()
    thread = threading.Thread(target=lambda: found.append(world.all_reduce(x)))
    thread.start()
    thread.join()
    same(kit, found[0], np.full(600, 2.0))
    nothing = ByInterface(x[:0])
    nothing.__cuda_array_interface__["data"] = (0, False)  # It tells of no GPU.
    world.all_reduce(nothing, out=nothing)
    return simulation.current_gpu(), simulation.opened


def test_no_thread_opens_another_gpu(tmp_path):
    assert NCCL.run(tmp_path, stays_on_its_gpu, 2) == [(0, {0}), (1, {1})]


def makes_jax_arrays(world):
    jax = importlib.import_module("jax")
    jax.config.update("jax_num_cpu_devices", 2)
    library, second = libraries.Jax(), jax.devices()[1]
    place = types.SimpleNamespace(setting=(jax.numpy, second))
    with jax.transfer_guard_device_to_device("disallow_explicit"), library.entered(place):
        for shape in [(), (3, 2)]:
            assert library.empty(place, Spec("float32", np.dtype("f4"), shape)).device == second


def test_jax_makes_a_result_on_its_own_device_alone():
    SHM.run(makes_jax_arrays, 1)


def releases(world, kit):
    gc.disable()
    x, peer = kit.put(np.ones((100, 6))), 1 - world.rank
    window = world.window(np.zeros(600))
    calls = CALLS | {
        "strided": lambda g, x, **k: g.all_gather(x[::2], axis=1, **k),
        "small message": lambda g, x, **k: (
            g.recv(peer, out=x[:1], **k) if g.rank else g.send(x[:1], peer, **k)
        ),
        "sparse": lambda g, x, **k: g.all_reduce(coterie.SparseRows(range(100), x, 100), **k),
        "gather_rows": lambda g, x, **k: g.gather_rows(x, [1, 150], **k),
        "put": lambda g, x, **k: window.put(x, peer, **k),
        "put_blocks": lambda g, x, **k: window.put_blocks(x, peer, [0], [0], 5, **k),
        "get": lambda g, x, **k: window.get(x, peer, **k),
    }
    for name, call in calls.items():
        result = call(world, x)
        assert not simulated_arrays.exports, name
        work = call(world, x, async_op=True)
        result = result, work.wait()
        assert not simulated_arrays.exports, f"{name}, in the background"
    world.barrier()


@pytest.mark.parametrize("gpus", [2, 1], ids=["nccl", "staged"])
def test_no_dlpack_export_outlasts_its_call(gpus, tmp_path):
    Machine(SimulatedDlpack, gpus).run(tmp_path, releases, 2)


@pytest.mark.parametrize(
    ("core", "bindings", "imports"),
    [
        ("1.0.0", "13.0.3", False),
        ("1.3.1", "12.9.4", False),
        ("1.3.1", "13.0.3", False),
        ("1.2.2", "12.9.4", True),  # Releases of torch pin these two.
        ("1.2.2", "13.0.3", True),
        ("1.2.2", "13.5.1", True),
    ],
)
def test_the_extra_admits_the_releases_that_import_together(core, bindings, imports):
    project = tomllib.loads((pathlib.Path(__file__).parents[2] / "pyproject.toml").read_text())
    extra = map(Requirement, project["project"]["optional-dependencies"]["cuda"])
    admitted = {each.name: each.specifier for each in extra}
    assert (core in admitted["cuda-core"] and bindings in admitted["cuda-bindings"]) == imports
