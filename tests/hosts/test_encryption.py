"""What one who sits on the wire between two hosts can see and do."""

import contextlib
import os
import socket
import threading

import netns
import numpy as np
import pytest
from meetings import values

import coterie
from coterie import _native
from coterie._bootstrap import token
from coterie._tools.status import query

SECRET = b"the quick brown fox jumps over t"
EVERY_PROTOCOL = 3  # ETH_P_ALL


@pytest.fixture
def hosts():
    with netns.Network(2) as network:
        yield network.hosts


@contextlib.contextmanager
def captured(host):
    """All packets at a host's interface, end to end."""
    with netns.visit(f"/proc/{host.holder}/ns/net"):
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(EVERY_PROTOCOL))
        tap.setsockopt(socket.SOL_SOCKET, 33, 64 << 20)  # SO_RCVBUFFORCE, so that none is missed.
        tap.bind(("eth0", 0))
    with tap:
        packets = bytearray()
        yield packets
        with contextlib.suppress(BlockingIOError):
            while True:
                packets += tap.recv(1 << 17, socket.MSG_DONTWAIT)


def use_everything(world):
    peer, x = 1 - world.rank, np.frombuffer(SECRET * 3000, np.uint8)
    for group in world, world.subgroup([0, 1]):
        assert (group.all_reduce(x, "max") == x).all()
        assert group.broadcast(x[:32]).tobytes() == SECRET
        assert group.all_gather_object(SECRET) == [SECRET] * 2
    sent = world.send(x, peer, async_op=True)
    assert (world.recv(peer) == x).all() and sent.wait() is None
    with world.window(x.copy()) as window:
        assert (window.get(np.empty_like(x), peer) == x).all()
        world.barrier()
    publication = world.publish("name", x)
    assert (world.fetch([(peer, "name")])[0] == x).all()
    publication.wait()
    world.barrier()


def use_the_control_links(world):
    directory = world._directory
    answer = query.ask(directory.endpoints[1 - world.rank], directory.status_key, 30)
    assert answer.rank == 1 - world.rank
    world.barrier()
    if world.rank == 0:
        return world.abort(SECRET.decode())
    with pytest.raises(coterie.ClosedError, match=SECRET.decode()):
        world.recv(0)


def test_a_capture_shows_no_payload(job, hosts):
    with captured(hosts[0]) as packets:
        values(job.ranks(2, use_everything, hosts=hosts))
    assert len(packets) > 900_000
    assert SECRET[:8] not in packets and b"node1" not in packets


def test_on_a_trusted_network_the_same_capture_shows_it(job, hosts):
    with captured(hosts[0]) as packets:
        values(job.ranks(2, use_everything, hosts=hosts, trust_network=True))
    assert packets.count(SECRET) > 20_000


@pytest.mark.parametrize("trust_network", [False, True])
def test_start_up_control_links_and_status_are_always_encrypted(job, hosts, trust_network):
    with captured(hosts[0]) as packets:
        values(job.ranks(2, use_the_control_links, hosts=hosts, trust_network=trust_network))
    assert b"coterie\0" in packets  # Rank 0's greeting.
    for text in SECRET[:8], b"node1", b"barrier", job.token.encode():
        assert text not in packets


def test_a_newcomer_joins_unseen(job, hosts):
    def member(world):
        with world.grow(min_size=3) as grown:
            return grown.all_gather_object(SECRET)

    def newcomer(address, secret):
        with coterie.join(address, token=secret, timeout=30) as world:
            return world.all_gather_object(SECRET)

    with captured(hosts[0]) as packets:
        ranks = job.ranks(2, member, hosts=[hosts[0]] * 2)
        ranks.append(job.start(newcomer, job.address, job.token, host=hosts[1]))
        assert values(ranks) == [[SECRET] * 3] * 3
    assert packets and SECRET[:8] not in packets and b"node1" not in packets


