"""What can be shown without a device. The rest is in guest/, for `make test-rdma`."""

import ipaddress
import logging.handlers

import pytest
from harness import TRUSTED, Layout, reserved_port
from manual import blocks_of
from meetings import Meeting, values

import coterie
from coterie._bootstrap import rdma

no_device = pytest.mark.skipif(bool(rdma.ports()), reason="this machine has an RDMA device")


def add_port(devices, name, link="Ethernet", state="4: ACTIVE", rate=100, gids=()):
    """As the kernel shows it. `gids` has (address, type, interface), or None for an empty entry."""
    files = {"link_layer": link, "state": state, "rate": f"{rate} Gb/sec (4X EDR)"}
    for number, gid in enumerate([*gids, None]):
        address, kind, interface = gid or ("::", None, None)
        files[f"gids/{number}"] = ipaddress.IPv6Address(address).exploded
        if interface:
            files[f"gid_attrs/types/{number}"], files[f"gid_attrs/ndevs/{number}"] = kind, interface
    for file, text in files.items():
        path = devices / name / "ports/1" / file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


def roce(interface, *addresses):
    every = ["fe80::1", *(f"::ffff:{address}" for address in addresses)]
    return [(address, kind, interface) for address in every for kind in ("IB/RoCE v1", "RoCE v2")]


def best(devices, address="", interface=""):
    port, gid = rdma.choices(rdma.ports(devices), address, interface, [[0]])[0]
    return str(port).split()[0], gid.number


def test_the_named_interface_comes_first_then_the_rate_then_the_address(tmp_path):
    add_port(tmp_path, "mlx5_0", gids=roce("eth0", "10.0.0.1"))
    add_port(tmp_path, "mlx5_1", gids=roce("eth1", "10.0.1.1", "10.0.1.2"))
    add_port(tmp_path, "mlx5_2", state="1: DOWN", rate=800, gids=roce("eth2", "10.0.2.1"))
    assert best(tmp_path) == best(tmp_path, "10.0.2.1", "eth2") == ("mlx5_0", 3)
    assert best(tmp_path, "10.0.1.2") == ("mlx5_1", 5)
    for name, rate in {"mlx5_3": 400, "mlx5_4": 56}.items():
        add_port(tmp_path, name, "InfiniBand", rate=rate, gids=[("fe80::7", None, None)])
    (tmp_path / "mlx5_4/device/net/ib4").mkdir(parents=True)
    assert best(tmp_path, "10.0.1.2") == ("mlx5_3", 0)
    assert best(tmp_path, "10.0.1.1", "eth1") == ("mlx5_1", 3)
    assert best(tmp_path, "10.0.4.1", "ib4") == ("mlx5_4", 0)


def spread(devices, affinities, address="", interface=""):
    """The number of the adapter that each rank of a host takes."""
    found, ends = rdma.ports(devices), range(1, len(affinities) + 1)
    firsts = [rdma.choices(found, address, interface, affinities[:end])[0] for end in ends]
    return [int(str(port).split()[0].removeprefix("mlx5_")) for port, _ in firsts]


@pytest.fixture
def adapters(tmp_path, monkeypatch):
    """Makes equal adapters on the given NUMA nodes. Each socket has two, and node n has CPU n."""
    monkeypatch.setattr(rdma, "NUMA_NODES", tmp_path / "nodes")
    for node, row in enumerate(["10 12 32 32", "12 10 32 32", "32 32 10 12", "32 32 12 10"]):
        (rdma.NUMA_NODES / f"node{node}/cpu{node}").mkdir(parents=True)
        (rdma.NUMA_NODES / f"node{node}/cpulist").write_text(f"{node}\n")
        (rdma.NUMA_NODES / f"node{node}/distance").write_text(f"{row}\n")

    def make(*nodes):
        for number, node in enumerate(nodes):
            add_port(tmp_path, f"mlx5_{number}", gids=roce(f"eth{number}", f"10.0.{number}.1"))
            (tmp_path / f"mlx5_{number}/device").mkdir()
            (tmp_path / f"mlx5_{number}/device/numa_node").write_text(f"{node}\n")
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("nodes", "affinities", "expected"),
    [
        ([0, 0, 0, 0, 2, 2, 2, 2], [[0, 1, 2, 3]] * 9, [0, 1, 2, 3, 4, 5, 6, 7, 0]),
        ([0, 0, 2, 2], [[2], [0], [2], [0], [2]], [2, 0, 3, 1, 2]),
        ([1, 3], [[0], [1], [2], [3]], [0, 0, 1, 1]),  # The other node of the same socket.
        ([0, 0], [[3], [3], [3]], [0, 1, 0]),
        ([-1, -1, -1], [[0], [0], [3], [3]], [0, 1, 2, 0]),  # As in most virtual machines.
    ],
)
def test_a_host_s_ranks_spread_over_the_nearest_ports(adapters, nodes, affinities, expected):
    assert spread(adapters(*nodes), affinities) == expected


