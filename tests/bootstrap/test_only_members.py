"""Only members get in: at rank 0's rendezvous, and at the listeners that ranks link through.

Every connection here goes to a job that the test started.
"""

import contextlib
import os
import pathlib
import pickle
import random
import resource
import signal
import socket
import ssl
import struct
import subprocess
import sys

import msgspec
import pytest
from meetings import total, values, wait_until_listening
from polling import LONG, eventually
from sockets_of import descriptors, tcp_listeners, unix_listeners

import coterie
from coterie import _native
from coterie._bootstrap import protocol, server, token
from coterie._bootstrap.rank_info import LocalAddress
from coterie._system.wire import frame

NOBODY = 65534
GREETING_BYTES = len(frame(protocol.greeting_of("") + protocol.SPEAKS_TLS))
ALERT_BYTES = 7  # All that a listener tells a stranger, beyond rank 0's greeting.


def connect(address):
    sock = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
    sock.settimeout(30)
    sock.connect(address)
    return sock


def everything_said(sock):
    """Until the other end hangs up."""
    said = b""
    with sock, contextlib.suppress(ConnectionResetError):
        while data := sock.recv(4096):
            said += data
    return said


def read_frame(sock):
    with sock.makefile("rb", buffering=0) as file:
        return file.read(struct.unpack("<Q", file.read(8))[0])


def garbage(folder):
    class Unpickled:
        def __reduce__(self):
            return os.mkdir, (str(folder / "unpickled"),)

    join = protocol.Join(_native.PROTOCOL_VERSION, 1, 99, "stranger", 1)
    messages = [
        b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n",
        random.Random(0).randbytes(100_000),
        bytes(64),
        struct.pack("<Q", 2**63),
        struct.pack("<Q", 1 << 20),
        b"\xff" * 8,
        frame(msgspec.msgpack.encode(join)),
        frame(pickle.dumps(Unpickled())),
        pickle.dumps(Unpickled()),
    ]
    return [message.ljust(64, b"\0") for message in messages]


def misbehave(address, folder):
    """What the listener said to each stranger before it dropped it."""
    connect(address).close()
    with connect(address) as rude:
        rude.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        rude.sendall(b"\x05")
    answers = []
    for message in garbage(folder):
        sock = connect(address)
        with contextlib.suppress(ConnectionError):
            sock.sendall(message)
        answers.append(everything_said(sock))
    assert not (folder / "unpickled").exists()
    return answers


def link_later(world):
    """A new group needs new TCP streams, and so the listeners."""
    yield
    with world.subgroup(range(world.size)) as group:
        return total(group)


def waiting_ranks(job, transport="tcp"):
    ranks = job.ranks(2, link_later, transport=transport)
    values(ranks)
    return ranks


def finish(ranks):
    for rank in ranks:
        rank.resume()
    return values(ranks)


def test_a_wrong_token_is_an_auth_error_and_the_job_waits_for_the_right_one(job):
    first = job.rank(0, 2)
    for size in (2, 7):  # It is not even heard to disagree.
        error = job.rank(1, size, token="wrong").error(coterie.AuthError)
        assert "COTERIE_TOKEN" in str(error) and job.token not in str(error)
    assert values([job.rank(1, 2), first]) == [3, 3]


def test_rank_0_tells_of_wrong_tokens_when_its_time_is_up(job):
    first = job.rank(0, 3)
    job.rank(1, 3, token="wrong").error(coterie.AuthError)
    job.rank(2, 3, timeout=0.5)
    error = first.error(coterie.DeadlineError)
    assert error.ranks == [1] and "wrong token" in str(error)


def met_by_joiner(job, rest_of_greeting=protocol.SPEAKS_TLS):
    """A joiner, and the socket on which the test plays its rank 0."""
    with socket.create_server(("127.0.0.1", job.port)) as listener:
        joiner = job.rank(1, 2)
        sock = listener.accept()[0]
    sock.sendall(frame(protocol.greeting_of(str(job.port)) + rest_of_greeting))
    return joiner, sock


