"""Where ranks listen, and what they tell the others."""

import math
import select
import signal
import socket
import subprocess
import sys
import time

import netns
import numpy as np
import pytest
from meetings import total, values, wait_until_listening
from sockets_of import tcp_listeners

import coterie


def listening(world):
    world.all_reduce(np.ones(1 << 18, np.float32))
    return [address for address, _ in tcp_listeners()]


def name_server():
    """The one that this host's resolv.conf names. It tells whether it was asked, and is silent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 53))
        patience = yield
        while True:
            patience = yield bool(select.select([server], [], [], patience)[0])


def start_name_server(job, host):
    server = job.start(name_server, host=host)
    server.value()

    def was_asked(patience=0):
        server.resume(patience)
        return server.value()

    return was_asked


@pytest.fixture
def hosts():
    with netns.Network(2, interfaces=2) as network:
        yield network.hosts


def test_a_rank_never_advertises_what_its_name_resolves_to(job, hosts):
    near, far = hosts
    for host in hosts:
        assert job.start(socket.gethostbyname, host.name, host=host).value() == "127.0.1.1"
    placed = [near, near, far, far]
    assert values(job.ranks(4, listening, hosts=placed)) == [[host.ipv4()] for host in placed]


def test_nor_when_rank_0s_name_resolves_to_an_address_that_only_its_host_has(job, hosts):
    near, far = hosts
    near.shell(f"echo {near.ipv4(1)} node0 > /etc/hosts")
    far.shell("ip link delete eth1")
    first = job.rank(0, 3, listening, host=near)
    neighbour = job.admitted(1, 3, listening, host=near)
    ranks = [first, neighbour, job.rank(2, 3, listening, host=far)]
    assert values(ranks) == [[near.ipv4()], [near.ipv4()], [far.ipv4()]]


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_a_rank_advertises_the_address_through_which_it_reached_rank_0(job, family):
    with netns.Network(2, interfaces=2, families=[family]) as network:
        second = [getattr(host, family)(1) for host in network.hosts]
        address = f"[{second[0]}]:29500" if family == "ipv6" else f"{second[0]}:29500"
        ranks = job.ranks(2, listening, hosts=network.hosts, address=address)
        assert values(ranks) == [[each] for each in second]


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_coterie_interface_carries_the_data(job, family):
    with netns.Network(2, interfaces=2, families=[family]) as network:
        hosts = network.hosts
        ranks = job.ranks(2, listening, hosts=hosts, env={"COTERIE_INTERFACE": "eth1"})
        assert values(ranks) == [[getattr(host, family)(1)] for host in hosts]
        for host in hosts:
            assert host.bytes_sent(0) < 20_000 and host.bytes_sent(1) > 1 << 20


def test_a_loopback_interface_is_refused_across_hosts(job, hosts):
    ranks = [job.rank(0, 2, host=hosts[0])]
    ranks.append(job.rank(1, 2, host=hosts[1], env={"COTERIE_INTERFACE": "lo"}))
    for rank in ranks:
        error = rank.error(coterie.CoterieError)
        assert "COTERIE_INTERFACE names the loopback on rank 1" in str(error)


def test_an_address_that_others_cannot_reach_is_named(job, hosts):
    hosts[0].shell("ip address flush dev eth1")
    first = job.rank(0, 2, host=hosts[0])
    job.rank(1, 2, host=hosts[1], env={"COTERIE_INTERFACE": "eth1"})
    error = first.error(coterie.PeerLostError)
    assert error.ranks == [1] and "unreachable" in str(error)
    assert hosts[1].ipv4(1) in error.__notes__[-1] and "COTERIE_INTERFACE" in error.__notes__[-1]


def test_a_second_rank_0_on_another_host_is_told_what_to_check(job, hosts):
    error = job.rank(0, 2, host=hosts[1], timeout=0.1).error(coterie.DeadlineError)
    assert "No other process may be rank 0" in str(error) and "on node1" in str(error)


@pytest.mark.parametrize(
    ("address", "transport", "rendezvous", "links"),
    [
        ("localhost", "auto", "127.0.0.1", []),
        ("127.0.0.1", "tcp", "127.0.0.1", ["127.0.0.1"]),
        ("[::1]", "tcp", "::1", ["::1"]),
        ("unknown.test", "shm", "127.0.0.1", []),
        ("10.77.0.1", "tcp", "10.77.0.1", ["127.0.0.1"]),  # Only what the caller asked for.
    ],
)
def test_a_job_on_one_host_keeps_to_it(job, address, transport, rendezvous, links):
    with netns.Network(1, families=["ipv4", "ipv6"] if "[" in address else ["ipv4"]) as network:
        (host,) = network.hosts
        host.shell("printf nameless > /proc/sys/kernel/hostname; : > /etc/hosts")
        was_asked = start_name_server(job, host)
        options = {"host": host, "address": f"{address}:29500", "transport": transport}
        options["env"] = {"COTERIE_INTERFACE": "eth0"}
        first = job.rank(0, 2, listening, **options)
        assert wait_until_listening(first) == [(rendezvous, 29500)]
        assert values([job.rank(1, 2, listening, **options), first]) == [links, links]
        assert not was_asked()


def test_shared_memory_on_a_second_host_says_why_it_finds_no_one(job, hosts):
    for rank in job.ranks(2, hosts=hosts, transport="shm", timeout=0.1):
        (note,) = rank.error(coterie.DeadlineError).__notes__
        assert "transport='shm'" in note and "one host" in note


def test_coterie_run_needs_no_network_at_all(tmp_path):
    script = tmp_path / "main.py"
    script.write_text(
        "import sys, coterie\n"
        "sys.addaudithook(lambda event, args: event.startswith('socket.') and print(event, args))\n"
        "print('sum', coterie.init().all_reduce(1))\n"
    )
    with netns.Network(1) as network:
        (host,) = network.hosts
        host.shell("ip link delete eth0; ip link set lo down; : > /etc/hosts")
        command = [*host.prefix, sys.executable, "-m", "coterie", "run", "-n", "2", script]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.count("sum 2") == 2
    binds = [line for line in output.splitlines() if "socket.bind" in line]
    assert binds and all("\\x00coterie-" in line for line in binds)
    assert "getaddrinfo" not in output and "gethostby" not in output


def test_a_silent_name_server_outlasts_neither_the_deadline_nor_ctrl_c(job, hosts):
    def join(options):
        yield
        coterie.init(**options)

    was_asked = start_name_server(job, hosts[1])
    patient, hasty = [
        job.start(join, job.options(1, 2, address="unknown.test:80", timeout=t), host=hosts[1])
        for t in (math.inf, 0.3)
    ]
    values([patient, hasty])
    patient.resume()
    assert was_asked(30)
    pressed = patient.signal(signal.SIGINT)
    patient.error(KeyboardInterrupt)
    assert patient.time - pressed < 1

    began = time.monotonic()
    hasty.resume()
    error = hasty.error(coterie.DeadlineError)
    assert hasty.time - began < 1.3 and error.ranks == [0] and "looking up its name" in str(error)


def test_a_name_that_appears_late_is_waited_for(job, hosts):
    options = {"address": "late.test:29500"}
    error = job.rank(1, 2, host=hosts[1], timeout=0, **options).error(coterie.DeadlineError)
    assert "late.test:29500" in str(error)
    ranks = job.ranks(2, hosts=hosts, **options)
    wait_until_listening(ranks[0])
    time.sleep(0.1)
    hosts[1].shell(f"echo {hosts[0].ipv4()} late.test >> /etc/hosts")
    assert values(ranks) == [3, 3]


def test_an_address_that_swallows_packets_does_not_outlast_the_deadline(job, hosts):
    hosts[0].cut()
    error = job.rank(1, 2, host=hosts[1], timeout=0.3).error(coterie.DeadlineError)
    assert error.ranks == [0] and error.ended - error.began < 1.3


def test_a_host_can_have_more_ranks_than_a_listener_can_queue(job, hosts):
    hosts[0].shell("echo 4 > /proc/sys/net/core/somaxconn")
    ranks = job.ranks(8, lambda world: (total(world), world.local_size), hosts=[hosts[0]] * 8)
    assert values(ranks) == [(36, 8)] * 8
