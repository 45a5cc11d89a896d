"""Each process keeps a ring of its recent calls: what it is told about groups, and how it reads.

native/journal/ writes it. `coterie status` and `coterie run --trace` read it.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any

import msgspec
import numpy as np

from coterie import _native
from coterie._bootstrap import launcher_socket
from coterie._bootstrap.directory import Directory
from coterie._native import journal as native
from coterie._system import files
from coterie._system.wire import Fields, digest, valid_text

VERSION = 3
"""Of the answer to an inquiry, and all that is in it."""

TRACE_NAME = "coterie-trace"

WORLD_IDENTITY = 1
"""That of a world's first group. Those of the others are hashes."""

_LONGEST_COMMAND = 200

ENTRY = np.dtype(
    [
        *[(name, "<u8") for name in ("serial", "group", "number", "signature")],
        *[(name, "<i8") for name in ("tag", "began", "ended")],
        *[("thread", "<u4"), ("member", "<i4")],
        *[(name, "u1") for name in ("mode", "state", "action", "kind", "any_tag", "length")],
        ("text", "S122"),
    ]
)
"""As in native/journal/entry.hpp, and so are the next three."""

Entries = np.ndarray[Any, np.dtype[np.void]]


class Action(IntEnum):
    COLLECTIVE = 0
    SEND = 1
    RECEIVE = 2
    PROBE = 3


class Mode(IntEnum):
    BLOCKING = 0
    ASYNC = 1
    WAITING = 2


class State(IntEnum):
    DONE = 0
    FAILED = 1
    CANCELLED = 2
    OPEN = 3


class GroupInfo(msgspec.Struct, array_like=True):
    """A group, as one member describes it."""

    name: str
    world: int
    ranks: Sequence[int]  # The members, as their world numbers them.
    member: int
    uncounted: int  # Collectives that are part of start-up.
    key: int = 0  # It travels apart, so that groups that are alike share one encoding.


class Process(msgspec.Struct, array_like=True):
    host: str
    pid: int
    socket: str
    endpoint: tuple[str, int] | None


class WorldInfo(msgspec.Struct, array_like=True):
    key: int
    command: str
    processes: list[Process]


def world_key(directory: Directory) -> int:
    """Tells a world from the others of its processes. A group's key is this ^ the group's id."""
    # Only a world of one has no socket, and so no name that is its own.
    return digest(directory.members[0].socket or f"{os.getpid()}/{id(directory)}")


def open_status_server(world: _native.Group, directory: Directory) -> None:
    if directory.status_key:
        about = msgspec.msgpack.encode(_describe(directory, world_key(directory)))
        native.open_status_server(world, directory.status_key, VERSION, about)


@contextlib.contextmanager
def calling(group: _native.Group, text: str) -> Iterator[None]:
    """Enter in the journal a call that waits in Python."""
    span, failed = native.Span(group, text), True
    try:
        yield
        failed = False
    finally:
        span.close(failed)


def read_groups(frames: bytes) -> Iterator[GroupInfo]:
    """The descriptions that native/python/journal.cpp writes, from end to end."""
    fields = Fields(frames)
    while fields.rest:
        key = fields.number()
        info = msgspec.msgpack.decode(fields.frame(), type=GroupInfo)
        info.key = key
        yield info


def words(text: bytes, length: int) -> str:
    """An entry's call, such as "all_reduce(float32[4], op=sum)"."""
    cut = length == ENTRY["text"].itemsize
    return text[:length].decode(errors="ignore") + ("..." if cut else "")


def name_of(call: str) -> str:
    """The first word of a call, such as "all_reduce"."""
    return call.partition("(")[0].partition(" ")[0]


def _describe(directory: Directory, world: int) -> WorldInfo:
    endpoints = dict(enumerate(directory.endpoints))
    processes = [
        Process(member.host, member.pid, member.socket, endpoints.get(rank))
        for rank, member in enumerate(directory.members)
    ]
    command = shlex.join(map(str, getattr(sys, "argv", [])))
    return WorldInfo(world, valid_text(command[:_LONGEST_COMMAND]), processes)


def _take_up_trace() -> None:
    """`coterie run --trace` leaves each rank the memory for it."""
    if launcher_socket.current() is not None and files.is_segment(
        launcher_socket.FIRST_EXTRA_FD, TRACE_NAME
    ):
        native.trace_into(launcher_socket.FIRST_EXTRA_FD)


_take_up_trace()
os.register_at_fork(after_in_child=native.start_afresh)
