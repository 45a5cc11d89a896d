"""Whole programs: the entry point, the example and the manual's code."""

import importlib.util
import re

import netns
import pytest
from harness import reserved_port
from jobs import TORCHRUN
from manual import ROOT, blocks_of, code_of

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")


@pytest.fixture
def jobs(jobs):
    jobs.env["COTERIE_INTERFACE"] = "lo"
    return jobs


def torchrun(jobs, *arguments, ranks=2):
    """What the ranks print."""
    with reserved_port() as port:
        place = ["--master-addr=127.0.0.1", f"--master-port={port}", f"--nproc-per-node={ranks}"]
        jobs.run(*TORCHRUN, *place, *arguments)
    return max(jobs.folder.glob("output*")).read_text()


def test_importing_torch_registers_the_backend_and_changes_nothing_else(jobs):
    source = """if True:
        import sys, torch.distributed as dist
        loaded = {name for name in sys.modules if name.startswith("coterie")}
        assert loaded == {"coterie", "coterie._errors", "coterie._torch_entry"}, loaded
        for asked, name in [("cpu:gloo", "gloo"), (None, "gloo"), ("coterie", "custom")]:
            dist.init_process_group(asked, store=dist.HashStore(), rank=0, world_size=1)
            assert dist.group.WORLD.name() == name, asked
            dist.barrier()
            dist.destroy_process_group()

        # A torch that refuses it is still imported.
        from coterie._torch_entry import register
        del dist.Backend.backend_list
        register()
    """
    jobs.run(TORCHRUN[0], "-c", source)
    assert "torch refused the backend" in (jobs.folder / "output0").read_text()


@pytest.mark.parametrize("autoload", ["1", pytest.param("0", marks=pytest.mark.slow)])
def test_importing_coterie_torch_first(jobs, autoload):
    source = """
        import coterie.torch, torch.distributed as dist
        dist.init_process_group("coterie", store=dist.HashStore(), rank=0, world_size=1)
        say(coterie.torch.group_of().size)
    """
    program = jobs.program(source)
    jobs.run(*program.command, env={"TORCH_DEVICE_BACKEND_AUTOLOAD": autoload})
    assert program.said() == [[1]]


@pytest.mark.slow
def test_two_hosts_of_which_the_first_calls_itself_localhost(jobs):
    source = """
        import torch, torch.distributed as dist, coterie.torch
        dist.init_process_group("coterie")
        dist.all_reduce(x := torch.ones(100_000), group=dist.new_group())
        say(x.unique().tolist(), coterie.torch.group_of().local_size)
    """
    program = jobs.program(source)
    del jobs.env["COTERIE_INTERFACE"]
    with netns.Network(2) as network:
        ranks = []
        for rank, master in enumerate(["localhost", network.hosts[0].ipv4()]):
            env = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": master, "MASTER_PORT": 29500}
            ranks.append(jobs.start(*program.command, host=network.hosts[rank], env=env))
        jobs.finish(*ranks)
    assert program.said() == [[[2], 1]] * 2


@pytest.mark.slow
def test_the_example(jobs):
    output = torchrun(jobs, ROOT / "examples/ddp.py")
    assert float(re.search(r"2 ranks on coterie: (\S+)% right", output)[1]) > 98


@pytest.mark.slow
def test_the_manual_under_torchrun_with_a_restart_and_an_open_future_at_exit(jobs):
    manual = code_of("docs/torch.md")
    ending = """
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    if world.rank == 1:
        os._exit(1)
    time.sleep(60)
say(x.tolist(), names)
if world.rank == 0:
    dist.barrier(async_op=True).get_future().then(lambda _: None)
else:
    dist.irecv(x, 0).get_future()
"""
    program = jobs.program(manual + ending)
    torchrun(jobs, "--max-restarts=1", program.path)
    assert program.said() == [[[2, 2, 2, 2], ["rank 0", "rank 1"]]] * 2


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("number", range(3), ids=["accelerate", "transformers", "lightning"])
def test_the_manuals_frameworks_train_as_on_gloo(jobs, number, request):
    package = request.node.callspec.id
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    ending = """
weights = torch.cat([each.detach().flatten() for each in model.parameters()])
say(torch.distributed.get_backend(), weights.tolist())
"""
    said = {}
    for backend in ("coterie", "gloo"):
        source = blocks_of("docs/frameworks.md")[number].replace('"coterie"', repr(backend))
        program = jobs.program(source + ending, f"on_{backend}")
        torchrun(jobs, program.path)
        (name, said[backend]), other = program.said()
        assert [name, said[backend]] == other and name == backend
    assert said["coterie"] == said["gloo"]


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_tensor_parallel_decoding_gives_gloos_text(jobs, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    if not hub.try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json"):
        pytest.skip("needs the example's model, which a run of the example downloads")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    texts = []
    for backend in ("coterie", "gloo"):
        options = f"--backend={backend}", "--tokens=4", "--rounds=1"
        printed = torchrun(jobs, ROOT / "examples/tensor_parallel_decoding.py", *options, ranks=3)
        texts.append(re.search("The three primary colours are .+", printed)[0])
        assert f"ms a token on {backend}" in printed
    assert texts[0] == texts[1]


@pytest.mark.slow
def test_a_daemon_thread_may_be_in_a_call_at_exit(jobs):
    source = """
        import contextlib, threading, torch, torch.distributed as dist
        dist.init_process_group("coterie")

        def listen():
            while True:
                with contextlib.suppress(RuntimeError):
                    dist.recv(torch.zeros(1), 1 - dist.get_rank())

        threading.Thread(target=listen, daemon=True).start()
        time.sleep(0.2 + 0.5 * dist.get_rank())
        say("done")
    """
    program = jobs.program(source)
    torchrun(jobs, program.path)
    assert program.said() == [["done"]] * 2
