"""Status, and the requests."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Any, Self

from coterie._errors import PeerLostError
from coterie._work import Work, wait_any
from coterie.mpi import _constants as c
from coterie.mpi._context import Context
from coterie.mpi._datatypes import BYTE, Datatype
from coterie.mpi._errors import FAILURES, FOR_C, MpiError, has_finished, refuse_methods
from coterie.mpi._handles import Handle, Null, predefine

# A wait for any of several requests polls for this long, since it is slow to wake from a sleep.
_POLLING = 0.002


class Status:
    """`count` is in bytes."""

    __slots__ = ("__weakref__", "cancelled", "count", "error", "source", "tag")

    def __new__(cls, status: Status | None = None) -> Self:
        if status is not None and not isinstance(status, Status):
            raise TypeError(f"a Status can't be made from {type(status).__name__}")
        made = object.__new__(cls)
        made._reset()
        if status is not None:
            made.__setstate__(status.__getstate__())
        return made

    def _reset(self, source: int = c.ANY_SOURCE, tag: int = c.ANY_TAG, count: int = 0) -> None:
        self.source, self.tag, self.count = source, tag, count
        self.error, self.cancelled = c.SUCCESS, False

    def __getstate__(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in Status.__slots__[1:]}

    def __setstate__(self, state: dict[str, int]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), self.__getstate__()

    def __eq__(self, other: object) -> bool:
        is_status = isinstance(other, Status)
        return self.__getstate__() == other.__getstate__() if is_status else NotImplemented

    def Get_source(self) -> int:
        return self.source

    def Set_source(self, source: int) -> None:
        self.source = source

    def Get_tag(self) -> int:
        return self.tag

    def Set_tag(self, tag: int) -> None:
        self.tag = tag

    def Get_error(self) -> int:
        return self.error

    def Set_error(self, error: int) -> None:
        self.error = error

    def Is_cancelled(self) -> bool:
        return self.cancelled

    def Set_cancelled(self, flag: bool) -> None:
        self.cancelled = bool(flag)

    def Get_count(self, datatype: Datatype = BYTE) -> int:
        each = datatype._state.nbytes
        return each and (c.UNDEFINED if self.count % each else self.count // each)

    def Get_elements(self, datatype: Datatype) -> int:
        each = datatype._state.base.itemsize
        return c.UNDEFINED if self.count % each else self.count // each

    def Set_elements(self, datatype: Datatype, count: int) -> None:
        self.count = count * datatype._state.base.itemsize


Finish = Callable[[Any, Status | None], Any]
"""Gets a call's result, fills in the status, and gives what the lower-case calls return."""


