"""The start and the end of MPI: joining the job, COMM_WORLD and COMM_SELF, and Finalize."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import Any

from coterie import _world
from coterie._bootstrap import children
from coterie._errors import CoterieError
from coterie._group import Group
from coterie._runtime import ending
from coterie._system import settings
from coterie._work import Work, wait_any
from coterie.mpi import _constants as c
from coterie.mpi import _context
from coterie.mpi._comm import Intracomm
from coterie.mpi._context import Context
from coterie.mpi._errhandlers import ERRORS_ARE_FATAL, ERRORS_RETURN
from coterie.mpi._errors import MpiError, has_finished, translated
from coterie.mpi._handles import predefine
from coterie.mpi._options import rc
from coterie.mpi._pickle import SignedPickle, pickle

served: dict[object, list[int]] = {}
"""For each open window, the ranks that may use it until they have finished."""


class _Job:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_initialized = self.is_finalized = False
        self.main_thread = threading.main_thread()
        # A rank that has finished closes `farewell`, or says so there. Finalize meets in `last`.
        self.farewell: Group | None = None
        self.last: Group | None = None


_job = _Job()


class _Unjoined(Context):
    """Becomes a Context at its first use."""

    __slots__ = ()

    def __init__(self, name: str) -> None:
        self.name, self.is_predefined = name, True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        _join()
        return object.__getattribute__(self, name)


COMM_WORLD = predefine("COMM_WORLD", Intracomm._of(_Unjoined("MPI_COMM_WORLD")))
COMM_SELF = predefine("COMM_SELF", Intracomm._of(_Unjoined("MPI_COMM_SELF")))


def _the_world() -> Group:
    try:
        return _world.init(timeout=settings.default_timeout("inf"))
    except ValueError:  # It exists already. If the error is another, this raises it again.
        return _world.init()


def _join() -> None:
    """MPI has subgroups of its own, so the program may use the world beside it."""
    with _job.lock:
        if not isinstance(COMM_WORLD._state, _Unjoined):
            return
        if _job.is_finalized:
            raise MpiError(c.ERR_OTHER, "MPI has been finalized")
        world, timeout = _the_world(), settings.default_timeout("inf")
        everyone, key = range(world.size), world._directory.signing_key
        is_one_host = world.local_size == world.size
        eager = _context.EAGER_ON_A_HOST if is_one_host else _context.EAGER_BETWEEN_HOSTS
        handler = (ERRORS_RETURN if rc.errors == "exception" else ERRORS_ARE_FATAL)._state
        _job.farewell = world.subgroup(everyone, name="the end of MPI", timeout=timeout)
        _job.last = world.subgroup(everyone, name="MPI_Finalize", timeout=timeout)
        for context, ranks in ((COMM_SELF._state, [world.rank]), (COMM_WORLD._state, everyone)):
            group = world.subgroup(ranks, name=context.name, timeout=timeout)
            Context.__init__(context, group, eager, SignedPickle(key) if key else pickle, handler)
            context.__class__ = Context
        _job.is_initialized = True
        ending.last_calls.append(_finish)


def start_at_import() -> None:
    """Join now, unless this process may be meant for a world that it doesn't know of yet."""
    rc._read_environment()
    if not rc.initialize:
        return
    _job.is_initialized, _job.main_thread = True, threading.current_thread()
    try:
        children.refuse_if_importing()
    except CoterieError:
        return
    is_loading = getattr(sys.modules.get("coterie._launch.worker"), "loading", False)
    if not is_loading and _the_world().size > 1:
        _join()


def Init_thread(required: int = c.THREAD_MULTIPLE) -> int:
    if _job.is_initialized:
        raise MpiError(c.ERR_OTHER, "MPI has been initialized already")
    _job.main_thread = threading.current_thread()
    _join()
    return c.THREAD_MULTIPLE


def Init() -> None:
    Init_thread()


def Is_initialized() -> bool:
    return _job.is_initialized


def Is_finalized() -> bool:
    return _job.is_finalized


def Query_thread() -> int:
    return c.THREAD_MULTIPLE


def Is_thread_main() -> bool:
    return threading.current_thread() is _job.main_thread


def Finalize() -> None:
    """Return once every rank has finished with MPI. Coterie's own groups stay open."""
    if _job.is_finalized:
        raise MpiError(c.ERR_OTHER, "MPI has been finalized already")
    _join()
    _finish()
    assert _job.last is not None
    try:
        with _job.last as last:
            last.barrier()
    except CoterieError as error:
        if not has_finished(error):
            raise translated(error) from error


def _finish() -> None:
    """Leave all communicators, so that a call which still needs this rank raises.

    Then stay for the ranks that may yet take a send from here or use a window, as MPI would.
    """
    if _job.is_finalized or _job.farewell is None:
        return
    COMM_SELF._delete_attributes()
    _job.is_finalized = True
    sends = [(work, rank) for each, rank in _context.sends.copy().items() if (work := each())]
    for each in _context.contexts.copy():
        if (context := each()) is not None:
            context.release()
    with contextlib.suppress(CoterieError), _job.farewell as farewell:
        sends = [(work, rank) for work, rank in sends if not work.done()]
        if sends or served:
            _linger(farewell, sends)


def _linger(farewell: Group, sends: list[tuple[Work, int]]) -> None:
    finished: dict[int, Work] = {}
    for place, rank in enumerate(farewell.ranks):
        with contextlib.suppress(CoterieError):  # It has gone.
            farewell.send(b"", place)
        finished[rank] = farewell.recv(place, async_op=True)
    while sends:
        work, rank = sends.pop()
        wait_any([work, finished[rank]])
    awaited = {rank for ranks in served.values() for rank in ranks}
    for rank, work in finished.items():
        if rank in awaited or not work.cancel():
            with contextlib.suppress(CoterieError):
                work.wait()
