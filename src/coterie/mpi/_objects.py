"""A communicator's collectives on objects. Every rank gets a copy, the sender too."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from coterie._arrays.inputs import NDArray
from coterie._errors import CoterieError
from coterie._runtime.failures import mismatch
from coterie.mpi._context import Context, shortcut
from coterie.mpi._ops import NAMES, SUM, Binary, Op
from coterie.mpi._pickle import pickle
from coterie.mpi._reductions import Reductions

# A longer pickle goes as an array, which a Group copies less often.
_LONGEST_AS_BYTES = 64 << 10
# A reduction gathers pickles of up to this many bytes in all. Longer ones go from rank to rank.
_MOST_GATHERED = 1 << 20

# A reduction first gathers a header from each rank, which is a label and a value. From its low end
# up, the label has the value's form, the call, the op's number and the root. Here the form is 0,
# and the value is the length of a pickle. With the shortcut's other forms it is the number itself,
# and if all ranks have passed such numbers, no more is sent.
_CALLS = "allreduce", "reduce", "scan", "exscan"
_FORMS, _OPS = 8, 32


class _Label(NamedTuple):
    call: str
    op: int = 0
    root: int = 0

    @classmethod
    def read(cls, number: int) -> _Label:
        rest, call = divmod(number // _FORMS, len(_CALLS))
        return cls(_CALLS[call], rest % _OPS, rest // _OPS)

    def __int__(self) -> int:
        return ((self.root * _OPS + self.op) * len(_CALLS) + _CALLS.index(self.call)) * _FORMS

    def __str__(self) -> str:
        root = f", root={self.root}" if self.call == "reduce" else ""
        return f"{self.call}(op={NAMES[self.op]}{root})"


class Objects(Reductions):
    def bcast(self, obj: Any, root: int = 0) -> Any:
        context = self._state
        data = _dump(obj) if context.is_root(root) else None
        try:
            data = context.group.broadcast_object(data, root=int(root))
        except CoterieError as error:
            raise context.failure(error) from error
        return pickle.loads(data)

    def gather(self, sendobj: Any, root: int = 0) -> list[Any] | None:
        context = self._state
        gathers = context.is_root(root)
        found = _call(context, context.group.gather_object, _dump(sendobj), root=int(root))
        return [*map(pickle.loads, found)] if gathers else None

    def scatter(self, sendobj: Iterable[Any] | None, root: int = 0) -> Any:
        context = self._state
        given = _dump_each(sendobj, context.size) if context.is_root(root) else None
        return pickle.loads(_call(context, context.group.scatter_object, given, root=int(root)))

    def alltoall(self, sendobj: Iterable[Any] | None) -> list[Any]:
        context = self._state
        given = _dump_each(sendobj, context.size)
        return [*map(pickle.loads, _call(context, context.group.all_to_all_object, given))]

    def allgather(self, sendobj: Any) -> list[Any]:
        context = self._state
        try:
            found = context.group.all_gather_object(_dump(sendobj))
        except CoterieError as error:
            raise context.failure(error) from error
        return [*map(pickle.loads, found)]

    @shortcut
    def allreduce(self, sendobj: Any, op: Op = SUM) -> Any:
        return _reduce(self._state, "allreduce", sendobj, op)

    @shortcut
    def reduce(self, sendobj: Any, op: Op = SUM, root: int = 0) -> Any:
        self._state.is_root(root)
        return _reduce(self._state, "reduce", sendobj, op, int(root))

    @shortcut
    def scan(self, sendobj: Any, op: Op = SUM) -> Any:
        return _reduce(self._state, "scan", sendobj, op)

    @shortcut
    def exscan(self, sendobj: Any, op: Op = SUM) -> Any:
        return _reduce(self._state, "exscan", sendobj, op)


def _call(context: Context, method: Any, *arguments: Any, **options: Any) -> Any:
    try:
        return method(*arguments, **options)
    except CoterieError as error:
        raise context.failure(error) from error


def _dump(obj: Any) -> Any:
    data = pickle.dumps(obj)
    return data if len(data) <= _LONGEST_AS_BYTES else np.frombuffer(data, np.uint8)


def _dump_each(objs: Iterable[Any] | None, size: int) -> list[Any]:
    dumped = [*map(_dump, [None] * size if objs is None else objs)]
    if len(dumped) != size:
        raise ValueError(f"expecting {size} items, one for each rank, and got {len(dumped)}")
    return dumped


def _reduce(context: Context, call: str, obj: Any, op: Any, root: int = 0) -> Any:
    """`op` may be any function."""
    function, number = (op._state.on_objects, op._state.number) if isinstance(op, Op) else (op, 0)
    data = _dump(obj)
    header = np.array([int(_Label(call, number, root)), len(data)], np.int64)
    headers = _call(context, context.group.all_gather, header)
    return reduce_pickles(context, headers, obj, function, data)


def reduce_pickles(
    context: Context, headers: NDArray, obj: Any, function: Binary, data: Any = None
) -> Any:
    """The rest of a reduction, once the headers have come. `data` is the pickle of `obj`."""
    words, group, rank = headers.tolist(), context.group, context.rank
    labels, values = words[::2], words[1::2]
    if min(labels) // _FORMS != max(labels) // _FORMS:
        calls = {rank: str(_Label.read(label)) for rank, label in enumerate(labels)}
        error = mismatch(f"a reduction in {context.name or 'a communicator'}", calls)
        raise context.failure(error) from error
    label, data = _Label.read(labels[0]), _dump(obj) if data is None else data
    length = sum(value for each, value in zip(labels, values, strict=True) if each % _FORMS == 0)
    if length > _MOST_GATHERED and context.size > 2:
        return _call(context, _reduce_by_messages, context, pickle.loads(data), function, label)
    if label.call == "reduce":
        found = _call(context, group.gather_object, data, root=label.root)
    else:
        count = {"scan": rank + 1, "exscan": rank}.get(label.call)
        found = _call(context, group.all_gather_object, data)[:count]
    return functools.reduce(function, map(pickle.loads, found)) if found else None


def _reduce_by_messages(context: Context, total: Any, function: Binary, label: _Label) -> Any:
    """No rank holds more than two values at a time. A scan is a chain, and the others a tree."""
    group, rank, call, root = context.private, context.rank, label.call, label.root

    def send(value: Any, dest: int) -> None:
        group.send_object(_dump(value), dest)

    def receive(source: int) -> Any:
        return pickle.loads(group.recv_object(source))

    if call in ("scan", "exscan"):
        data = group.recv_object(rank - 1) if rank else None
        total = function(pickle.loads(data), total) if rank else total
        if rank + 1 < context.size:
            send(total, rank + 1)
        return total if call == "scan" else pickle.loads(data) if rank else None
    step = 1
    while rank % (2 * step) == 0 and step < context.size:
        if rank + step < context.size:
            total = function(total, receive(rank + step))
        step *= 2
    if rank:
        send(total, rank - step)
    if call == "allreduce":
        return pickle.loads(group.broadcast_object(None if rank else _dump(total)))
    if rank == 0 and root:
        send(total, root)
    return None if rank != root else receive(0) if root else total
