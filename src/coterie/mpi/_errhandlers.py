"""Error handlers, and the communicators and windows that have one."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from coterie.mpi import _constants as c
from coterie.mpi._errors import MpiError
from coterie.mpi._handles import Handle, Named, Null, predefine
from coterie.mpi._info import Info

Handler = Callable[[Any, MpiError], object]
"""It gets the communicator or window, and the error, which is raised if this returns."""


def abort(errorcode: int, words: str) -> NoReturn:
    """End this process at once. The others' calls raise, and the launcher stops them."""
    for stream, text in ((sys.stdout, ""), (sys.stderr, f"{words}\n")):
        with contextlib.suppress(Exception):
            print(text, end="", file=stream, flush=True)
    os._exit(errorcode % 256 or 1)  # After a status of 0, a launcher would let the job go on.


def _fatal(_: object, error: MpiError) -> NoReturn:
    abort(int(error), f"{error}\nErrors are fatal here, so the job ends.")


class Errhandler(Handle):
    _null = Null("MPI_ERRHANDLER_NULL", c.ERR_ERRHANDLER)

    def Free(self) -> None:
        """Those from Get_errhandler are freed too, though they equal predefined ones."""
        if self._predefined_name() is None or all(self is not each for each in _PREDEFINED):
            self._state = self._null

    free = Free


ERRHANDLER_NULL = predefine("ERRHANDLER_NULL", Errhandler())
ERRORS_RETURN = predefine("ERRORS_RETURN", Errhandler._of(lambda *_: None))
ERRORS_ABORT = predefine("ERRORS_ABORT", Errhandler._of(lambda *both: _fatal(*both)))
ERRORS_ARE_FATAL = predefine("ERRORS_ARE_FATAL", Errhandler._of(_fatal))
_PREDEFINED = ERRORS_RETURN, ERRORS_ABORT, ERRORS_ARE_FATAL


class Communicating(Named):
    """A communicator or a window. Its state has a `handler`."""

    @classmethod
    def Create_errhandler(cls, errhandler_fn: Callable[[Any, int], object]) -> Errhandler:
        return Errhandler._of(lambda state, error: errhandler_fn(cls._of(state), int(error)))

    def Get_errhandler(self) -> Errhandler:
        return Errhandler._of(self._state.handler)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        if not errhandler or not self.Get_errhandler():
            raise MpiError(c.ERR_ARG, "the error handler is null")
        self._state.handler = errhandler._state

    def Call_errhandler(self, errorcode: int) -> None:
        self._state.handler(self._state, MpiError(errorcode))

    def Get_info(self) -> Info:
        """The hints in use, of which there are none."""
        return Info.Create()

    def Set_info(self, info: Info) -> None:
        pass

    info = property(Get_info, Set_info)
