"""The standard pickler, with a way out for what it can't pickle or would pickle wrongly."""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Callable, Collection
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    from coterie._pickling.sending import Reducer

BufferCallback = Callable[[pickle.PickleBuffer], Any]


def dumps(
    value: object,
    *,
    buffer_callback: BufferCallback | None = None,
    complete: bool = False,
    known: Collection[str] = (),
) -> bytes:
    """`value` as a pickle. Raises whatever pickling raises."""
    file = io.BytesIO()
    Pickler(file, buffer_callback=buffer_callback, complete=complete, known=known).dump(value)
    return file.getvalue()


class Pickler(pickle.Pickler):
    """Writes to `file` what `dumps` returns. Between independent values, call `clear_memo`.

    `sent` has the definitions that were pickled, by token. Its keys are for `known=` on the way
    back, for as long as it is kept: it keeps the definitions alive.

    A subclass may override `reducer_override`, and ends it by calling this one. Unless `complete`,
    it doesn't see what is only inside the copies of definitions, since those are pickled apart.
    """

    # Defaults in the class, since a small value takes less time to pickle than these to set.
    _reducer: Reducer | None = None
    _ordinary: Collection[type] = ()

    def __init__(
        self,
        file: IO[bytes],
        *,
        buffer_callback: BufferCallback | None = None,
        complete: bool = False,
        known: Collection[str] = (),
    ) -> None:
        super().__init__(file, 5, buffer_callback=buffer_callback)
        self._complete = complete
        self._known = known

    @property
    def sent(self) -> dict[str, Any]:
        return self._reducer.sent if self._reducer else {}

    def clear_memo(self) -> None:
        super().clear_memo()
        if self._reducer is not None:
            self._reducer.start_over()

    def reducer_override(self, obj: object) -> Any:
        # The C pickler doesn't call this for numbers, strings and the built-in containers.
        if type(obj) in self._ordinary:
            return NotImplemented
        if self._reducer is None:
            self._reducer = _reducer_class()(self._complete, self._known)
            self._ordinary = self._reducer.ordinary
        return self._reducer.reduce(obj)


@functools.cache
def _reducer_class() -> type[Reducer]:
    # It imports cloudpickle, which takes as long as the rest of Coterie.
    from coterie._pickling.sending import Reducer

    return Reducer
