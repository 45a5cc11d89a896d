"""The parsers that are written in Python, each as a function of bytes, and the stored inputs.

A target returns if the parser gave a sound result or a proper error, and raises otherwise.
"""

import contextlib
import io
import pathlib
import secrets
import selectors
import socket

import msgspec
import numpy as np

from coterie import CoterieError, SparseRows, _arrivals, _errors, _native
from coterie._arrays.inputs import Kind
from coterie._bootstrap import protocol
from coterie._bootstrap.client import RendezvousClient
from coterie._bootstrap.rank_info import LocalAddress, RankInfo
from coterie._bootstrap.server import RendezvousServer
from coterie._system.wire import frame

CORPUS = pathlib.Path(__file__).parent / "corpus"
_SECRET = b"secret"
_WORDS = ["", "x", "ranks", "__class__", *dir(_errors)]
# Only a rank can send a descriptor, so it is enough that NumPy or Python refuses a bad one.
_REFUSALS = ValueError, TypeError, IndexError, SyntaxError, OverflowError, SystemError, MemoryError
_DTYPES = ["float32", "int8", "U2", "object", "datetime64[s]", "[('a', '<i4')]", "[('a', 'O')]"]


def stored(target):
    """Inputs lie one to a line, in hexadecimal. A remark may follow."""
    lines = (CORPUS / f"{target}.txt").read_text().splitlines()
    return [bytes.fromhex(line.partition("#")[0]) for line in lines]


class _Input(io.BytesIO):
    def byte(self):
        return int.from_bytes(self.read(1))

    def pick(self, choices):
        return choices[self.byte() % len(choices)]

    def number(self):
        return self.pick([0, 1, 2, 3, 7, -1, -2, 1 << 31, 1 << 62, (1 << 63) - 1])

    def some(self):
        return self.read(self.byte())

    def message(self):
        """Mostly a well-formed one, with any values and a byte changed now and then."""
        number, word = self.number, lambda: self.pick(_WORDS)
        make = self.pick(
            [
                lambda: protocol.Join(number(), number(), number(), word(), number()),
                protocol.Welcome,
                lambda: protocol.Failed(word(), word(), {word(): number()}),
                lambda: protocol.Share(msgspec.Raw(msgspec.msgpack.encode([1] * (number() % 4)))),
                lambda: protocol.Share(msgspec.Raw(self.some() or b"\xc0")),
                lambda: protocol.Impatient(number()),
            ]
        )
        payload, harm = bytearray(msgspec.msgpack.encode(make())), self.byte()
        if harm > 240:
            return self.some()
        if harm > 200:
            payload[self.byte() % len(payload)] = self.byte()
        return frame(bytes(payload))


class _HastyServer(RendezvousServer):
    def pause(self, most=0):
        if not (ready := [key for key, _ in self.selector.select(0)]):
            self.deadline = 0
        return ready

    def _abort(self, error):
        protocol.Failed.of(error)  # The real one lingers for a second.


def rank_0(data):
    """What a stranger, or a process that has the token, says to rank 0."""
    given, address = _Input(data), LocalAddress(secrets.token_hex())
    host = _HastyServer(RankInfo(0, 2, address, "job"), _SECRET, 60)
    with contextlib.closing(host), address.connect(5) as sock:
        has_token = given.byte() > 0
        host._serve(0)
        if has_token:
            sock.recv(4096)  # The greeting.
            secure = protocol.Connection(sock, host.key, is_client=True).secure
            while not secure.shake_hands():
                host._serve(0)
            secure.sendall(b"".join(given.message() for _ in range(4)), 5)
        else:
            sock.sendall(frame(given.some()) * (given.byte() % 2) + given.read())
        try:
            assert len(host.all_gather(1, int)) == 2 and has_token
        except CoterieError as error:
            assert has_token or (type(error), error.ranks) == (_errors.DeadlineError, [1])


def joiner(data):
    """What rank 0 says to a rank that it has let in."""
    given, (near, far) = _Input(data), socket.socketpair()
    rank = RendezvousClient(RankInfo(1, 2, LocalAddress("job"), "job"), _SECRET, 60)
    with contextlib.closing(rank), far:
        rank._connection = protocol.Connection(near, rank.key, is_client=True)
        ends = rank._connection.secure, protocol.Connection(far, rank.key, is_client=False).secure
        while not all([end.shake_hands() for end in ends]):  # noqa: C419
            pass
        rank.selector.register(rank._connection, selectors.EVENT_READ)
        ends[1].sendall(given.message(), 5)
        far.shutdown(socket.SHUT_WR)
        with contextlib.suppress(CoterieError):
            assert len(rank.all_gather(1, int)) == 2


def descriptor(data):
    """The description of an array or of SparseRows, and the bytes that come with it."""
    given = _Input(data)
    shape = [abs(given.number()) % 2**63 for _ in range(given.byte() % 4)]
    name = given.pick(_DTYPES) if given.byte() < 128 else given.some().decode("latin1")
    kind = given.pick([kind for kind in Kind if kind not in (Kind.TORCH, Kind.JAX)])
    itemsize = np.dtype(name).itemsize if name in np.sctypeDict else 4
    text = _native.describe(kind, given.pick([False, True]), name, itemsize, shape)
    if given.byte() > 240:
        text = text[:1] + given.some()
    counts = np.array([given.number() for _ in range(4)]).tobytes()
    payload = np.frombuffer((counts + given.read()).ljust(256, b"\0"), np.uint8)
    try:
        value = _arrivals.unpack(text, payload)
    except _REFUSALS:
        return
    if isinstance(value, SparseRows):
        assert len(value.rows) == len(value.values) and not value.values.dtype.hasobject
        with contextlib.suppress(ValueError, TypeError):
            value.merged()  # The core reads it here.
    elif isinstance(value, np.ndarray):
        assert not value.dtype.hasobject and value.nbytes <= payload.nbytes


TARGETS = {target.__name__: target for target in (rank_0, joiner, descriptor)}
