"""What `spawn` sends to its ranks and gets back, whichever engine starts them."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import IO, Any

from coterie import _pickling


class Task:
    """The caller's side: a pickled call, and the means to load its outcome."""

    def __init__(
        self, fn: Callable[..., object], args: Sequence[object], options: dict[str, Any]
    ) -> None:
        self.options = options  # For `coterie.init`.
        self._fn = fn
        self._args = args
        self._sent: dict[str, Any] = {}  # Alive for as long as results may refer to them.

    def dump(self, file: IO[bytes]) -> None:
        """Write what `LoadedTask` reads, or raise a TypeError that names what can't be pickled."""
        pickler = _pickling.Pickler(file, complete=True)
        try:
            pickler.dump((self._fn, self._args, self.options))
        except MemoryError:
            raise
        except Exception as error:
            raise TypeError(
                f"spawn can't pickle {self._unpicklable()}: {error}. "
                "Create such objects inside the function, on each rank."
            ) from error
        self._sent = pickler.sent
        pickle.dump(frozenset(self._sent), file)

    def _unpicklable(self) -> str:
        for index, argument in enumerate(self._args):
            try:
                _pickling.dumps(argument, buffer_callback=lambda _: None, complete=True)
            except Exception:
                return f"args[{index}], a {type(argument).__qualname__}"
        name = getattr(self._fn, "__qualname__", None) or repr(self._fn)
        return f"the function {name} or something that it uses"


class LoadedTask:
    """A rank's side of a `Task`."""

    def __init__(self, file: Any) -> None:
        self.fn, self.args, self.options = pickle.load(file)
        self.known: frozenset[str] = pickle.load(file)  # The definitions that the caller has.

    def dump_result(self, result: object, file: IO[bytes]) -> None:
        try:
            _pickling.Pickler(file, complete=True, known=self.known).dump(result)
        except MemoryError:
            raise
        except Exception as error:
            raise TypeError(
                f"spawn can't pickle the function's result, a {type(result).__qualname__}: {error}"
            ) from error


def dump_error(error: BaseException, call: LoadedTask | None) -> bytes | None:
    return _pickling.dump_error(error, () if call is None else call.known)
