"""Pickles exceptions, whose `__init__` often doesn't take the `args` that pickle calls it with."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Collection
from typing import Any

from coterie._pickling.pickler import dumps


def dump_error(error: BaseException, known: Collection[str] = ()) -> bytes | None:
    """The closest thing to `error` that survives pickling, if anything does."""
    with contextlib.suppress(Exception):
        bare = BareError(type(error), error.args, vars(error))
        for candidate in (error, bare, BareError(type(error), (str(error),), {})):
            with contextlib.suppress(Exception):
                pickled = dumps(candidate, known=known)
                copy = pickle.loads(pickled)
                if type(copy) is type(error) and (
                    candidate is not error or str(copy) == str(error)
                ):
                    return pickled
    return None


class BareError:
    """`BareError(cls, args, attributes)` unpickles as a `cls` whose __init__ is not called."""

    def __init__(self, *parts: object) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _make_error, self._parts


def _make_error(
    cls: type[BaseException], args: tuple[object, ...], state: dict[str, Any]
) -> BaseException:
    error = cls.__new__(cls)
    error.args = args
    vars(error).update(state)
    return error
