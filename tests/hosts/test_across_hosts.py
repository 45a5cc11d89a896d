"""Whole programs on hosts of 3, 1 and 2 ranks that share nothing but a wire."""

import hashlib

import netns
import numpy as np
import pytest
from meetings import values
from oracle import reduced
from sockets_of import tcp_connections

PLACEMENT = (0, 1, 0, 2, 0, 2)
HOSTS = ((0, 2, 4), (1,), (3, 5))


def noise(rank, length, dtype=np.float32):
    generator = np.random.default_rng([rank, length])
    return (generator.normal(size=length) * 10.0 ** generator.integers(-2, 3, length)).astype(dtype)


def program(world):
    rank, size = world.rank, world.size
    same = np.testing.assert_array_equal
    digest = hashlib.sha256()
    for length, dtype in [(7, np.float32), (3001, np.float16), (200_003, np.float32)]:
        inputs = [noise(each, length, dtype) for each in range(size)]
        own, expected = inputs[rank], reduced(inputs, "sum", HOSTS)
        result = world.all_reduce(own)
        assert result.tobytes() == expected.tobytes()
        digest.update(result)
        same(world.all_reduce(own[:5], async_op=True).wait(), expected[:5])
        same(world.all_reduce_many([own[:3], own[3:]])[1], expected[3:])
        same(world.reduce_scatter(own), np.array_split(expected, size)[rank])
        same(world.reduce(own, root=3), expected if rank == 3 else None)
        same(world.broadcast(own if rank == 5 else None, root=5), inputs[5])
        ragged = [each[number:] for number, each in enumerate(inputs)]
        same(world.all_gather(ragged[rank]), np.concatenate(ragged))
        same(world.gather(own, root=1), np.concatenate(inputs) if rank == 1 else None)
        same(world.scatter(own, root=2), np.array_split(inputs[2], size)[rank])
        blocks = [np.array_split(each, size)[rank] for each in inputs]
        same(world.all_to_all(own), np.concatenate(blocks))
        same(world.shift(own, periodic=True), inputs[rank - 1])
        others = [peer for peer in range(size) if peer != rank]
        sends = [world.send(own, peer, tag=length, async_op=True) for peer in others]
        for peer in others:
            same(world.recv(peer, tag=length), inputs[peer])
        for work in sends:
            work.wait()
    assert world.scan(rank) == sum(range(rank + 1))
    assert world.all_gather_object({"rank": rank}) == [{"rank": each} for each in range(size)]
    with world.split(rank % 2) as half:
        assert half.all_reduce(rank) == (9 if rank % 2 else 6)
    near = [peer for peer, link in world.stats()["peers"].items() if link["transport"] == "shm"]
    far_ends = {far[0] for _, far in tcp_connections()}
    world.barrier()
    return world.local_size, near, far_ends, digest.hexdigest()


@pytest.mark.parametrize(
    ("family", "transport"), [("ipv4", "auto"), ("ipv6", "auto"), ("ipv4", "tcp")]
)
def test_collectives_messages_and_bits(job, family, transport):
    with netns.Network(3, families=[family]) as network:
        hosts = [network.hosts[number] for number in PLACEMENT]
        results = values(job.ranks(6, program, hosts=hosts, transport=transport))
    assert len({digest for *_, digest in results}) == 1
    for rank, (local_size, near, far_ends, _) in enumerate(results):
        own = HOSTS[PLACEMENT[rank]]
        neighbours = [peer for peer in own if peer != rank]
        assert local_size == len(own)
        assert near == (neighbours if transport == "auto" else [])
        dialed = [peer for peer in range(6) if peer != rank and peer not in near]
        assert far_ends == {getattr(hosts[peer], family)() for peer in dialed}


def test_links_open_on_first_use(job):
    def talk(world):
        pair = yield
        if world.rank in pair:
            world.send(world.rank, sum(pair) - world.rank)
            assert world.recv(sum(pair) - world.rank) == sum(pair) - world.rank
        yield

    def contacts():
        numbers = {host.ipv4(): host.number for host in network.hosts}
        return [{numbers[far[0]] for _, far in tcp_connections(rank.pid)} for rank in ranks]

    with netns.Network(16) as network:
        ranks = job.ranks(16, talk, hosts=network.hosts)
        values(ranks)
        before = contacts()
        # The barrier at the end of init has four rounds, each with two partners at most.
        assert all(2 <= len(peers) <= 8 for peers in before), before
        stranger = max(set(range(16)) - before[2])
        for rank in ranks:
            rank.resume((2, stranger))
        values(ranks)
        before[2].add(stranger)
        before[stranger].add(2)
        assert contacts() == before
