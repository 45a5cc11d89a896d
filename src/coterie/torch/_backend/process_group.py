"""The ProcessGroup that torch.distributed calls. Its methods' names are torch's."""

from __future__ import annotations

import contextlib
import datetime
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from coterie import _native
from coterie._group import Group
from coterie._torch_entry import NAME
from coterie.torch._backend import buckets, moves, reductions
from coterie.torch._backend.call import Call, Tensor
from coterie.torch._backend.reductions import all_reduce_at_once
from coterie.torch._backend.sequencer import LINGER, Sequencer
from coterie.torch._backend.work import FINISHED, Message, Work, hide_from_compiler

_ALL_REDUCE = c10d.AllreduceOptions
_UNSET = _ALL_REDUCE().timeout
_FIELDS = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}


def _collective(
    prepare: Callable[..., Call], kind: Any, shapes: str, short_form: str = ""
) -> Callable[..., Any]:
    """A method that takes the arguments in `shapes`, and then options of the given `kind`.

    In `shapes`, "t" is a tensor, which may come in a list of one; "r" is a row of them, which may
    too; "l" is a list, or one tensor that stands for it; and "-" is anything else. Instead of
    options, torch allows the arguments in `short_form`, and `timeout`.
    """
    count, names = len(shapes), [*short_form.split(), "timeout"]
    unpackers = [{"t": _tensor, "r": _row, "l": _list, "-": _itself}[each] for each in shapes]

    def method(self: ProcessGroup, *given: Any, **named: Any) -> Any:
        sequencer = self._sequencer
        queues = sequencer.holds_up_caller()
        try:
            options: Any = named.get("opts") if len(given) <= count else given[count]
            if type(options) is not kind:
                options = _options(kind, dict(zip(names, given[count:], strict=False)) | named)
            if count == 1:  # The commonest, spared a loop.
                call = prepare(self.group, options, unpackers[0](given[0]))
            else:
                arguments = [unpack(given[i]) for i, unpack in enumerate(unpackers)]
                call = prepare(self.group, options, *arguments)
            limit, blocking = options.timeout, not options.asyncOp
            timeout = self._timeout if limit == _UNSET else limit.total_seconds()
            if blocking and queues:
                sequencer.drain()
        except BaseException as error:
            self._refuse(error)
            raise
        if blocking:
            call.run(timeout)
            return FINISHED
        work = Work(call, timeout, sequencer)
        if queues:
            work.start_in_turn()
        else:
            work.start()
        if call.endings:
            work.finish_unasked()
        return work

    return method


def _options(kind: type, arguments: dict[str, Any]) -> Any:
    options = kind()
    for name, value in arguments.items():
        if value is not None:
            if name not in _FIELDS:
                raise TypeError(f"{name}={value!r} is not an argument of this call")
            setattr(options, _FIELDS[name], value)
    return options


def _tensor(given: Any) -> Tensor:
    if not isinstance(given, list | tuple):
        return given
    if len(given) != 1:
        raise ValueError(f"this call takes one tensor from each rank, not {len(given)}")
    return given[0]


def _row(given: Any) -> list[Tensor]:
    return list(_tensor(given) if given and isinstance(given[0], list | tuple) else given)


def _list(given: Any) -> list[Tensor]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _itself(given: Any) -> Any:
    return given


def a_collective(group: Group, error: BaseException) -> NoReturn:
    """The other ranks' MismatchError has this function's name."""
    raise ValueError(f"{error} ({type(error).__name__})")


_refusal = _native.method(a_collective, True, None)


@hide_from_compiler
class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, group: Group, store: Any, timeout: float) -> None:
        super().__init__(group.rank, group.size)
        self.group = group
        self._store = store
        self._timeout = timeout
        self._sequencer = Sequencer()
        self._name = self._description = ""

    def allreduce(self, tensors: Any, opts: Any = None, *others: Any, **named: Any) -> Any:
        if type(opts) is _ALL_REDUCE and type(tensors) is list and len(tensors) == 1:
            x = tensors[0]
            if opts.asyncOp:
                buckets.share(self.group, x, sys._getframe().f_back)
            elif not self._sequencer.jobs and opts.timeout == _UNSET:
                code = hash(opts.reduceOp)
                if (
                    all_reduce_at_once(self.group, x, code, out=x, timeout=self._timeout)
                    is not None
                ):
                    return FINISHED
        return self._allreduce(tensors, opts, *others, **named)

    _allreduce = _collective(reductions.all_reduce, _ALL_REDUCE, "t", "op")
    allreduce_coalesced = _collective(
        reductions.all_reduce_coalesced, c10d.AllreduceCoalescedOptions, "l"
    )
    reduce = _collective(reductions.reduce, c10d.ReduceOptions, "t", "root op")
    reduce_scatter = _collective(reductions.reduce_scatter, c10d.ReduceScatterOptions, "tr", "op")
    reduce_scatter_single = _collective(
        reductions.reduce_scatter_singles, c10d.ReduceScatterOptions, "ll"
    )
    barrier = _collective(moves.barrier, c10d.BarrierOptions, "")
    broadcast = _collective(moves.broadcast, c10d.BroadcastOptions, "t", "root")
    allgather = _collective(moves.all_gather, c10d.AllgatherOptions, "rt")
    allgather_coalesced = _collective(moves.all_gather_coalesced, c10d.AllgatherOptions, "-l")
    all_gather_single = _collective(moves.all_gather_singles, c10d.AllgatherOptions, "ll")
    gather = _collective(moves.gather, c10d.GatherOptions, "rt", "root")
    scatter = _collective(moves.scatter, c10d.ScatterOptions, "tr", "root")
    alltoall = _collective(moves.all_to_all, c10d.AllToAllOptions, "ll")
    all_to_all_single = _collective(moves.all_to_all_single, c10d.AllToAllOptions, "tt--")

    # With the names that earlier releases use.
    reduce_scatter_single_coalesced = reduce_scatter_single
    reduce_scatter_tensor_coalesced = _reduce_scatter_base = reduce_scatter_single
    all_gather_single_coalesced = all_gather_single
    allgather_into_tensor_coalesced = _allgather_base = all_gather_single
    alltoall_base = all_to_all_single

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Message:
        call = moves.send(self.group, _tensor(tensors), dstRank, tag)
        return Message(call, self._timeout, self.group.rank)

    def recv(self, tensors: list[Tensor], srcRank: int | None, tag: int) -> Message:
        call = moves.recv(self.group, _tensor(tensors), srcRank, tag)
        return Message(call, self._timeout, srcRank)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Message:
        return self.recv(tensors, None, tag)

    def shutdown(self) -> None:
        self._sequencer.drain(time.monotonic() + LINGER)
        self.group.close()

    def abort(self) -> None:
        self.group.abort("its process group was aborted")
        self.group.close()

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        _native.check_timeout(timeout.total_seconds())
        self._timeout = timeout.total_seconds()

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device("cpu")] + [torch.device("cuda")] * torch.cuda.is_available()

    # torch's C++ asks a backend for these, and this group has none under it.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _refuse(self, error: BaseException) -> None:
        """Use up the call's place in the order, or this rank's next would be taken for it."""

        def refuse() -> None:
            with contextlib.suppress(Exception):
                _refusal(self.group, error)

        if self._sequencer.holds_up_caller():
            self._sequencer.add(refuse)
        else:
            refuse()
