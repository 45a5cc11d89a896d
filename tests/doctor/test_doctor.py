import itertools
import os
import re
import subprocess
import sys

import netns
import pytest
from harness import MIXED, SHM
from meetings import Meeting, values
from typer.testing import CliRunner

from coterie import _native
from coterie._bootstrap import rdma
from coterie._system import cores
from coterie._tools.cli import app
from coterie._tools.doctor import host, links

TOPICS = ["cores", "SIMD", "shared memory", "interfaces", "RDMA", "limits", "launcher"]
ROW = r"(\d+) - (\d+) +(shm|tcp) +([\d.]+) +([\d.]+) +([\d.]+)  (.*)"


def doctor(spoil=False):
    """The command's status and output. With `spoil`, two words of each pass are sent changed."""
    if spoil:
        pattern, rank = links._pattern, int(os.environ["RANK"])

        def spoiled(source, target, turn):
            words = pattern(source, target, turn)
            words[[0, -1]] ^= source == rank
            return words

        links._pattern = spoiled
    result = CliRunner().invoke(app, ["doctor"], catch_exceptions=False)
    return result.exit_code, result.output


def topic(output, name):
    return re.search(rf"^{name} +(.*(\n {{15}}.*)*)", output, re.MULTILINE)[1]


@pytest.fixture
def job():
    with Meeting("node0", 29500) as meeting:
        yield meeting


def test_it_reports_on_this_host(job, tmp_path):
    env = {"HOME": tmp_path, "COTERIE_TOKEN": job.token, "COTERIE_TIMEOUT": 7}
    status, output = job.start(doctor, env=env).value()
    assert status == 0
    assert topic(output, "cores").startswith(f"{cores.usable_cores()} usable")
    assert topic(output, "SIMD").split()[0] == _native.instruction_sets()[0]
    assert topic(output, "shared memory").startswith("works")
    assert "lo: 127.0.0.1" in topic(output, "interfaces")
    assert re.search("works|not used|has no RDMA transport", topic(output, "RDMA"))
    assert re.match(r"open files: \d+", topic(output, "limits"))
    assert topic(output, "launcher").startswith("none")
    assert "COTERIE_TIMEOUT=7" in output and "COTERIE_TOKEN is set" in output
    assert job.token not in output and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("env", "named"),
    [
        ({"RANK": 0}, "WORLD_SIZE"),
        ({"COTERIE_INTERFACE": "nowhere0"}, "COTERIE_INTERFACE"),
        ({"COTERIE_TIMEOUT": "soon"}, "COTERIE_TIMEOUT"),
    ],
)
def test_what_would_stop_a_job_follows_the_report(job, env, named):
    status, output = job.start(doctor, env=env).value()
    assert status == 1 and named in output.partition("Error: ")[2]
    assert all(topic(output, name) for name in TOPICS)


def add_port(devices, state):
    port = devices / "mlx5_0" / "ports" / "1"
    port.mkdir(parents=True)
    files = {"state": state, "rate": "100 Gb/sec (4X EDR)", "link_layer": "InfiniBand"}
    for name, text in files.items():
        (port / name).write_text(f"{text}\n")


def test_rdma_devices_are_read_from_sysfs(tmp_path, monkeypatch):
    monkeypatch.setattr(rdma, "DEVICES", tmp_path)
    add_port(tmp_path, "1: DOWN")
    device, verdict = host.examine()["RDMA"].splitlines()
    assert device == "mlx5_0 port 1: InfiniBand, DOWN, 100 Gb/sec (4X EDR)"
    assert ("no RDMA port is up" if _native.verbs.BUILT else "has no RDMA transport") in verdict


@pytest.mark.parametrize("has_device", [False, True])
def test_a_build_without_rdma_says_what_to_install_and_is_healthy(job, tmp_path, has_device):
    def without_rdma():
        rdma.DEVICES, _native.verbs.BUILT = tmp_path, False
        del _native.verbs.open
        return doctor()

    if has_device:
        add_port(tmp_path, "4: ACTIVE")
    status, output = job.start(without_rdma).value()
    *ports, verdict = map(str.strip, topic(output, "RDMA").splitlines())
    assert status == 0
    assert ports == ["mlx5_0 port 1: InfiniBand, ACTIVE, 100 Gb/sec (4X EDR)"] * has_device
    assert "has no RDMA transport" in verdict and "libibverbs-dev" in verdict


def test_under_coterie_run():
    module = ["-m", "coterie"]
    command = [sys.executable, *module, "run", "-n", "2", *module, "doctor"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"launcher +coterie, with 2 ranks", output)
    assert [row[:3] for row in re.findall(ROW, output)] == [("0", "1", "shm")]


@pytest.mark.parametrize("spoiler", [None, 2])
def test_every_link_between_real_hosts_is_measured_and_checked(job, spoiler):
    env = {"WORLD_SIZE": 3, "MASTER_ADDR": "node0", "MASTER_PORT": job.port}
    env["COTERIE_TOKEN"] = job.token
    with netns.Network(2) as network:
        near, far = network.hosts
        far.shell("tc qdisc add dev eth0 root tbf rate 800mbit burst 256kb latency 50ms")
        ranks = [
            job.start(doctor, rank == spoiler, host=place, env=env | {"RANK": rank})
            for rank, place in enumerate([near, near, far])
        ]
        (status, output), *others = values(ranks)
    assert others == [(0, "")] * 2 and status == (spoiler is not None)
    assert f"ranks 0 and 1 on node0, reached at {near.ipv4()}" in output
    assert f"rank 2 on node1, reached at {far.ipv4()}" in output
    assert f"eth0: {far.ipv4()}" in output
    rows = re.findall(ROW, output)
    assert [row[:3] for row in rows] == [("0", "1", "shm"), ("0", "2", "tcp"), ("1", "2", "tcp")]
    assert all(float(figure) > 0 for row in rows for figure in row[3:6])
    assert all(float(row[5]) < 0.11 for row in rows[1:])  # The way back is the shaped one.
    across = "ok" if spoiler is None else "6 words WRONG"
    assert [row[6] for row in rows] == ["ok", across, across]


@pytest.mark.parametrize("size", [2, 8, 9, 16])
def test_the_schedule_has_each_pair_once_and_no_rank_twice_in_a_round(size):
    rounds = links.schedule(size)
    assert sorted(itertools.chain(*rounds)) == list(itertools.combinations(range(size), 2))
    assert all(len(set(itertools.chain(*pairs))) == 2 * len(pairs) for pairs in rounds)


def test_a_large_job_gets_its_worst_links_and_medians():
    def measure(world):
        links._WORDS, links._ROUND_TRIPS = 1024, 2
        return links.measure(world)

    found = MIXED.run(measure, 9)[0]
    fastest = max(found, key=lambda link: min(link.up, link.down))
    text = links.table([link._replace(wrong=5 * (link == fastest)) for link in found])
    rows = re.findall(ROW, text)
    assert len(rows) == 28 and re.findall(r"median +(\w+)", text) == ["shm", "tcp"]
    assert (str(fastest.low), str(fastest.high), "5 words WRONG") in [(*r[:2], r[6]) for r in rows]
    assert text.endswith("36 links tested: 1 delivered WRONG data")


def test_a_link_that_fails_is_named():
    def measure(world):
        return links.measure(world) if world.rank == 0 else world.barrier()

    error = SHM.outcomes(measure, 2)[0].error
    assert error.ranks == [1] and error.__notes__ == ["Rank 0 was testing its link to rank 1."]
