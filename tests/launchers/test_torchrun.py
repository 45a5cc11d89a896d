import pytest
from harness import reserved_port
from jobs import COTERIE_RUN, ONCE, TORCHRUN, census

pytest.importorskip("torch")

_LOCAL = ["--master-addr=127.0.0.1", "--nproc-per-node=2"]


def test_one_node_under_coterie_run_with_a_restart_and_coterie_run_inside(jobs):
    inner = jobs.program(ONCE, "inner")
    source = f"""
        world = coterie.init()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            if world.rank == 1:
                os._exit(1)
            time.sleep(60)
        world.close()
        census(coterie.init())
        assert "torch" not in sys.modules
        if world.rank == 0:
            subprocess.run({[*COTERIE_RUN, "3", inner.path]}, check=True)
    """
    program = jobs.program(source)
    with reserved_port() as port:
        options = [*_LOCAL, f"--master-port={port}", "--max-restarts=1", program.path]
        jobs.run(*COTERIE_RUN, 1, *TORCHRUN[1:], *options)
    assert program.said() == census("torchrun", 2)
    assert inner.said() == census("coterie", 3)


def test_two_nodes_restart_with_different_counts(jobs, hosts):
    """The agent whose worker lives on restarts it without counting, and the store keeps keys."""
    source = """
        world = coterie.init()
        if not world.broadcast(os.path.exists("failed")):
            world.barrier()
            if world.rank == 1:
                pathlib.Path("failed").touch()
                os._exit(1)
            time.sleep(60)
        say(world.rank, sorted(world.all_gather_object(os.environ["TORCHELASTIC_RESTART_COUNT"])))
    """
    program = jobs.program(source)
    command = [*TORCHRUN, "--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d"]
    command += [f"--rdzv-endpoint={hosts[0].ipv4()}:29400"]
    agents = []
    for host in hosts:
        own = [f"--local-addr={host.ipv4()}", f"--rdzv-conf=is_host={int(host is hosts[0])}"]
        agents.append(jobs.start(*command, *own, program.path, host=host))
    jobs.finish(*agents)
    assert program.said() == [[0, ["0", "1"]], [1, ["0", "1"]]]


def test_plain_variables_share_the_port_with_torch_in_either_order(jobs):
    source = """
        import torch.distributed as dist
        first = coterie.init()
        dist.init_process_group("gloo")
        census(first)
        first.close()
        census(coterie.init())
        dist.barrier()
        dist.destroy_process_group()
    """
    program = jobs.program(source)
    with reserved_port() as port:
        env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        jobs.finish(*[jobs.start(*program.command, env=env | {"RANK": rank}) for rank in (0, 1)])
    assert program.said() == census("environment", 2, times=2)
