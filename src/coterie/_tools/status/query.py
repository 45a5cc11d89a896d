"""Queries ranks for their journals. Each rank's service thread answers."""

from __future__ import annotations

import functools
import select
import socket
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import msgspec
import numpy as np

from coterie._bootstrap import sockets
from coterie._bootstrap.secure_socket import SecureSocket
from coterie._errors import AuthError, CoterieError
from coterie._native import tls
from coterie._runtime import journal
from coterie._system import network
from coterie._system.wire import Fields

Endpoint = str | tuple[str, int]
"""The name of an abstract Unix socket, or an IP address and a port."""

_MOST_AT_ONCE = 256
_LONGEST_ANSWER = 1 << 28
_MOST_READ = 1 << 20
_LENGTH_BYTES = 4  # Before a control frame of the core's.
_NO_KEY = bytes(32)

K = TypeVar("K")


@dataclass
class Answer:
    rank: int
    world: journal.WorldInfo
    key: bytes  # For asking the ranks on other hosts. Only the job's own user gets it.
    entries: journal.Entries  # Oldest first.
    now: int
    missed: int
    ends: dict[int, tuple[int, str]]  # The ranks that it knows to be gone: a Cause and a text.
    groups: dict[int, journal.GroupInfo]
    entered: dict[int, int]  # The number of each group's latest collective.


Reply = Answer | OSError | CoterieError


def ask_all(addresses: Mapping[K, Endpoint], key: bytes, timeout: float) -> dict[K, Reply]:
    def reply(address: Endpoint) -> Reply:
        try:
            return ask(address, key, timeout)
        except (OSError, CoterieError) as error:
            return error

    with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
        return dict(zip(addresses, pool.map(reply, addresses.values()), strict=True))


def ask(address: Endpoint, key: bytes, timeout: float) -> Answer:
    """Raises OSError if there is no answer in time, and AuthError if the rank refuses one."""
    deadline = time.monotonic() + timeout
    local = isinstance(address, str)
    with socket.socket(socket.AF_UNIX if local else sockets.family_of(address[0])) as sock:

        def wait() -> None:
            poller = select.poll()
            poller.register(sock, select.POLLIN)
            is_ready = poller.poll(max(deadline - time.monotonic(), 0) * 1000)
            if not is_ready or time.monotonic() > deadline + timeout:
                raise TimeoutError("timed out")

        def receive(most: int) -> bytes:
            while True:
                try:
                    return secure.recv(min(most, _MOST_READ))
                except BlockingIOError:
                    wait()

        sock.settimeout(timeout)
        sock.connect(f"\0{address}" if local else address)
        if not network.is_same_user(sock):
            raise AuthError("its socket belongs to another user")
        secure = SecureSocket(sock, _NO_KEY if local else key, tls.STATUS_IDENTITY)
        try:
            while not secure.shake_hands():
                wait()
        except ConnectionError as error:
            if local and not isinstance(error, tls.DeniedError):
                raise
            raise AuthError("it refused the token, or is not a rank") from None
        length = int.from_bytes(_exactly(_LENGTH_BYTES, receive), "little")
        if length > _LONGEST_ANSWER:
            raise CoterieError("its answer is too long")
        try:
            return _parse(_exactly(length, receive))
        except ValueError as error:
            raise CoterieError(f"its answer can't be read: {error}") from None


def _exactly(size: int, receive: Callable[[int], bytes]) -> bytes:
    data = bytearray()
    while len(data) < size:
        data += receive(size - len(data))
    return bytes(data)


@functools.lru_cache(maxsize=8)
def _world(about: bytes) -> journal.WorldInfo:
    """It is long in a large job, whose ranks mostly send the same."""
    return msgspec.msgpack.decode(about, type=journal.WorldInfo)


def _parse(data: bytes) -> Answer:
    fields = Fields(data)
    fields.number()  # The topic.
    if fields.number() != journal.VERSION:
        raise CoterieError("it runs another version of Coterie; use that one's `coterie status`")
    rank, about, key = fields.number(), fields.frame(), fields.frame()
    entries = np.sort(np.frombuffer(fields.frame(), journal.ENTRY), order="serial")
    answer = Answer(rank, _world(about), key, entries, fields.number(), fields.number(), {}, {}, {})
    for _ in range(fields.number()):
        gone, cause = fields.number(), fields.number()
        answer.ends[gone] = cause, fields.frame().decode(errors="replace")
    while fields.rest:
        (group,) = journal.read_groups(fields.frame())
        answer.groups[group.key] = group
        answer.entered[group.key] = fields.number() - group.uncounted
    return answer
