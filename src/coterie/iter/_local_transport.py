"""Requests and replies between two local processes: a nameless socket, and shared memory.

A small message is one packet. A large request is a file in memory, as `spawn`'s function is.
A large reply is a shared array of the worker's, which is used again once a request shows that the
reader is past it. So a steady stream touches no new pages.

The native module imports NumPy, which would double a worker's start, so it waits for a large reply.
"""

from __future__ import annotations

import array
import functools
import pickle
import socket
import struct
from collections.abc import Sequence
from typing import Any

from coterie._system.files import memory_file
from coterie.iter._errors import WorkerFailure

_PACKET_BYTES = 16 << 10
_SPARE_BYTES = 4 << 20  # An array this small is kept, however little of it a reply fills.
_REQUEST = struct.Struct("<Q")  # How many replies have been read.
# The offset in the arena or -1, the size there, and the length of the pickle, which comes first.
_REPLY = struct.Struct("<qQQ")
_SHORT_WAIT = struct.pack("ll", 0, 2000)  # A timeval of 2 ms.
_FDS_BYTES = socket.CMSG_SPACE(2 * array.array("i").itemsize)
_CLOEXEC, _NOSIGNAL = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_NOSIGNAL)
_CTRUNC = int(socket.MSG_CTRUNC)
# A reading sends the same few requests over and over.
_dump_pull = functools.lru_cache(64)(pickle.dumps)
_load_pull = functools.lru_cache(64)(pickle.loads)


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class ClientEnd:
    """The consumer's end. Raises EOFError or ConnectionError once the other end has gone."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        sock.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _SHORT_WAIT)
        self._read = 0
        self._arena: Any = None

    def send(self, request: tuple[Any, ...], fds: Sequence[int] = ()) -> None:
        header = _REQUEST.pack(self._read)
        if request[0] in ("pull", "take"):
            self.sock.send(header + _dump_pull(request), _NOSIGNAL)
            return
        with memory_file() as file:
            pickle.dump(request, file, 5)
            file.seek(0)
            _send(self.sock, header, [file.fileno(), *fds])

    def receive(self) -> tuple[Any, Any, memoryview]:
        """A reply, or BlockingIOError after a moment. Its bytes last until the next `send`."""
        packet, fds = _receive(self.sock)
        offset, size, length = _REPLY.unpack_from(packet)
        if fds:
            from coterie._native import arena

            self._arena = arena.View(fds[0])
        data = (
            memoryview(packet)[_REPLY.size :] if offset < 0 else self._arena.at(offset, size).data
        )
        self._read += 1
        failure, value = pickle.loads(data[:length])
        return failure, value, data[length:]

    def close(self) -> None:
        self._arena = None
        self.sock.close()


class WorkerEnd:
    """The worker's end."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        sock.setblocking(True)
        self._sent = self._read = 0
        self._arrays: list[tuple[Any, int]] = []  # Each with the number of its last reply.
        self._arena_sent = False

    def receive(self) -> tuple[Any, list[int]]:
        packet, fds = _receive(self.sock)
        (self._read,) = _REQUEST.unpack_from(packet)
        if not fds:
            return _load_pull(packet[_REQUEST.size :]), fds
        with open(fds[0], "rb") as file:
            return pickle.load(file), fds[1:]

    def reply(self, failure: object, value: object, parts: Sequence[bytes]) -> None:
        pickled = pickle.dumps((failure, value), 5)
        size = len(pickled) + sum(map(len, parts))
        try:
            if size <= _PACKET_BYTES - _REPLY.size:
                packet = b"".join([_REPLY.pack(-1, 0, len(pickled)), pickled, *parts])
                self.sock.send(packet, _NOSIGNAL)
                self._sent += 1
            else:
                self._reply_in_arena(pickled, parts, size)
        except ConnectionError:  # The next `receive` finds that out.
            pass

    def _reply_in_arena(self, pickled: bytes, parts: Sequence[bytes], size: int) -> None:
        from coterie._native import arena

        try:
            shared = self._take_array(size)
        except (MemoryError, OSError) as error:
            words = f"can't reserve shared memory for {size:,} bytes of items: {error!r}"
            self.reply(WorkerFailure(words), None, ())
            return
        memory, end = shared.data, 0
        for part in (pickled, *parts):
            start, end = end, end + len(part)
            memory[start:end] = part
        self._sent += 1
        self._arrays.append((shared, self._sent))
        fds = [] if self._arena_sent else [arena.descriptor()]
        _send(self.sock, _REPLY.pack(arena.locate(shared), size, len(pickled)), fds)
        self._arena_sent = True

    def _take_array(self, size: int) -> Any:
        from coterie._native import shared_bytes

        for index, (shared, reply) in enumerate(self._arrays):
            if reply <= self._read and size <= len(shared) <= max(4 * size, _SPARE_BYTES):
                return self._arrays.pop(index)[0]
        self._arrays = [(shared, reply) for shared, reply in self._arrays if reply > self._read]
        return shared_bytes(size + size // 4)


def _send(sock: socket.socket, packet: bytes, fds: Sequence[int]) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    sock.sendmsg([packet], rights, _NOSIGNAL)


def _receive(sock: socket.socket) -> tuple[bytes, list[int]]:
    try:
        packet, rights, found, _ = sock.recvmsg(_PACKET_BYTES, _FDS_BYTES, _CLOEXEC)
    except ConnectionResetError:
        # The other end died with requests unread. That is reported once, ahead of its replies.
        return _receive(sock)
    if not packet:
        raise EOFError
    if found & _CTRUNC:
        raise OSError("too many open files to receive shared memory. Raise `ulimit -n`.")
    return packet, list(array.array("i", rights[0][2])) if rights else []
