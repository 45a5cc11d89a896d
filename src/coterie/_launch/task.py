"""What `spawn` sends to its ranks and gets back, whichever engine starts them."""

from __future__ import annotations

import contextlib
import io
import linecache
import marshal
import pickle
from collections.abc import Callable, Sequence
from types import CodeType
from typing import IO, Any

import cloudpickle


class Task:
    """The caller's side: a pickled call, and the means to load its outcome."""

    def __init__(
        self, fn: Callable[..., object], args: Sequence[object], options: dict[str, Any]
    ) -> None:
        self.options = options  # For `coterie.init`.
        self._fn = fn
        self._args = args
        self._classes: list[type] = []

    def dump(self, file: IO[bytes]) -> None:
        """Write what `Call` reads, or raise a TypeError that names what can't be pickled."""
        recorder = Recorder(file, self._classes)
        try:
            # The last two fill while the items before them are pickled.
            recorder.dump((self._fn, self._args, self.options, self._classes, recorder.sources))
        except MemoryError:
            raise
        except Exception as error:
            raise TypeError(
                f"spawn can't pickle {self._unpicklable()}: {error}. "
                "Create such objects inside the function, on each rank."
            ) from error

    def load(self, file: IO[bytes]) -> Any:
        """Read a result or an exception that a `Call` wrote."""
        return _Restorer(file, self._classes).load()

    def _unpicklable(self) -> str:
        for index, argument in enumerate(self._args):
            try:
                cloudpickle.dumps(argument, buffer_callback=lambda _: None)
            except Exception:
                return f"args[{index}], a {type(argument).__qualname__}"
        name = getattr(self._fn, "__qualname__", None) or repr(self._fn)
        return f"the function {name} or something that it uses"


class Call:
    """A rank's side of a `Task`."""

    def __init__(self, pickled: Any) -> None:
        self.fn, self.args, self.options, classes, sources = pickle.loads(pickled)
        linecache.cache.update(sources)
        self._classes: list[type] = classes

    def dump_result(self, result: object, file: IO[bytes]) -> None:
        try:
            _Replacer(file, self._classes).dump(result)
        except MemoryError:
            raise
        except Exception as error:
            raise TypeError(
                f"spawn can't pickle the function's result, a {type(result).__qualname__}: {error}"
            ) from error


def dump_error(error: BaseException, call: Call | None) -> bytes | None:
    """The closest thing to `error` that survives pickling, if anything does."""
    classes = [] if call is None else call._classes
    with contextlib.suppress(Exception):
        # Pickle calls an exception's __init__ with its `args`, which many subclasses don't expect.
        bare = BareError(type(error), error.args, vars(error))
        for candidate in (error, bare, BareError(type(error), (str(error),), {})):
            with contextlib.suppress(Exception):
                file = io.BytesIO()
                _Replacer(file, classes).dump(candidate)
                copy = _Restorer(io.BytesIO(file.getvalue()), classes).load()
                if type(copy) is type(error) and (
                    candidate is not error or str(copy) == str(error)
                ):
                    return file.getvalue()
    return None


class BareError:
    """Unpickles as an exception whose __init__ is not called."""

    def __init__(self, *recipe: object) -> None:
        self._recipe = recipe

    def __reduce__(self) -> tuple[Any, ...]:
        return _make_error, self._recipe


def _make_error(
    cls: type[BaseException], args: tuple[object, ...], state: dict[str, Any]
) -> BaseException:
    error = cls.__new__(cls)
    error.args = args
    vars(error).update(state)
    return error


# A class from a script travels by value. If it came back that way, cloudpickle would overwrite the
# methods of the caller's class with copies that no longer see the script's globals. So classes
# are listed on the way out, and come back as positions in that list.


def _callers_class(index: int) -> type:
    raise pickle.UnpicklingError("only the task that sent this class can load it")


class Recorder(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes], classes: list[type]) -> None:
        super().__init__(file)
        self._classes = classes
        self.sources: dict[str, Any] = {}  # Of notebook cells, which have no file.

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, CodeType):
            # cloudpickle drops the file name, which would leave tracebacks without their source.
            cached: tuple[Any, ...] = linecache.cache.get(obj.co_filename, ())
            if len(cached) > 1 and cached[1] is None:
                self.sources[obj.co_filename] = cached
            return marshal.loads, (marshal.dumps(obj),)
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented:
            self._classes.append(obj)
        return reduced


class _Replacer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes], classes: list[type]) -> None:
        super().__init__(file)
        self._positions = {id(cls): index for index, cls in enumerate(classes)}

    def reducer_override(self, obj: object) -> Any:
        if id(obj) in self._positions:
            return _callers_class, (self._positions[id(obj)],)
        return super().reducer_override(obj)


class _Restorer(pickle.Unpickler):
    def __init__(self, file: IO[bytes], classes: list[type]) -> None:
        super().__init__(file)
        self._classes = classes

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._classes.__getitem__ if found is _callers_class else found
