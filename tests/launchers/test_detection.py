"""What `find_rank_info` makes of environments that no launcher here produces."""

import os

import pytest
from harness import reserved_port
from jobs import COTERIE_RUN, ONCE, TWICE, census

import coterie
from coterie._bootstrap import environment
from coterie._bootstrap.environment import find_rank_info
from coterie._bootstrap.launchers.slurm import expand
from coterie._bootstrap.rank_info import LocalAddress, TcpAddress

PLAIN = {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "trainer-0", "MASTER_PORT": "23456"}
STEP = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "2",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_STEP_NODELIST": "gpu[09-11]",
}
TORCHRUN = PLAIN | {"TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": "4"}


@pytest.fixture
def detect(jobs, monkeypatch):
    def under(variables):
        with monkeypatch.context() as patch:
            for name in os.environ.keys() - jobs.env.keys():
                patch.delenv(name)
            for name, value in variables.items():
                patch.setenv(name, value)
            return find_rank_info()

    return under


@pytest.mark.parametrize(
    ("compressed", "names"),
    [
        ("vm", "vm"),
        ("a,b.example.org c", "a b.example.org c"),
        ("n[8-10]", "n8 n9 n10"),
        ("n[008-010,12,099-100]", "n008 n009 n010 n12 n099 n100"),
        ("gpu[3,1],login,cpu-[0-1]-ib", "gpu3 gpu1 login cpu-0-ib cpu-1-ib"),
        ("r[1-2]n[01-02]", "r1n01 r1n02 r2n01 r2n02"),
        ("[1-2]", "1 2"),
        ("10.0.0.[4-5]", "10.0.0.4 10.0.0.5"),
    ],
)
def test_node_lists(compressed, names):
    assert list(expand(compressed)) == names.split()


@pytest.mark.parametrize(
    "broken", ["", "n[1-", "n[]", "n[a-b]", "n[3-1]", "n[[1]]", "n1]", "n[1,]"]
)
def test_broken_node_lists(broken):
    with pytest.raises(ValueError, match="Slurm nodes"):
        list(expand(broken))


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"RANK": "1"}, "WORLD_SIZE is not set"),
        ({"WORLD_SIZE": "2"}, "RANK is not set"),
        (PLAIN | {"MASTER_ADDR": ""}, "MASTER_ADDR is not set"),
        (PLAIN | {"RANK": "-1"}, "RANK must be a whole number"),
        ({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2"}, "LOCAL_WORLD_SIZE=2"),
        ({"PMI_RANK": "0", "PMI_SIZE": "2", "PMI_PORT": "vm:1"}, "PMI_SIZE=2"),
        ({"PMI_ID": "0", "PMI_PORT": "vm:1"}, "PMI_ID=0"),
        ({"PMI_RANK": "0", "PMI_SIZE": "2", "PMI_FD": "999"}, "PMI_FD=999. is closed"),
        ({"PMIX_RANK": "0", "PMIX_NAMESPACE": "job"}, "PMIX_RANK=0"),
        ({"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}, "PMIX_NAMESPACE is not set"),
        ({"FLUX_TASK_RANK": "0", "FLUX_JOB_SIZE": "2"}, "FLUX_JOB_SIZE=2"),
        (STEP | {"SLURM_STEP_NODELIST": ""}, "SLURM_STEP_NODELIST is not set"),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}, "SLURM_PROCID=1"),
    ],
)
def test_signs_of_a_job_that_cannot_meet_are_an_error(detect, variables, words):
    with pytest.raises((ValueError, coterie.CoterieError), match=words):
        detect(variables)


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"MASTER_ADDR": "vm", "MASTER_PORT": "1"},
        {"WORLD_SIZE": "1"},
        {"PMI_RANK": "0", "PMI_SIZE": "1"},
        STEP | {"SLURM_STEP_ID": "4294967290", "SLURM_PROCID": "0"},  # salloc's own shell.
    ],
)
def test_alone(detect, variables):
    found = detect(variables)
    assert found is None or (found.rank, found.size) == (0, 1)


@pytest.mark.parametrize("exported", [{"WORLD_SIZE": "3"}, {"WORLD_SIZE": "3", "RANK": "2"}])
def test_a_batch_script_may_export_some_plain_variables(detect, exported):
    found = detect(STEP | exported)
    assert (found.launcher, found.rank, found.size) == ("slurm", 2, 3)
    assert str(found.address) == "Slurm step 7.0 on gpu09"


