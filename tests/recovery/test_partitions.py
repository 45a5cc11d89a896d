"""A cut network never yields two groups."""

import contextlib
import os
import socket

import netns
import pytest
from meetings import Meeting, values
from polling import LONG, eventually

import coterie


def shrink(world, **options):
    world.agree(True)
    yield
    try:
        group = world.shrink(**options)
    except coterie.CoterieError as error:
        yield type(error).__name__, getattr(error, "ranks", None)
    else:
        yield group.all_gather(world.rank).tolist()


def split(job, network, port, sides, fn):
    """A job with a rank on each host that `sides` numbers, once they are all linked."""
    hosts = [network.hosts[int(side)] for side in sides]
    ranks = job.ranks(len(hosts), fn, hosts=hosts, address=f"node0:{port}", timeout=60)
    values(ranks)
    return ranks


def resume(ranks):
    for rank in ranks:
        rank.resume()


def test_only_a_majority_goes_on():
    with netns.Network(2) as network, Meeting("node0", 0) as job:
        ranks = split(job, network, 29500, "01101", lambda world: shrink(world, timeout=2))
        network.hosts[1].cut()
        resume(ranks)
        out = ("DeadlineError", [1, 2, 4])
        assert values(ranks) == [out, [1, 2, 4], [1, 2, 4], out, [1, 2, 4]]


@pytest.mark.slow
def test_halves_exits_and_min_size():
    """The jobs wait side by side for their links to time out."""

    def after_a_death(world):
        world.agree(True)
        yield
        eventually(lambda: world.lost, LONG)
        yield from shrink(world)

    def first_side_alone(world):
        return shrink(world, min_size=1 if world.rank == 0 else None)

    with netns.Network(2) as network, Meeting("node0", 0) as job:
        halves = split(job, network, 29500, "0011", shrink)
        exits = split(job, network, 29501, "0011", after_a_death)
        seen_by_one_side = split(job, network, 29502, "00011", shrink)
        chosen = split(job, network, 29503, "011", first_side_alone)
        exits.pop().signal(9)
        resume(exits)
        values(exits)
        network.hosts[1].cut()
        for _ in range(2):
            seen_by_one_side.pop(0).signal(9)
        resume(halves + exits + seen_by_one_side + chosen)

        assert values(halves) == [("PeerLostError", [2, 3])] * 2 + [("PeerLostError", [0, 1])] * 2
        assert values(exits) == [[0, 1], [0, 1], ("PeerLostError", [0, 1, 3])]
        assert values(seen_by_one_side) == [
            ("PeerLostError", [0, 1, 3, 4]),
            *[("PeerLostError", [0, 1, 2])] * 2,
        ]
        assert values(chosen) == [[0], [1, 2], [1, 2]]


@pytest.mark.slow
def test_a_link_that_is_reset_after_a_partition_is_not_taken_for_an_exit():
    """The far host's kernel, unlike the near one's, is kept from giving up its connections."""

    def work(world):
        world.agree(True)
        if world.rank == 2:
            for fd in range(3, 256):
                with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as sock:
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 100_000)
        yield
        eventually(lambda: len(world.lost) == 1 + (world.rank == 2), LONG)
        try:
            yield world.shrink().ranks
        except coterie.PeerLostError as error:
            with pytest.raises(coterie.PeerLostError, match="was killed, crashed"):
                world.recv(0)
            yield error.ranks

    with netns.Network(2) as network, Meeting("node0", 0) as job:
        *near, far = split(job, network, 29500, "001", work)
        network.hosts[1].cut()
        resume([*near, far])
        assert values(near) == [[0, 1]] * 2
        netns._shell(network.hosts[1].switch, "ip link set port1x0 master bridge0")
        assert far.value() == [0, 1]