class _Ended:
    """Stands for the Work of a call that has a result, or an `error`, already."""

    def __init__(self, result: Any = None, error: BaseException | None = None) -> None:
        self.result, self.error = result, error

    def done(self) -> bool:
        return True

    def cancel(self) -> bool:
        return False

    def wait(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.result


class _Orphan(_Ended):
    """A receive whose sender has finished. With MPI it would wait, and could be cancelled."""

    def done(self) -> bool:
        return False


NO_WORK = _Ended()


class Request(Handle):
    _null = Null("MPI_REQUEST_NULL", c.ERR_REQUEST)
    # The Work, its communicator, its Finish if any, and whether it receives.
    _active: tuple[Any, Context, Finish | None, bool] | None = None
    _start: Callable[[], Request] | None = None  # If it is persistent.

    def __new__(cls, request: Request | None = None) -> Self:
        made = object.__new__(cls)
        if request is not None:
            if not isinstance(request, Request) or (request and not cls._accepts(request)):
                raise TypeError(
                    f"a {cls.__name__} can't be made from this {type(request).__name__}"
                )
            made._active, made._start = request._active, request._start
        return made

    @staticmethod
    def _accepts(other: Request) -> bool:
        return True

    def _identity(self) -> object:
        return self._start or self._active or self._null

    def wait(self, status: Status | None = None) -> Any:
        if status is not None:
            status._reset()
        if self._active is None:
            return None
        work, context, finish, _ = self._active
        try:
            result = work.wait()
        except CancelledError:
            finish = None
            if status is not None:
                status.cancelled = True
        except FAILURES as error:
            self._active = None
            raise context.failure(error) from error
        self._active = None
        return None if finish is None else finish(result, status)

    def Wait(self, status: Status | None = None) -> bool:
        Request.wait(self, status)
        return True

    def _is_ready(self) -> bool:
        """Whether `wait` would return at once, or raise for a reason that MPI has too."""
        if self._active is None:
            return True
        work, context, finish, receives = self._active
        if not work.done():
            return False
        try:
            work.wait()
        except PeerLostError as error:
            if receives and has_finished(error):
                self._active = _Orphan(error=error), context, finish, receives
                return False
        except Exception:
            pass  # `wait` raises it again.
        return True

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        return (True, Request.wait(self, status)) if _are_ready([self]) else (False, None)

    def Test(self, status: Status | None = None) -> bool:
        return Request.test(self, status)[0]

    def Get_status(self, status: Status | None = None) -> bool:
        """As Test, but the request stays active."""
        if not _are_ready([self]):
            return False
        active, seen = self._active, Status()
        value = Request.wait(self, seen)
        if active is not None:
            self._active = _Ended((value, seen)), active[1], replay, False
        replay((value, seen), status)
        return True

    get_status = Get_status

    def Cancel(self) -> None:
        """Withdraw a receive that has matched nothing. Any other call goes on."""
        if not self:
            raise MpiError(c.ERR_REQUEST, "a null request can't be cancelled")
        if self._active is None or self._active[0].cancel() or self._is_ready():
            return
        if isinstance(self._active[0], _Orphan):
            self._active = _Ended(error=CancelledError()), *self._active[1:]

    cancel = Cancel

    def Free(self) -> None:
        """A call that is under way goes on."""
        if not self:
            raise MpiError(c.ERR_REQUEST, "a null request can't be freed")
        self._active = self._start = None

    @classmethod
    def waitall(cls, requests: Sequence[Request], statuses: Any = None) -> list[Any]:
        if statuses is None:
            return [*map(Request.wait, requests)]
        return [*map(Request.wait, requests, _enough(statuses, len(requests)))]

    @classmethod
    def Waitall(cls, requests: Sequence[Request], statuses: Any = None) -> bool:
        if statuses is not None:
            Request.waitall(requests, statuses)
            return True
        for request in requests:
            Request.wait(request)
        return True

    @classmethod
    def testall(cls, requests: Sequence[Request], statuses: Any = None) -> tuple[bool, Any]:
        if _are_ready(requests):
            return True, Request.waitall(requests, statuses)
        _enough(statuses, len(requests))
        return False, None

    @classmethod
    def Testall(cls, requests: Sequence[Request], statuses: Any = None) -> bool:
        return Request.testall(requests, statuses)[0]

    @classmethod
    def Get_status_all(cls, requests: Sequence[Request], statuses: Any = None) -> bool:
        found = _enough(statuses, len(requests))
        return _are_ready(requests) and all(map(Request.Get_status, requests, found))

    @classmethod
    def waitany(cls, requests: Sequence[Request], status: Status | None = None) -> tuple[int, Any]:
        ready = _await_some(requests)
        index = ready[0] if ready else c.UNDEFINED
        return index, Request.wait(requests[index] if ready else REQUEST_NULL, status)

    @classmethod
    def Waitany(cls, requests: Sequence[Request], status: Status | None = None) -> int:
        return Request.waitany(requests, status)[0]

    @classmethod
    def testany(
        cls, requests: Sequence[Request], status: Status | None = None
    ) -> tuple[int, bool, Any]:
        if _ready(requests) == []:
            return c.UNDEFINED, False, None
        index, value = Request.waitany(requests, status)
        return index, True, value

    @classmethod
    def Testany(cls, requests: Sequence[Request], status: Status | None = None) -> tuple[int, bool]:
        return Request.testany(requests, status)[:2]

    @classmethod
    def Get_status_any(
        cls, requests: Sequence[Request], status: Status | None = None
    ) -> tuple[int, bool]:
        if ready := _ready(requests):
            return ready[0], requests[ready[0]].Get_status(status)
        return c.UNDEFINED, ready is None and REQUEST_NULL.Get_status(status)

    @classmethod
    def waitsome(cls, requests: Sequence[Request], statuses: Any = None) -> tuple[Any, Any]:
        return _complete(requests, _await_some(requests), statuses)

    @classmethod
    def Waitsome(cls, requests: Sequence[Request], statuses: Any = None) -> list[int] | None:
        return _complete(requests, _await_some(requests), statuses)[0]

    @classmethod
    def testsome(cls, requests: Sequence[Request], statuses: Any = None) -> tuple[Any, Any]:
        return _complete(requests, _ready(requests), statuses)

    @classmethod
    def Testsome(cls, requests: Sequence[Request], statuses: Any = None) -> list[int] | None:
        return _complete(requests, _ready(requests), statuses)[0]

    @classmethod
    def Get_status_some(cls, requests: Sequence[Request], statuses: Any = None) -> list[int] | None:
        if ready := _ready(requests):
            Request.Get_status_all([requests[index] for index in ready], statuses)
        return ready

    get_status_all, get_status_any = Get_status_all, Get_status_any
    get_status_some = Get_status_some


class Prequest(Request):
    @staticmethod
    def _accepts(other: Request) -> bool:
        return other._start is not None

    def Start(self) -> None:
        if self._start is None or self._active is not None:
            raise MpiError(c.ERR_REQUEST, "this request is null, or has been started already")
        self._active = self._start()._active

    @classmethod
    def Startall(cls, requests: Sequence[Prequest]) -> None:
        for request in requests:
            request.Start()


class Grequest(Request):
    @staticmethod
    def _accepts(other: Request) -> bool:
        return False


refuse_methods(Status, "tomemory py2f f2py", FOR_C)
refuse_methods(Prequest, "Pready Pready_range Pready_list Parrived", "send each part on its own")
refuse_methods(Grequest, "Start Complete complete", "use concurrent.futures.Future")
REQUEST_NULL = predefine("REQUEST_NULL", Request())


def started(
    context: Context, work: Any = NO_WORK, finish: Finish | None = None, receives: bool = False
) -> Request:
    """Without a Work, it is for a call that has nothing left to do."""
    request = object.__new__(Request)
    request._active = work, context, finish, receives
    return request


def ended(context: Context, finish: Finish, result: Any = None) -> Request:
    return started(context, _Ended(result), finish)


def persistent(start: Callable[[], Request]) -> Prequest:
    request = Prequest()
    request._start = start
    return request


def replay(outcome: tuple[Any, Status], status: Status | None) -> Any:
    if status is not None:
        status.__setstate__(outcome[1].__getstate__())
    return outcome[0]


def _enough(statuses: Any, count: int) -> list[Status | None]:
    """A Status or None for each of `count` requests. A list that is too short grows."""
    if isinstance(statuses, list):
        statuses += [Status() for _ in range(count - len(statuses))]
    given = list(statuses or ())[:count]
    return given + [None] * (count - len(given))


def _are_ready(requests: Sequence[Request]) -> bool:
    if all(map(Request._is_ready, requests)):
        return True
    os.sched_yield()  # The program may be polling in a loop, on the core of the rank it waits for.
    return False


def _ready(requests: Sequence[Request]) -> list[int] | None:
    """The indices of the active requests that are ready, or None if none is active."""
    active = [index for index, request in enumerate(requests) if request._active is not None]
    ready = [index for index in active if requests[index]._is_ready()]
    if not ready:
        os.sched_yield()
    return ready if active else None


def _await_some(requests: Sequence[Request]) -> list[int] | None:
    sleeps_at = time.monotonic() + _POLLING
    while (ready := _ready(requests)) == []:
        if time.monotonic() < sleeps_at:
            continue
        works = {index: each._active[0] for index, each in enumerate(requests) if each._active}
        if not (living := [work for work in works.values() if isinstance(work, Work)]):
            return list(works)  # Nothing can come any more, and waiting for them says why.
        wait_any(living)
    return ready


def _complete(
    requests: Sequence[Request], indices: list[int] | None, statuses: Any
) -> tuple[list[int] | None, list[Any] | None]:
    if indices is None:
        return None, None
    return indices, Request.waitall([requests[index] for index in indices], statuses)
