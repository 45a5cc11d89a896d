"""What needs torch or JAX themselves: the backend, the benchmark and the manual's code."""

import importlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from gpu.machines import real_gpus, require_gpus
from harness import SHM
from manual import blocks_of, output_of, output_of_job

from coterie._tools.bench.measure import measure
from coterie._tools.bench.options import BenchOptions, Collective
from coterie._tools.bench.report import Report


@pytest.mark.slow
def test_the_benchmark_of_devices_works_on_cpu_tensors():
    requests = [
        BenchOptions(Collective(name), (4096,), seconds=0.005, device="cpu:0")
        for name in ("all_reduce", "broadcast", "all_gather", "scan")
    ]
    found = SHM.run(lambda world: [measure(world, each) for each in requests], 2)[0]
    assert [rows[0].wrong for rows in found] == [0] * 4
    assert [rows[0].gloo_us is not None for rows in found] == [True, True, True, False]
    table = Report(requests[0], 2, "auto", found[0]).table().splitlines()
    assert table[2].endswith("route  torch NCCL  torch Gloo")
    assert table[4].split()[-3:] == ["-", "-", f"{found[0][0].gloo_us:.2f}"]


def test_the_benchmark_says_what_it_lacks():
    if not isinstance(real_gpus(), str):
        pytest.skip("there is a GPU")
    command = [sys.executable, "-m", "coterie", "bench", "--device", "cuda"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert "cuda can't work" in done.stderr


@pytest.mark.gpu
def test_the_benchmark_on_gpus():
    require_gpus("torch")
    report = json.loads(
        output_of("-m", "coterie", "bench", "--device", "cuda", "-b", "64M", "--json")
    )
    (row,) = report["rows"]
    assert report["wrong"] == 0 and row["route"] in ("nccl", "staged") and row["gloo_us"]


@pytest.mark.gpu
def test_the_code_in_the_manual_runs(tmp_path):
    require_gpus("torch")
    (code,) = blocks_of("docs/gpu.md")
    (tmp_path / "manual.py").write_text(code)
    assert output_of_job(2, tmp_path / "manual.py").count("route") == 2


def trains(world, path):
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(world.rank % torch.cuda.device_count())
    dist.init_process_group("coterie", f"file://{path}", rank=world.rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(300, 1).cuda())
    model(torch.full((1, 300), 2.0 * world.rank, device="cuda")).sum().backward()
    assert model.module.weight.grad.tolist() == [[1.0] * 300]
    with torch.cuda.stream(torch.cuda.Stream()):
        outputs = [torch.zeros(3, device="cuda") for _ in range(2)]
        dist.all_gather(outputs, torch.ones(3, device="cuda") + world.rank, async_op=True).wait()
        assert torch.stack(outputs).tolist() == [[1] * 3, [2] * 3]
    x = torch.full((100_000,), 1.0 + world.rank, device="cuda")
    dist.recv(x, 0) if world.rank else dist.send(x, 1)
    assert x.sum().item() == 100_000
    dist.destroy_process_group()


@pytest.mark.gpu
def test_the_backend_takes_cuda_tensors(tmp_path):
    require_gpus("torch")
    SHM.run(trains, 2, tmp_path / "store")


def with_jax(world):
    os.environ.update(JAX_PLATFORMS="", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    jax = importlib.import_module("jax")
    if jax.default_backend() != "gpu":
        return False
    device = jax.local_devices()[world.rank % jax.local_device_count()]
    x = jax.device_put(np.full((2, world.rank + 1), 2, "float32"), device) * 3
    joined = world.all_reduce(world.all_gather(x, axis=1))
    assert isinstance(joined, jax.Array) and joined.device == device
    np.testing.assert_array_equal(joined, np.full((2, 3), 12))
    return True


@pytest.mark.gpu
def test_jax_arrays():
    require_gpus("jax")
    if not all(SHM.run(with_jax, 2)):
        pytest.skip("this JAX is not built for CUDA")
