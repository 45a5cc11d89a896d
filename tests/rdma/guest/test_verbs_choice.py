"""When RDMA is used, and what is said when it can't be."""

import contextlib

import numpy as np
import pytest
from faulting import busy_twin
from harness import MIXED
from meetings import checked_init, values
from on_verbs import count, limit_locked_memory, out_of_locked_memory, pinned, transports

import coterie
from coterie._tools.doctor import host, links


def summed(world):
    assert world.all_reduce(np.full(1000, world.rank + 1)).tolist() == [3] * 1000
    return transports(world)


def on_two_hosts(job, fn=summed, transport="auto", limit=None, interfaces=(None, None), timeout=30):
    """`limit` is on rank 1's locked memory."""

    def rank(options):
        if limit and options["rank"] == 1:
            limit_locked_memory(limit)
        with checked_init(**options) as world:
            return fn(world)

    envs = [{"_COTERIE_HOST": r, "COTERIE_INTERFACE": interfaces[r]} for r in range(2)]
    options = {"transport": transport, "timeout": timeout}
    return [job.start(rank, job.options(r, 2, **options), env=envs[r]) for r in range(2)]


def diagnosis(job):
    return job.start(host.examine).value()["RDMA"]


def check_refusal(job, words):
    """`verbs` gives the reason, as does the doctor, and `auto` uses TCP."""
    for rank in on_two_hosts(job, transport="verbs"):
        assert words in str(rank.error(coterie.CoterieError))
    assert values(on_two_hosts(job)) == [["tcp"]] * 2
    assert f"not used, so hosts talk by TCP: {words}" in diagnosis(job)


def test_auto_takes_it_between_hosts_and_the_data_goes_through_the_device(job):
    def reduce(world):
        world.all_reduce(np.ones(1 << 16))
        return transports(world)

    before = count("sent_pkts")
    assert MIXED.run(reduce, 3) == [["verbs", "shm"], ["verbs", "verbs"], ["shm", "verbs"]]
    assert count("sent_pkts") - before > 2 * (8 << 16) // 4096
    assert diagnosis(job).splitlines() == [
        "rxe0 port 1: Ethernet, ACTIVE, 2.5 Gb/sec (1X SDR)",
        "works: a write went through rxe0 port 1, GID 1 (10.88.0.1)",
    ]


def test_one_host_and_tcp_never_load_the_library(job):
    def loaded(world):
        with open("/proc/self/maps") as maps:
            return "libibverbs" in maps.read()

    for transport, expected in {"auto": False, "tcp": False, "verbs": True}.items():
        assert values(job.ranks(2, loaded, transport=transport)) == [expected] * 2


def test_with_no_device(job, change):
    change("rdma link delete rxe0", "rdma link add rxe0 type rxe netdev d0")
    check_refusal(job, "there is no RDMA device")


def test_with_the_port_down(job, change):
    change("ip link set d0 down", "ip link set d0 up")
    check_refusal(job, "no RDMA port is up: rxe0 port 1 is DOWN")


def test_with_one_rank_short_of_locked_memory(job):
    for rank in on_two_hosts(job, transport="verbs", limit=64 << 10):
        words = str(rank.error(coterie.CoterieError))
        assert "which rank 1 can't use" in words and "locked-memory limit is 64 KiB" in words
    assert values(on_two_hosts(job, limit=64 << 10)) == [["tcp"]] * 2


@pytest.mark.parametrize("transport", ["auto", "verbs"])
def test_when_locked_memory_runs_out_later_only_those_connections_take_tcp(job, transport):
    def short_for_a_while(world):
        assert transports(world) == ["verbs"]
        with out_of_locked_memory() if world.rank == 1 else contextlib.nullcontext():
            before = pinned()
            summed(on_tcp := busy_twin(world))
            assert pinned() == before
        summed(on_rdma := busy_twin(world))
        assert pinned() > before and not (world.lost or on_tcp.lost or on_rdma.lost)
        return summed(world)

    ranks = on_two_hosts(job, short_for_a_while, transport, limit=64 << 20)
    assert values(ranks) == [["verbs+tcp"]] * 2


def test_with_devices_that_work_but_do_not_reach_each_other(job, change):
    def later_groups_do_not_try_again(world):
        before = count("sent_pkts")
        links._WORDS, links._ROUND_TRIPS = 1024, 2
        table = links.table(links.measure(world))
        return summed(world.subgroup([0, 1])), count("sent_pkts") - before, table

    change("ip link add d1 up type dummy", "ip link delete d1")
    change("ip address add 10.89.0.1/24 dev d1", "true")
    change("rdma link add rxe1 type rxe netdev d1", "rdma link delete rxe1")
    ranks = on_two_hosts(job, later_groups_do_not_try_again, interfaces=["d0", "d1"], timeout=8)
    (*first, report), (*second, _) = values(ranks)
    assert first == second == [["tcp"], 0]
    assert "RDMA failed for 0 - 1: on rank" in report
    for rank in on_two_hosts(job, transport="verbs", interfaces=["d0", "d1"], timeout=8):
        assert "no RDMA connection" in str(rank.error(coterie.PeerLostError))
