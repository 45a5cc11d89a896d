"""Requests and replies between two local processes: a nameless socket, and shared memory.

A small message is one packet. A large request is a file in memory, sent as its descriptor. A large
reply is written to a slot of shared memory, which is used again once a request shows that the
reader is past it. So a steady stream touches no new pages.
"""

from __future__ import annotations

import array
import functools
import mmap
import os
import pickle
import socket
import struct
from collections.abc import Sequence
from typing import Any

_PACKET_BYTES = 16 << 10
_SLOT_BYTES = 2 << 20  # At least. Pages that are never written cost nothing.
_REQUEST = struct.Struct("<Q")  # How many replies have been read.
_REPLY = struct.Struct("<qQ")  # The slot or -1, and the length of the pickle, which comes first.
_MOMENT = struct.pack("ll", 0, 2000)  # A timeval of 2 ms.
_FDS_BYTES = socket.CMSG_SPACE(2 * array.array("i").itemsize)
_CLOEXEC, _NOSIGNAL = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_NOSIGNAL)
_CTRUNC = int(socket.MSG_CTRUNC)
# A reading sends the same few requests over and over.
_dump_pull = functools.lru_cache(64)(pickle.dumps)
_load_pull = functools.lru_cache(64)(pickle.loads)


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class Asker:
    """The consumer's end. Raises EOFError or ConnectionError once the other end has gone."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        sock.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _MOMENT)
        self._read = 0
        self._slots: dict[int, memoryview] = {}

    def send(self, request: tuple[Any, ...], fds: Sequence[int] = ()) -> None:
        header = _REQUEST.pack(self._read)
        if request[0] == "pull":
            self.sock.send(header + _dump_pull(request), _NOSIGNAL)
            return
        with open(os.memfd_create("coterie-request"), "wb") as file:
            pickle.dump(request, file, 5)
            file.seek(0)
            _send(self.sock, header, [file.fileno(), *fds])

    def receive(self) -> tuple[Any, Any, memoryview]:
        """A reply, or BlockingIOError after a moment. Its bytes last until the next `send`."""
        packet, fds = _receive(self.sock)
        slot, length = _REPLY.unpack_from(packet)
        for fd in fds:
            with open(fd, "rb"):
                self._slots[slot] = memoryview(mmap.mmap(fd, 0, access=mmap.ACCESS_READ))
        data = memoryview(packet)[_REPLY.size :] if slot < 0 else self._slots[slot]
        self._read += 1
        failure, value = pickle.loads(data[:length])
        return failure, value, data[length:]

    def close(self) -> None:
        self._slots.clear()
        self.sock.close()


class Answerer:
    """The worker's end."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        sock.setblocking(True)
        self._sent = self._read = 0
        self._slots: dict[int, mmap.mmap] = {}
        self._last_use: dict[int, int] = {}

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
        self._sent += 1
        try:
            if size <= _PACKET_BYTES - _REPLY.size:
                packet = b"".join([_REPLY.pack(-1, len(pickled)), pickled, *parts])
                self.sock.send(packet, _NOSIGNAL)
            else:
                self._reply_in_slot(pickled, parts, size)
        except ConnectionError:  # The next `receive` finds that out.
            pass

    def _reply_in_slot(self, pickled: bytes, parts: Sequence[bytes], size: int) -> None:
        free = (slot for slot, reply in self._last_use.items() if reply <= self._read)
        slot = next(free, len(self._slots))
        self._last_use[slot] = self._sent
        fds = []
        try:
            if slot not in self._slots or len(self._slots[slot]) < size:
                fds.append(os.memfd_create("coterie-items"))
                os.ftruncate(fds[0], max(_SLOT_BYTES, size + size // 2))
                self._slots[slot] = mmap.mmap(fds[0], 0)
            memory = self._slots[slot]
            memory.seek(0)
            memory.write(pickled)
            for part in parts:
                memory.write(part)
            _send(self.sock, _REPLY.pack(slot, len(pickled)), fds)
        finally:
            for fd in fds:
                os.close(fd)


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