def test_a_joiner_says_nothing_to_a_rank_0_that_has_a_certificate_and_no_token(job, tmp_path):
    options = "req -x509 -newkey ed25519 -nodes -subj /CN=localhost -keyout key -out certificate"
    subprocess.run(["openssl", *options.split()], cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    joiner, sock = met_by_joiner(job)
    with pytest.raises(ssl.SSLError, match="UNKNOWN_CA"):
        context.wrap_socket(sock, server_side=True)
    joiner.error(coterie.AuthError)


def test_a_joiner_does_not_take_its_own_words_for_rank_0s(job):
    joiner, sock = met_by_joiner(job)
    sock.sendall(hello := sock.recv(4096))
    assert len(everything_said(sock)) <= ALERT_BYTES and job.token.encode() not in hello
    assert values([job.rank(0, 2), joiner]) == [3, 3]


def test_a_recorded_handshake_lets_nobody_in(job):
    joiner, sock = met_by_joiner(job)
    first = job.rank(0, 3)
    with sock, connect(wait_until_listening(first)[0]) as real:
        read_frame(real)
        real.sendall(hello := sock.recv(4096))
        sock.sendall(real.recv(4096))
        finished = sock.recv(4096)
        os.kill(joiner.pid, signal.SIGKILL)
    replay = connect(wait_until_listening(first)[0])
    replay.sendall(hello + finished)
    assert everything_said(replay)  # It has hung up, where it would await a rank's first message.
    assert values([job.rank(1, 3), job.rank(2, 3), first]) == [6] * 3


def test_a_joiner_that_is_dropped_after_the_handshake_comes_again(job):
    joiner, sock = met_by_joiner(job)
    with sock:
        key = protocol.key_of(job.token.encode(), str(job.port))
        eventually(protocol.Connection(sock, key, is_client=False).secure.shake_hands, LONG)
    assert values([job.rank(0, 2), joiner]) == [3, 3]


def test_a_handshake_ends_if_its_last_words_can_not_be_written():
    near, far = socket.socketpair()
    with near, far:
        client = protocol.Connection(near, bytes(32), is_client=True).secure
        assert not client.shake_hands()
        assert not protocol.Connection(far, bytes(32), is_client=False).secure.shake_hands()
        far.close()
        with pytest.raises(ConnectionError):
            client.shake_hands()


def test_a_joiner_refuses_a_rank_0_from_before_tls(job):
    joiner, sock = met_by_joiner(job, bytes(32))
    assert "different versions" in str(joiner.error(coterie.MismatchError))
    assert everything_said(sock) == b""


def test_a_joiner_from_before_tls_is_told_why_it_is_refused(job):
    first, challenge, secret = job.rank(0, 2), bytes(32), job.token.encode()
    with connect(wait_until_listening(first)[0]) as sock:
        greeting = read_frame(sock)
        sock.sendall(frame(challenge + token.derive(secret, b"join", greeting, challenge)))
        assert read_frame(sock) == token.derive(secret, b"host", greeting, challenge)
        assert "different versions" in msgspec.msgpack.decode(read_frame(sock))["message"]
    assert values([job.rank(1, 2), first]) == [3, 3]


def test_the_rendezvous_drops_strangers_and_goes_on(job, tmp_path):
    first = job.rank(0, 2)
    (address,) = wait_until_listening(first)
    for answer in misbehave(address, tmp_path):
        assert len(answer) <= GREETING_BYTES + ALERT_BYTES
    assert values([job.rank(1, 2), first]) == [3, 3]


def test_link_listeners_drop_strangers_and_go_on(job, tmp_path):
    ranks = waiting_ranks(job)
    for rank in ranks:
        addresses = tcp_listeners(rank.pid) + unix_listeners(rank.pid)
        assert len(addresses) == 2
        for address in addresses:
            assert max(map(len, misbehave(address, tmp_path))) <= ALERT_BYTES
    assert finish(ranks) == [3, 3]


@pytest.fixture
def crowd():
    """Opens silent connections, and returns once the listener has dealt with all of them."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)

        def gather(address, count):
            for _ in range(count):
                stack.enter_context(connect(address))
            with connect(address) as last:
                last.sendall(b"no handshake")
                everything_said(last)

        yield gather


def test_a_silent_crowd_costs_the_rendezvous_few_descriptors(job, crowd):
    first = job.rank(0, 2)
    crowd(wait_until_listening(first)[0], 600)
    assert len(descriptors(first.pid)) < 300
    assert values([job.rank(1, 2), first]) == [3, 3]


def test_a_silent_crowd_costs_a_link_listener_few_descriptors(job, crowd):
    ranks = waiting_ranks(job)
    for rank in ranks:
        crowd(tcp_listeners(rank.pid)[0], 400)
        assert len(descriptors(rank.pid)) < 200
    assert finish(ranks) == [3, 3]


def test_the_rendezvous_drops_a_silent_stranger(job):
    """For link listeners this takes 10 s, so it is among the long waits in test_host_faults.py."""

    def impatient(options):
        server._PENDING_TIMEOUT = 0.5
        with coterie.init(**options) as world:
            return total(world)

    first = job.start(impatient, job.options(0, 2))
    stranger = connect(wait_until_listening(first)[0])
    stranger.sendall(b"\x16")  # The start of a record that never ends.
    assert len(everything_said(stranger)) == GREETING_BYTES
    assert values([job.rank(1, 2), first]) == [3, 3]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_is_not_even_challenged_on_a_unix_socket(job):
    def visit(addresses):
        os.setuid(NOBODY)
        return [everything_said(connect(address)) for address in addresses]

    def bare():
        return total(coterie.init())

    env = {"WORLD_SIZE": 2, "_COTERIE_JOB": job.token[:16], "COTERIE_TOKEN": job.token}
    first = job.start(bare, env=env | {"RANK": 0})
    eventually(lambda: len(unix_listeners(first.pid)) == 2, LONG)
    ranks = waiting_ranks(job, "auto")
    addresses = ["\0" + LocalAddress(job.token[:16])._name, *unix_listeners(ranks[0].pid)]
    assert job.start(visit, addresses).value() == [b"", b""]
    assert values([job.start(bare, env=env | {"RANK": 1}), first]) == finish(ranks) == [3, 3]


def test_the_token_is_in_no_command_line_or_log(tmp_path):
    script = tmp_path / "main.py"
    script.write_text(
        "import os, pathlib, coterie\n"
        "world = coterie.init()\n"
        "secret, pid = os.environ['COTERIE_TOKEN'], os.getpid()\n"
        "pathlib.Path(f'token{world.rank}').write_text(secret)\n"
        "for _ in range(3):  # The rank, its reaper and the launcher.\n"
        "    print('command:', pathlib.Path(f'/proc/{pid}/cmdline').read_bytes())\n"
        "    pid = pathlib.Path(f'/proc/{pid}/stat').read_text().rpartition(')')[2].split()[1]\n"
        "world.barrier()\n"
        "world.all_reduce([1] * (world.rank + 1))\n"
    )
    command = [sys.executable, "-m", "coterie", "run", "-n", "2", script]
    env = {name: os.environ[name] for name in os.environ if name != "COTERIE_TOKEN"}
    env |= {"COTERIE_LOG": "debug", "HOME": str(tmp_path / "home")}
    done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=tmp_path)
    (secret,) = {pathlib.Path(tmp_path, f"token{rank}").read_text() for rank in (0, 1)}
    assert done.stdout.count("command:") == 6
    assert "coterie DEBUG" in done.stderr and "MismatchError" in done.stderr
    assert len(secret) == 64 and secret not in done.stdout + done.stderr
    assert not (tmp_path / "home").exists()
