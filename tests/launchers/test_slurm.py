import functools
import shlex

import pytest
from jobs import COTERIE_RUN, ONCE, TORCHRUN, TWICE, census
from slurm_cluster import slurm_cluster


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster() as cluster:
        yield cluster


@pytest.fixture
def slurm(jobs, cluster):
    """Runs a command on the login node."""
    hosts, env = cluster
    jobs.env |= env
    return functools.partial(jobs.run, host=hosts[0])


def test_two_steps_at_once_on_one_node(jobs, slurm):
    source = """
        info = find_rank_info()
        if info.rank == 0:
            with info.address.listen() as listener:
                assert listener.family == socket.AF_UNIX
                pathlib.Path(sys.argv[1]).touch()
                await_file(sys.argv[2])
        census(coterie.init())
    """
    program = jobs.program(source)
    step = shlex.join(["srun", "--overlap", "-n2", *program.command])
    slurm("salloc", "-N1", "-n2", "sh", "-ec", f"{step} a b & {step} b a; wait $!")
    assert program.said() == census("slurm", 2, times=2)


def test_two_nodes_with_the_first_ports_taken(jobs, slurm):
    source = """
        import threading
        assert os.environ["SLURM_STEP_NODELIST"] == "node[0-1]"
        if (info := find_rank_info()).rank == 0:
            silent, talkative = [socket.create_server(("", p)) for p in info.address.ports[:2]]
            def talk():
                while True:
                    talkative.accept()[0].send(b"220 ready\\r\\n")
            threading.Thread(target=talk, daemon=True).start()
        for _ in range(2):
            with coterie.init() as world:
                census(world)
    """
    program = jobs.program(source)
    slurm("srun", "--nodelist=node[0-1]", "-n4", "--ntasks-per-node=2", *program.command)
    assert program.said() == census("slurm", 2, 2, times=2)


def test_rank_0_on_a_later_node_whose_name_is_no_hosts(jobs, slurm):
    program = jobs.program(TWICE + "assert world.rank or socket.gethostname() == 'node2'")
    nodes = ["--distribution=arbitrary", "--nodelist=alias,node1", "-n2"]
    slurm("srun", "--mpi=pmi2", *nodes, *program.command)
    assert program.said() == census("slurm", 1, 1, times=2)


@pytest.mark.parametrize("where", ["sbatch", "salloc", "sbatch from a task"])
def test_a_script_outside_srun_is_a_world_of_one(jobs, slurm, where):
    program = jobs.program(ONCE + "; pathlib.Path('done').touch()")
    sbatch = ["sbatch", "-n3", "--wrap", shlex.join(program.command)]
    if where == "salloc":
        slurm("salloc", "-n3", *program.command)
    elif where == "sbatch":
        slurm(*sbatch)
    else:
        slurm("srun", "-n2", "sh", "-c", f"[ $SLURM_PROCID = 0 ] || {shlex.join(sbatch)}")
    jobs.run(*jobs.program("await_file('done')", "waiter").command)
    assert program.said() == census(None, 1)


def test_coterie_run_under_srun(jobs, slurm):
    program = jobs.program(ONCE)
    slurm("srun", "-N2", *COTERIE_RUN, 2, program.path)
    assert program.said() == census("coterie", 2, times=2)


def test_srun_under_coterie_run(jobs, slurm):
    inner = jobs.program(ONCE)
    outer = jobs.program(f"subprocess.run({['srun', '-N2', *inner.command]}, check=True)", "outer")
    slurm(*COTERIE_RUN, 1, outer.path)
    assert inner.said() == census("slurm", 1, 1)


def test_mpiexec_under_srun(jobs, slurm, mpi):
    program = jobs.program(ONCE)
    command = shlex.join(map(str, [*mpi.on_one_host(3), *program.command]))
    slurm(
        "srun", "--nodelist=node0", "-N1", "-n2", "sh", "-c", f"[ $SLURM_PROCID = 1 ] || {command}"
    )
    assert program.said() == census(mpi.name, 3)


def test_mpiexec_that_starts_its_daemons_with_srun(jobs, slurm, mpi):
    program = jobs.program(ONCE)
    nodes = ["--nodelist=node[0-1]", "--ntasks-per-node=2", "-n4"]
    slurm("salloc", *nodes, *mpi.in_allocation(4), *program.command)
    assert program.said() == census(mpi.name, 2, 2)


def test_torchrun_under_srun_before_and_after_init_process_group(jobs, slurm):
    pytest.importorskip("torch")
    source = """
        with coterie.init() as world:
            census(world)
        import torch.distributed as dist
        dist.init_process_group("gloo")
        census(coterie.init())
        dist.barrier()
        dist.destroy_process_group()
    """
    program = jobs.program(source)
    options = "--nnodes=2 --master-addr=node0 --node-rank=$SLURM_NODEID"
    agent = f"{shlex.join(TORCHRUN)} {options} {program.path}"
    slurm("srun", "--nodelist=node[0-1]", "sh", "-c", agent, env={"GLOO_SOCKET_IFNAME": "eth0"})
    assert program.said() == census("torchrun", 1, 1, times=2)


def test_plain_variables_join_separate_steps(jobs, slurm):
    program = jobs.program(ONCE)
    step = "RANK={0} srun --nodelist=node{0} " + shlex.join(program.command)
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": "node0", "MASTER_PORT": 12345}
    slurm("sh", "-ec", f"{step.format(0)} & {step.format(1)}; wait $!", env=env)
    assert program.said() == census("environment", 1, 1)


def test_a_program_typed_into_an_interactive_step_does_not_wait_for_the_other_tasks(jobs, slurm):
    source = """
        try:
            coterie.init()
        except coterie.CoterieError as error:
            say("srun --pty" in str(error))
    """
    program = jobs.program(source)
    typist = f"""
        import pty
        pid, terminal = pty.fork()
        if pid == 0:
            os.execvp("srun", ["srun", "-n2", "--pty", "sh"])
        os.write(terminal, b"{shlex.join(program.command)}; exit\\n")
        sys.exit(os.waitpid(pid, 0)[1])
    """
    slurm(*jobs.program(typist, "typist").command)
    assert program.said() == [[True]]
