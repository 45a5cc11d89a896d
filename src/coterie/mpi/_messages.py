"""A communicator's messages, of buffers and of objects.

Both travel as arrays, so either kind of call matches the other.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

from coterie.mpi import _constants as c
from coterie.mpi._buffers import NOTHING, Resolved, readable, writable
from coterie.mpi._constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from coterie.mpi._context import Context, shortcut
from coterie.mpi._errhandlers import Communicating
from coterie.mpi._errors import FAILURES, has_finished
from coterie.mpi._handles import Null
from coterie.mpi._matched import Message
from coterie.mpi._requests import Prequest, Request, Status, ended, persistent, started

_FROM_NOBODY = PROC_NULL, ANY_TAG, 0


class Messages(Communicating):
    _null = Null("MPI_COMM_NULL", c.ERR_COMM)
    _state: Context

    # Buffers.

    @shortcut
    def Send(self, buf: Any, dest: int, tag: int = 0) -> None:
        context = self._state
        if not context.is_nobody(dest, tag, 0):
            data = readable(buf)
            if data.nbytes <= context.eager:
                context.send_small(data, dest, tag)
            else:
                context.send(data, dest, tag)

    def Ssend(self, buf: Any, dest: int, tag: int = 0) -> None:
        if not self._state.is_nobody(dest, tag, 0):
            self._state.send(readable(buf), dest, tag, synchronous=True)

    def Bsend(self, buf: Any, dest: int, tag: int = 0) -> None:
        """It takes what memory it needs, whatever buffer is attached."""
        if not self._state.is_nobody(dest, tag, 0):
            self._state.send_copy(readable(buf), dest, tag)

    @shortcut
    def Isend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        context = self._state
        if (0 <= dest < context.size and tag >= 0) or not context.is_nobody(dest, tag, 0):
            data = readable(buf)
            if data.nbytes > context.eager:
                return started(context, context.start_send(data, dest, tag))
            context.send_small(data, dest, tag)
        return started(context)

    def Issend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        context = self._state
        if context.is_nobody(dest, tag, 0):
            return started(context)
        return started(context, context.start_send(readable(buf), dest, tag, synchronous=True))

    def Ibsend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        Messages.Bsend(self, buf, dest, tag)
        return started(self._state)

    Rsend, Irsend = Send, Isend

    @shortcut
    def Recv(
        self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> None:
        context = self._state
        room = None if context.is_nobody(source, tag, -1) else writable(buf)
        describe(_receive(context, room, source, tag), status)

    @shortcut
    def Irecv(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        context = self._state
        if not (-1 <= source < context.size and tag >= -1) and context.is_nobody(source, tag, -1):
            return ended(context, describe, _FROM_NOBODY)
        room, src = writable(buf), _or_none(source)
        try:
            work = context.group.recv_into(room, src, tag=_or_none(tag), async_op=True)
        except FAILURES as error:
            raise context.failure(error) from error
        return started(context, work, describe, True)

    @shortcut
    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        context, sending = self._state, None
        # A bad argument must show before anything is sent.
        room = None if context.is_nobody(source, recvtag, -1) else writable(recvbuf)
        if not context.is_nobody(dest, sendtag, 0):
            data = readable(sendbuf)
            if data.nbytes <= context.eager:
                context.send_small(data, dest, sendtag)
            else:
                sending = started(context, context.start_send(data, dest, sendtag))
        describe(_receive(context, room, source, recvtag), status)
        if sending is not None:
            sending.wait()

    def Sendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        copy = None if dest == PROC_NULL else readable(buf).copy()
        Messages.Sendrecv(self, copy, dest, sendtag, buf, source, recvtag, status)

    def Isendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Request:
        Messages.Bsend(self, sendbuf, dest, sendtag)
        return Messages.Irecv(self, recvbuf, source, recvtag)

    def Isendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Request:
        return Messages.Isendrecv(self, buf, dest, sendtag, buf, source, recvtag)

    def Send_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._persistent(Messages.Isend, buf, dest, tag)

    def Ssend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._persistent(Messages.Issend, buf, dest, tag)

    def Bsend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._persistent(Messages.Ibsend, buf, dest, tag)

    def Recv_init(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Prequest:
        return self._persistent(Messages.Irecv, buf, source, tag)

    Rsend_init = Send_init

    def _persistent(self, start: Callable[..., Request], buf: Any, rank: int, tag: int) -> Prequest:
        """The request keeps its own communicator and datatype, so the program may free them."""
        receives = start is Messages.Irecv
        view = None
        if not self._state.is_nobody(rank, tag, -receives):
            view = Resolved(writable(buf) if receives else readable(buf))
        comm = Messages._of(self._state.child(self._state.group))
        return persistent(functools.partial(start, comm, view, rank, tag))

    # Probes.

    @shortcut
    def Probe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        return _probe(self._state, source, tag, status, False)

    def Iprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        return _probe(self._state, source, tag, status, True)

    def Mprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Message:
        return Message._holding(self._state, _take(self._state, source, tag), status)

    def Improbe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Message | None:
        if source == PROC_NULL:
            return Messages.Mprobe(self, source, tag, status)
        if not Messages.Iprobe(self, source, tag):
            return None
        work = _take(self._state, source, tag, background=True)
        if work.cancel():  # Another thread has taken it.
            return None
        taken = started(self._state, work, lambda result, _: result).wait()
        return Message._holding(self._state, taken, status)

    probe, iprobe, mprobe, improbe = Probe, Iprobe, Mprobe, Improbe

    # Objects.

    @shortcut
    def send(self, obj: Any, dest: int, tag: int = 0) -> None:
        context = self._state
        if (0 <= dest < context.size and tag >= 0) or not context.is_nobody(dest, tag, 0):
            data = context.pickle.dumps(obj)
            if len(data) <= context.eager:
                context.send_small(data, dest, tag)
            else:
                context.send(data, dest, tag)

    def ssend(self, obj: Any, dest: int, tag: int = 0) -> None:
        context = self._state
        if not context.is_nobody(dest, tag, 0):
            context.send(context.pickle.dumps(obj), dest, tag, synchronous=True)

    def bsend(self, obj: Any, dest: int, tag: int = 0) -> None:
        Messages.isend(self, obj, dest, tag)

    def isend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        context = self._state
        if not context.is_nobody(dest, tag, 0):
            data = context.pickle.dumps(obj)
            if len(data) > context.eager:
                return started(context, context.start_send(data, dest, tag))
            context.send_small(data, dest, tag)
        return started(context)

    def issend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        context = self._state
        if context.is_nobody(dest, tag, 0):
            return started(context)
        data = context.pickle.dumps(obj)
        return started(context, context.start_send(data, dest, tag, synchronous=True))

    def ibsend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        Messages.isend(self, obj, dest, tag)
        return started(self._state)

    @shortcut
    def recv(
        self,
        buf: Any = None,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        if buf is not None:
            warnings.warn("recv needs no buffer, and ignores the one it is given", stacklevel=2)
        return self._state.load(_take(self._state, source, tag), status)

    def irecv(self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        """A message of any size fits, so `buf` is not needed."""
        context = self._state
        taken = _take(context, source, tag, background=True)
        if source == PROC_NULL:
            return ended(context, context.load, taken)
        return started(context, taken, context.load, True)

    def sendrecv(
        self,
        sendobj: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        sending = Messages.isend(self, sendobj, dest, sendtag)
        taken = _take(self._state, source, recvtag)
        sending.wait()
        return self._state.load(taken, status)


def _or_none(number: int) -> int | None:
    """A checked source or tag for a Group, to which None is the wildcard."""
    return None if number < 0 else int(number)


def describe(found: tuple[int, int, int], status: Status | None) -> None:
    if status is not None:
        status._reset(*found)


def _receive(context: Context, room: Any, source: int, tag: int) -> Any:
    """The source, the tag and the size of what has come. `room` is None for PROC_NULL."""
    if room is None:
        return _FROM_NOBODY
    try:
        return context.group.recv_into(room, _or_none(source), tag=_or_none(tag))
    except FAILURES as error:
        if context.hears_from_itself(source, tag, error):
            return _receive(context, room, context.rank, tag)
        raise context.failure(error) from error


def _probe(context: Context, source: int, tag: int, status: Status | None, poll: bool) -> bool:
    if context.is_nobody(source, tag, -1):
        describe(_FROM_NOBODY, status)
        return True
    try:
        found = context.group.probe(_or_none(source), tag=_or_none(tag), poll=poll)
    except FAILURES as error:
        if poll and has_finished(error):
            return False
        if context.hears_from_itself(source, tag, error):
            return _probe(context, context.rank, tag, status, poll)
        raise context.failure(error) from error
    if found is not None:
        describe((found.source, found.tag, found.nbytes), status)
    return found is not None


def _take(context: Context, source: int, tag: int, background: bool = False) -> Any:
    """A whole message, its source and its tag."""
    if not (-1 <= source < context.size and tag >= -1) and context.is_nobody(source, tag, -1):
        return NOTHING, PROC_NULL, ANY_TAG
    try:
        return context.group.recv(
            _or_none(source),
            tag=_or_none(tag),
            return_source=True,
            return_tag=True,
            async_op=background,
        )
    except FAILURES as error:
        if context.hears_from_itself(source, tag, error):
            return _take(context, context.rank, tag, background)
        raise context.failure(error) from error