@pytest.mark.parametrize("blank", ["", " "])
@pytest.mark.parametrize("variables", [{}, PLAIN, STEP, TORCHRUN], ids=list("0PST"))
def test_an_empty_variable_counts_as_unset(detect, variables, blank):
    names = [*TORCHRUN, *STEP, *environment._SIZES, *environment._RANKS, "PMI_FD", "_COTERIE_JOB"]
    names += ["OMPI_COMM_WORLD_RANK", "SLURM_STEPID", "SLURM_NTASKS", "SLURM_PTY_PORT"]

    def place(found):
        return found and (found.launcher, found.rank, found.size, str(found.address))

    assert place(detect(dict.fromkeys(names, blank) | variables)) == place(detect(variables))


@pytest.mark.parametrize("address", ["::ffff:127.0.0.1", "[::FFFF:7f00:1]"])
def test_an_ipv4_address_may_be_written_as_ipv6(jobs, address):
    program = jobs.program(ONCE)
    with reserved_port() as port:
        env = {"WORLD_SIZE": 2, "MASTER_ADDR": address, "MASTER_PORT": port}
        env |= {"COTERIE_TRANSPORT": "tcp", "COTERIE_TOKEN": " ", "LOCAL_WORLD_SIZE": ""}
        jobs.finish(*[jobs.start(*program.command, env=env | {"RANK": rank}) for rank in (0, 1)])
    assert program.said() == census("environment", 2)


@pytest.mark.parametrize(
    "first",
    [
        "",
        pytest.param(
            "import torch.distributed as dist; dist.init_process_group('coterie')\n",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["alone", "after torch"],
)
def test_rank_0_alone_may_call_its_host_localhost(jobs, hosts, first):
    program = jobs.program(first + TWICE)
    jobs.env.pop("COTERIE_INTERFACE", None)
    near, far = hosts
    ranks = []
    for rank, (host, master) in enumerate([(near, "localhost"), (near, "node0"), (far, "node0")]):
        env = {"RANK": rank, "WORLD_SIZE": 3, "MASTER_ADDR": master, "MASTER_PORT": 29500}
        ranks.append(jobs.start(*program.command, host=host, env=env))
    jobs.finish(*ranks)
    assert program.said() == census("environment", 2, 1, times=2)


def test_where_plain_variables_meet(detect):
    assert detect(PLAIN).address == TcpAddress("trainer-0", 23456)
    here = PLAIN | {"LOCAL_WORLD_SIZE": "4"}
    assert isinstance(detect(here).address, LocalAddress)
    assert detect(here).address == detect(here | {"MASTER_ADDR": "localhost"}).address


def test_torchrun_jobs_with_one_run_id_meet_apart(detect):
    addresses = [detect(TORCHRUN | {"MASTER_PORT": port}).address for port in ("1", "2")]
    assert all(isinstance(address, LocalAddress) for address in addresses)
    assert addresses[0] != addresses[1]


def test_torchrun_without_a_store_leaves_the_port_free(detect):
    variables = TORCHRUN | {"LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_USE_AGENT_STORE": "False"}
    assert detect(variables).address == TcpAddress("trainer-0", 23456)


def test_a_task_that_numbers_its_children_must_say_where_they_meet(jobs):
    source = """
        try:
            coterie.init()
        except ValueError as error:
            say(str(error).partition(".")[0])
    """
    script = "RANK=5 WORLD_SIZE=6 $0 $1; true"
    program = jobs.program(source)
    jobs.run("sh", "-c", script, *program.command, env=STEP)
    assert program.said() == [["MASTER_ADDR is not set"]]


def test_plain_variables_set_by_a_rank_win(jobs):
    inner = jobs.program(ONCE)
    with reserved_port() as port:
        source = f"""
            env = os.environ | {{"WORLD_SIZE": "2", "MASTER_PORT": "{port}"}}
            ranks = [subprocess.Popen({inner.command}, env=env | {{"RANK": r}}) for r in "01"]
            assert [rank.wait() for rank in ranks] == [0, 0]
        """
        jobs.run(*COTERIE_RUN, 1, jobs.program(source, "outer").path)
    assert inner.said() == census("environment", 2)
