"""A communicator's collectives on objects. Every rank gets a copy, the sender too."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from coterie._errors import CoterieError
from coterie._runtime.failures import mismatch
from coterie.mpi._context import Context
from coterie.mpi._ops import NAMES, SUM, Binary, Op
from coterie.mpi._pickle import pickle
from coterie.mpi._reductions import Reductions

# A longer pickle goes as an array, which a Group copies less often.
_LONGEST_AS_BYTES = 64 << 10
# A reduction gathers pickles of up to this many bytes in all. Longer ones go from rank to rank.
_MOST_GATHERED = 1 << 20

# What is gathered goes with a label, since these calls are all one to a Group. From its low bits
# up, a label has the form of the value, the call, the op's number and the root.
_AS_IT_IS, _PICKLED, _WITHHELD, _FORM = range(4)
_CALLS = "allgather", "allreduce", "reduce", "scan", "exscan"
_ALLGATHER, _ALLREDUCE, _REDUCE, _SCAN, _EXSCAN = range(0, 20, 4)
_OP, _ROOT = 32, 1024
_NUMBERS = frozenset({int, float, bool})


class Objects(Reductions):
    def bcast(self, obj: Any, root: int = 0) -> Any:
        context = self._state
        data = _dump(obj) if context.is_root(root) else None
        try:
            data = context.group.broadcast_object(data, root=+root)
        except CoterieError as error:
            raise context.failure(error) from error
        return pickle.loads(data)

    def gather(self, sendobj: Any, root: int = 0) -> list[Any] | None:
        context = self._state
        gathers = context.is_root(root)
        found = _call(context, context.group.gather_object, _dump(sendobj), root=+root)
        return [*map(pickle.loads, found)] if gathers else None

    def scatter(self, sendobj: Iterable[Any] | None, root: int = 0) -> Any:
        context = self._state
        given = _dump_each(sendobj, context.size) if context.is_root(root) else None
        return pickle.loads(_call(context, context.group.scatter_object, given, root=+root))

    def alltoall(self, sendobj: Iterable[Any] | None) -> list[Any]:
        context = self._state
        given = _dump_each(sendobj, context.size)
        return [*map(pickle.loads, _call(context, context.group.all_to_all_object, given))]

    def allgather(self, sendobj: Any) -> list[Any]:
        context = self._state
        label = _ALLGATHER + _PICKLED
        try:
            entries = context.group.all_gather_object((label, _dump(sendobj)))
        except CoterieError as error:
            raise context.failure(error) from error
        for theirs, _ in entries:
            if theirs != label:
                _check_labels(context, entries)
        return [pickle.loads(data) for _, data in entries]

    def allreduce(self, sendobj: Any, op: Op = SUM) -> Any:
        return _reduce(self._state, sendobj, op, _ALLREDUCE, self._state.size)

    def reduce(self, sendobj: Any, op: Op = SUM, root: int = 0) -> Any:
        context = self._state
        count = context.size if context.is_root(root) else 0
        return _reduce(context, sendobj, op, _REDUCE + int(root) * _ROOT, count)

    def scan(self, sendobj: Any, op: Op = SUM) -> Any:
        return _reduce(self._state, sendobj, op, _SCAN, self._state.rank + 1)

    def exscan(self, sendobj: Any, op: Op = SUM) -> Any:
        return _reduce(self._state, sendobj, op, _EXSCAN, self._state.rank)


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


def _reduce(context: Context, obj: Any, op: Any, label: int, count: int) -> Any:
    """The reduction over the first `count` ranks, or None for none. `op` may be any function."""
    if isinstance(op, Op):
        function, label = op._state.on_objects, label + op._state.number * _OP
    else:
        function = op
    sent = obj
    if type(obj) not in _NUMBERS:
        pickled = _dump(obj)
        is_long = context.size > 2 and len(pickled) * context.size > _MOST_GATHERED
        label, sent = (label + _WITHHELD, None) if is_long else (label + _PICKLED, pickled)
    try:
        entries = context.group.all_gather_object((label, sent))
    except CoterieError as error:
        raise context.failure(error) from error
    values = [value for theirs, value in entries if theirs == label]
    if label & _FORM or len(values) < context.size:
        _check_labels(context, entries)
        if any(theirs & _FORM == _WITHHELD for theirs, _ in entries):
            own = obj if label & _FORM == _AS_IT_IS else pickle.loads(pickled)
            return _call(context, _reduce_by_messages, context, own, function, label)
        values = [
            pickle.loads(each) if theirs & _FORM else each for theirs, each in entries[:count]
        ]
    return functools.reduce(function, values[:count]) if count else None


def _check_labels(context: Context, entries: list[tuple[int, Any]]) -> None:
    if len({label & ~_FORM for label, _ in entries}) == 1:
        return
    calls = {}
    for rank, (label, _) in enumerate(entries):
        call = label % _OP & ~_FORM
        op = "" if call == _ALLGATHER else f"op={NAMES[label % _ROOT // _OP]}"
        root = f", root={label // _ROOT}" if call == _REDUCE else ""
        calls[rank] = f"{_CALLS[call // 4]}({op}{root})"
    error = mismatch(f"a call of {context.name or 'a communicator'}", calls)
    raise context.failure(error) from error


def _reduce_by_messages(context: Context, total: Any, function: Binary, label: int) -> Any:
    """No rank holds more than two values at a time. A scan is a chain, and the others a tree."""
    group, rank, call = context.private, context.rank, label % _OP & ~_FORM

    def send(value: Any, dest: int) -> None:
        group.send_object(_dump(value), dest)

    def receive(source: int) -> Any:
        return pickle.loads(group.recv_object(source))

    if call in (_SCAN, _EXSCAN):
        data = group.recv_object(rank - 1) if rank else None
        total = function(pickle.loads(data), total) if rank else total
        if rank + 1 < context.size:
            send(total, rank + 1)
        return total if call == _SCAN else pickle.loads(data) if rank else None
    step = 1
    while rank % (2 * step) == 0 and step < context.size:
        if rank + step < context.size:
            total = function(total, receive(rank + step))
        step *= 2
    if rank:
        send(total, rank - step)
    if call == _ALLREDUCE:
        return pickle.loads(group.broadcast_object(None if rank else _dump(total)))
    root = label // _ROOT
    if rank == 0 and root:
        send(total, root)
    return None if rank != root else receive(0) if root else total
