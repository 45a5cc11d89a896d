"""Message, which a matched probe gives. The probe has received it, into memory of its own."""

from __future__ import annotations

import dataclasses
from typing import Any, Self

import numpy as np

from coterie._arrays.inputs import NDArray
from coterie.mpi import _constants as c
from coterie.mpi._buffers import NOTHING, writable_bytes
from coterie.mpi._context import Context
from coterie.mpi._handles import Handle, Null, predefine
from coterie.mpi._requests import Request, Status, ended, replay

_Taken = tuple[NDArray, int, int]
"""A message, its source and its tag."""


@dataclasses.dataclass(eq=False)
class _Held:
    context: Any
    taken: _Taken


class Message(Handle):
    _null = Null("MPI_MESSAGE_NULL", c.ERR_REQUEST)
    _state: Any

    @classmethod
    def _holding(cls, context: Context, taken: _Taken, status: Status | None) -> Self:
        data, source, tag = taken
        if status is not None:
            status._reset(source, tag, data.nbytes)
        return cls._of(_FROM_NOBODY if source == c.PROC_NULL else _Held(context, taken))

    @classmethod
    def Probe(
        cls, comm: Any, source: int = c.ANY_SOURCE, tag: int = c.ANY_TAG, status: Any = None
    ) -> Self:
        return cls(comm.Mprobe(source, tag, status))

    @classmethod
    def Iprobe(
        cls, comm: Any, source: int = c.ANY_SOURCE, tag: int = c.ANY_TAG, status: Any = None
    ) -> Self | None:
        found = comm.Improbe(source, tag, status)
        return None if found is None else cls(found)

    probe, iprobe = Probe, Iprobe

    def _use_up(self) -> tuple[Any, _Taken]:
        context, taken = self._state.context, self._state.taken
        if self is not MESSAGE_NO_PROC:
            self._state = self._null
        return context, taken

    def Recv(self, buf: Any, status: Status | None = None) -> None:
        room = NOTHING if self._state is _FROM_NOBODY else writable_bytes(buf)
        context, (data, source, tag) = self._use_up()
        if data.nbytes > room.size:
            words = f"the message has {data.nbytes} bytes, but the buffer has room for {room.size}"
            raise context.error(c.ERR_TRUNCATE, words)
        start = room if room.ndim == 1 else room.flat
        start[: data.nbytes] = data.reshape(-1).view(np.uint8)
        if status is not None:
            status._reset(source, tag, data.nbytes)

    def recv(self, status: Status | None = None) -> Any:
        context, taken = self._use_up()
        return Context.load(context, taken, status)

    def Irecv(self, buf: Any) -> Request:
        context, status = self._state.context, Status()
        Message.Recv(self, buf, status)
        return ended(context, replay, (None, status))

    def irecv(self) -> Request:
        context, taken = self._use_up()
        return ended(context, lambda _, status: Context.load(context, taken, status))

    def free(self) -> None:
        if self == MESSAGE_NO_PROC:
            self._use_up()


_FROM_NOBODY = _Held(None, (NOTHING, c.PROC_NULL, c.ANY_TAG))
MESSAGE_NULL = predefine("MESSAGE_NULL", Message())
MESSAGE_NO_PROC = predefine("MESSAGE_NO_PROC", Message._of(_FROM_NOBODY))