def test_ranks_spread_only_over_equal_ports(adapters):
    devices, ranks = adapters(2, 2), [[0]] * 3
    add_port(devices, "mlx5_2", rate=25, gids=roce("eth2", "10.0.2.1"))
    add_port(devices, "mlx5_3", state="1: DOWN", gids=roce("eth3", "10.0.3.1"))
    add_port(devices, "mlx5_4", gids=roce("eth4"))
    add_port(devices, "mlx5_5", "InfiniBand", gids=[("fe80::7", None, None)])
    assert spread(devices, ranks) == [0, 1, 0]
    assert spread(devices, ranks, "10.0.1.1") == [1, 0, 1]
    assert spread(devices, ranks, "10.0.1.1", "eth1") == [1, 1, 1]
    assert len(rdma.choices(rdma.ports(devices), "", "", ranks)) == 5  # If that one fails.


@no_device
def test_in_init_each_rank_counts_only_those_of_its_host(adapters):
    def rank(options, devices):
        rdma.DEVICES, rdma.verbs.BUILT, tried = devices, True, []

        def refuse(device, *_):
            tried.append(device)
            raise OSError

        rdma.verbs.open = refuse
        coterie.init(**options, trust_network=True).close()
        return tried[0]

    devices = adapters(-1, -1, -1)
    with reserved_port() as port, Meeting("127.0.0.1", port) as job:
        hosts = enumerate({"_COTERIE_HOST": host} for host in "abaab")
        ranks = [job.start(rank, job.options(r, 5), devices, env=env) for r, env in hosts]
        assert values(ranks) == [f"mlx5_{number}" for number in (0, 0, 1, 2, 1)]


def test_a_container_s_addresses_are_found_behind_empty_entries(tmp_path):
    add_port(tmp_path, "mlx5_0")
    with pytest.raises(rdma.UnusableError, match="mlx5_0 port 1 has no address"):
        best(tmp_path)
    add_port(tmp_path, "mlx5_0", gids=[None] * 40 + roce("net1", "10.0.0.1"))
    assert best(tmp_path) == ("mlx5_0", 43)


@no_device
def test_without_a_device_verbs_says_so_on_every_rank():
    with pytest.raises(coterie.CoterieError, match="there is no RDMA device"):
        coterie.init(rank=0, size=1, transport="verbs")
    for outcome in Layout("verbs").outcomes(lambda world: None, 2):
        assert "ranks 0 and 1 can't use" in str(outcome.error)
        assert "there is no RDMA device" in str(outcome.error)


@no_device
def test_without_a_device_auto_uses_tcp_and_loads_nothing():
    def job(world):
        with open("/proc/self/maps") as maps:
            return world.stats()["peers"][1 - world.rank]["transport"], "libibverbs" in maps.read()

    assert TRUSTED.run(job, 2) == [("tcp", False)] * 2


def test_a_job_that_could_have_used_rdma_says_so_once_and_does_not(adapters):
    def rank(options, devices):
        rdma.DEVICES, rdma.verbs.BUILT, rdma.verbs.open = devices, True, None
        records = logging.handlers.BufferingHandler(100)
        logging.getLogger("coterie").addHandler(records)
        for _ in range(2):
            with coterie.init(**options) as world:
                assert world.stats()["peers"][1 - world.rank]["transport"] == "tcp"
        return ["COTERIE_TRUST_NETWORK=1" in each.getMessage() for each in records.buffer]

    devices = adapters(-1)
    with reserved_port() as port, Meeting("127.0.0.1", port) as job:
        hosts = enumerate({"_COTERIE_HOST": host} for host in "ab")
        ranks = [job.start(rank, job.options(r, 2), devices, env=env) for r, env in hosts]
        assert values(ranks) == [[True], []]


@no_device
def test_a_device_that_the_library_can_not_open_is_explained(tmp_path, monkeypatch):
    add_port(tmp_path, "mlx5_0", gids=roce("eth0", "10.0.0.1"))
    monkeypatch.setattr(rdma, "DEVICES", tmp_path)
    words = "on mlx5_0 port 1, (libibverbs|listing)" if rdma.verbs.BUILT else "no RDMA transport"
    with pytest.raises(coterie.CoterieError, match=words):
        coterie.init(rank=0, size=1, transport="verbs")


def test_all_ranks_must_ask_for_verbs_if_one_does():
    with reserved_port() as port, Meeting("127.0.0.1", port) as job:
        for rank in [job.rank(0, 2), job.rank(1, 2, transport="verbs")]:
            assert rank.error(coterie.MismatchError).calls[1] == "init(transport='verbs')"


def test_the_code_in_the_manual_runs():
    def job(world, code):
        printed, coterie.init = [], lambda **_: world
        exec(code, {"print": printed.append})
        return printed

    code = blocks_of("docs/rdma.md")[0]
    assert TRUSTED.run(job, 3, code)[0] in [[{1: far, 2: "shm"}] for far in ("tcp", "verbs")]