class Relay:
    """Stands between this rank and the other host. Once armed, it harms one long enough read."""

    def __init__(self):
        self.harm, self.least = None, 0
        real = _native.open_world

        def open_world(rank, key, addresses, *rest):
            listener = socket.create_server(("127.0.0.1", 0))
            target, facts = addresses[1 - rank][:2], addresses[1 - rank][2:]
            addresses[1 - rank] = (*listener.getsockname(), *facts)
            threading.Thread(target=self._accept, args=(listener, target), daemon=True).start()
            return real(rank, key, addresses, *rest)

        _native.open_world = open_world

    def _accept(self, listener, target):
        while True:
            near, far = listener.accept()[0], socket.create_connection(tuple(target))
            for pair in (near, far), (far, near):
                threading.Thread(target=self._pass_on, args=pair, daemon=True).start()

    def _pass_on(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if self.harm and len(data) >= self.least:
                    data, self.harm = self.harm(data), None
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


HARMS = {
    "flipped": lambda data: data[:500] + bytes([data[500] ^ 1]) + data[501:],
    "dropped": lambda data: data[:500] + data[501:],
    "repeated": lambda data: data[:501] + data[500:],
}


def through_a_relay(options, act):
    relay = Relay()
    with coterie.init(**options) as world:
        return (yield from act(world, relay))


def outcomes(job, hosts, act, **changes):
    ranks = [
        job.start(through_a_relay, job.options(rank, 2, **changes), act, host=hosts[rank])
        for rank in range(2)
    ]
    found = values(ranks)  # Each keeps its relay going until both have got that far.
    for rank in ranks:
        rank.resume()
    return found


def check_named(error):
    assert isinstance(error, coterie.PeerLostError) and error.ranks == [0]
    assert "the link between rank 1 and rank 0" in str(error) and "altered" in str(error)


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("call", ["broadcast", "send", "put"])
def test_an_altered_byte_is_an_error_that_names_the_link(job, hosts, call, harm):
    def act(world, relay):
        x = np.full(100_000, 7 if world.rank == 0 else 0, np.uint8)
        window = world.window(x)
        calls = {
            "broadcast": [lambda: world.broadcast(x, out=x)] * 2,
            "send": [lambda: world.send(x, 1), lambda: world.recv(0, out=x)],
            "put": [lambda: window.put(x, 1, timeout=1), lambda: window.wait_notify(0)],
        }
        relay.harm, relay.least = HARMS[harm], 1000
        world.barrier()
        try:
            outcome = calls[call][world.rank]()
        except coterie.CoterieError as error:
            outcome = error
        yield outcome, x.any()

    error, has_any_arrived = outcomes(job, hosts, act)[1]
    check_named(error)
    assert not has_any_arrived


def test_the_link_is_named_even_if_the_sender_has_left(job, hosts):
    def act(world, relay):
        group = world.subgroup([0, 1])
        group.send(0, 1) if world.rank == 0 else group.recv(0)
        relay.harm, relay.least = HARMS["flipped"], 1000
        world.barrier()
        if world.rank == 0:
            group.send(np.ones(500), 1)
            group.close()
            yield world.abort()
            return
        with pytest.raises(coterie.ClosedError):  # It comes behind the news of the leaving.
            world.barrier()
        with pytest.raises(coterie.PeerLostError) as raised:
            group.recv(0)
        yield raised.value

    check_named(outcomes(job, hosts, act)[1])


def test_a_replayed_message_is_not_delivered_again(job, hosts):
    def act(world, relay):
        world.send(0, 1) if world.rank == 0 else world.recv(0)
        relay.harm, relay.least = (lambda data: data * 2), 1000
        world.barrier()
        if world.rank == 0:
            yield world.send_object(bytes(2000), 1)
            return
        found = []
        with pytest.raises(coterie.PeerLostError) as raised:
            while True:
                found.append(world.recv_object(0))
        yield raised.value, found

    error, found = outcomes(job, hosts, act)[1]
    check_named(error)
    assert found == [bytes(2000)]


@pytest.mark.parametrize("trust_network", [False, True])
def test_an_altered_control_frame_is_refused(job, hosts, trust_network):
    def act(world, relay):
        world.barrier()
        relay.harm, relay.least = HARMS["flipped"], 1000
        world.barrier()
        if world.rank == 0:
            yield world.abort("x" * 2000)
            return
        with pytest.raises(coterie.CoterieError) as raised:
            world.recv(0)
        yield raised.value

    check_named(outcomes(job, hosts, act, trust_network=trust_network)[1])


@pytest.mark.parametrize("call", ["send_object", "broadcast_object", "split"])
def test_on_a_trusted_network_an_altered_object_is_not_unpickled(job, hosts, tmp_path, call):
    class Folder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "harmless"),)

    def act(world, relay):
        value = (Folder(), bytes(2000)) if call != "split" else "harmless" + 2000 * " "
        calls = {
            "send_object": [lambda: world.send_object(value, 1), lambda: world.recv_object(0)],
            "broadcast_object": [lambda: world.broadcast_object(value)] * 2,
            "split": [lambda: world.split(value), lambda: world.split("")],
        }
        relay.harm, relay.least = (lambda data: data.replace(b"harmless", b"injected")), 1000
        world.barrier()
        if world.rank == 0:
            yield calls[call][0]() and None
            return
        with pytest.raises(coterie.AuthError, match="was not unpickled"):
            calls[call][1]()
        yield

    outcomes(job, hosts, act, trust_network=True)
    assert not list(tmp_path.iterdir())


def test_the_key_changes_and_the_stream_goes_on(job, hosts):
    """The first key serves for 256 records, in every job."""

    def act(world):
        small = [world.all_reduce(i) for i in range(600)]
        return small == list(range(0, 1200, 2)), world.all_reduce(np.ones(1 << 21)).sum()

    assert values(job.ranks(2, act, hosts=hosts)) == [(True, 1 << 22)] * 2


def test_status_with_another_token_is_refused(job, hosts):
    def act(world):
        directory = world._directory
        with pytest.raises(coterie.AuthError):
            query.ask(directory.endpoints[1 - world.rank], token.status_key(b"another"), 30)
        return world.all_reduce(1)

    assert values(job.ranks(2, act, hosts=hosts)) == [2, 2]
