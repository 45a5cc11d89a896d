"""COTERIE_TRUST_NETWORK and trust_network=."""

import os

import pytest
from harness import MIXED, TRUSTED
from meetings import values

import coterie
from coterie._bootstrap.network_options import NetworkOptions


@pytest.mark.parametrize(
    ("setting", "arguments", "is_trusted"),
    [
        ("", (), False),
        ("0", (), False),
        (" 1\r\n", (), True),
        ("True", (), True),
        ("1", (None, False), False),
        ("0", (None, True), True),
        ("", ("verbs",), True),
        ("", ("tcp",), False),
    ],
)
def test_the_argument_overrules_the_setting(monkeypatch, setting, arguments, is_trusted):
    monkeypatch.setenv("COTERIE_TRUST_NETWORK", setting)
    assert NetworkOptions.chosen(*arguments).is_trusted is is_trusted


def test_what_is_unclear_is_refused(monkeypatch):
    with pytest.raises(TypeError, match="trust_network"):
        coterie.init(rank=0, size=1, trust_network="no")
    with pytest.raises(TypeError, match="trust_network"):
        coterie.spawn(print, 2, trust_network="no")
    with pytest.raises(ValueError, match="RDMA can't be encrypted"):
        coterie.init(rank=0, size=1, transport="verbs", trust_network=False)
    monkeypatch.setenv("COTERIE_TRUST_NETWORK", "0")
    with pytest.raises(ValueError, match="COTERIE_TRUST_NETWORK says no"):
        coterie.init(rank=0, size=1, transport="verbs")
    monkeypatch.setenv("COTERIE_TRUST_NETWORK", "eth0")
    with pytest.raises(ValueError, match="COTERIE_TRUST_NETWORK must be 1 or 0"):
        coterie.init(rank=0, size=1)


def test_ranks_that_disagree_get_a_mismatch(job):
    for rank in [job.rank(0, 2), job.rank(1, 2, env={"COTERIE_TRUST_NETWORK": "1"})]:
        calls = rank.error(coterie.MismatchError).calls
        assert calls == {0: "init(trust_network=False)", 1: "init(trust_network=True)"}


def test_spawn_passes_it_on():
    def is_trusted(world):
        return world._directory.network.is_trusted

    assert coterie.spawn(is_trusted, 2, trust_network=True) == [True, True]


def test_a_newcomer_takes_the_jobs_choice(job):
    def member(world):
        with world.grow(min_size=3) as grown:
            return grown.all_gather_object(grown._directory.network.is_trusted)

    def newcomer(address, secret):
        os.environ["_COTERIE_HOST"] = "another"
        with coterie.join(address, token=secret, timeout=30) as world:
            return world.all_gather_object(world._directory.network.is_trusted)

    ranks = [*job.ranks(2, member, trust_network=True), job.start(newcomer, job.address, job.token)]
    assert values(ranks) == [[True] * 3] * 3


@pytest.mark.parametrize("layout", [MIXED, TRUSTED], ids=["encrypted", "trusted"])
def test_every_call_on_objects_works_either_way(layout):
    def job(world):
        import numpy as np

        rank, ranks = world.rank, range(world.size)
        for value in (lambda n: n), (lambda n: {"array": np.arange(n * 9000)}):
            same = np.testing.assert_equal
            same(world.broadcast_object(value(rank), root=1), value(1))
            same(world.all_gather_object(value(rank)), list(map(value, ranks)))
            same(world.scatter_object(list(map(value, ranks))), value(rank))
            same(world.all_to_all_object([value(rank)] * 3, async_op=True).wait()[2], value(2))
            sent = world.send_object(value(rank), (rank + 1) % 3, async_op=True)
            same(world.recv_object(), value((rank - 1) % 3))
            sent.wait()
        return world.split(rank % 2).all_gather_object(rank)

    assert layout.run(job, 3) == [[0, 2], [1], [0, 2]]
