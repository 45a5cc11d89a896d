"""The ProcessGroup that torch.distributed calls. Its methods' names are torch's."""

from __future__ import annotations

import datetime
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from coterie import _native
from coterie._group import Group
from coterie.torch._backend import buckets, moves, reductions
from coterie.torch._backend.arguments import UNSET, as_given, one, options_from, row, several
from coterie.torch._backend.call import Tensor, TorchCall
from coterie.torch._backend.fast_path import all_reduce_at_once, blocking_op
from coterie.torch._backend.sequencer import LINGER, Sequencer
from coterie.torch._backend.work import FINISHED, MessageWork, Work, hide_from_compiler

_ALL_REDUCE = c10d.AllreduceOptions


def _collective(
    prepare: Callable[..., TorchCall],
    kind: Any,
    *unpackers: Callable[[Any], Any],
    short_form: str = "",
) -> Callable[..., Any]:
    """A method that takes an argument for each of `unpackers`, and then options of this `kind`.

    Instead of options, torch allows the arguments that `short_form` names, and `timeout`.
    """
    count, names = len(unpackers), [*short_form.split(), "timeout"]

    def method(self: ProcessGroup, *given: Any, **named: Any) -> Any:
        sequencer = self._sequencer
        queues = sequencer.holds_up_caller()
        try:
            options: Any = named.get("opts") if len(given) <= count else given[count]
            if type(options) is not kind:
                options = options_from(kind, dict(zip(names, given[count:], strict=False)) | named)
            if count == 1:  # The commonest case, without a loop.
                call = prepare(self.group, options, unpackers[0](given[0]))
            else:
                arguments = [unpack(given[i]) for i, unpack in enumerate(unpackers)]
                call = prepare(self.group, options, *arguments)
            limit, blocking = options.timeout, not options.asyncOp
            timeout = self._timeout if limit == UNSET else limit.total_seconds()
            if blocking and queues:
                sequencer.drain()
        except BaseException as error:
            self._refuse(prepare.__name__, error)
            raise
        try:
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
        except BaseException as error:
            self.group._break_if_interrupted(prepare.__name__, error)
            raise
        return work

    return method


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
            x, code = tensors[0], blocking_op(opts)
            op = None if code is None else reductions.plain_op(code, x.dtype)
            if op is not None and not self._sequencer.tasks:
                result = all_reduce_at_once(self.group, x, op, out=x, timeout=self._timeout)
                if result is not None:
                    return FINISHED
            elif opts.asyncOp:
                buckets.share(self.group, x, sys._getframe().f_back)
        return self._allreduce(tensors, opts, *others, **named)

    _allreduce = _collective(reductions.all_reduce, _ALL_REDUCE, one, short_form="op")
    allreduce_coalesced = _collective(
        reductions.all_reduce_coalesced, c10d.AllreduceCoalescedOptions, several
    )
    reduce = _collective(reductions.reduce, c10d.ReduceOptions, one, short_form="root op")
    reduce_scatter = _collective(
        reductions.reduce_scatter, c10d.ReduceScatterOptions, one, row, short_form="op"
    )
    reduce_scatter_single = _collective(
        reductions.reduce_scatter_singles, c10d.ReduceScatterOptions, several, several
    )
    barrier = _collective(moves.barrier, c10d.BarrierOptions)
    broadcast = _collective(moves.broadcast, c10d.BroadcastOptions, one, short_form="root")
    allgather = _collective(moves.all_gather, c10d.AllgatherOptions, row, one)
    allgather_coalesced = _collective(
        moves.all_gather_coalesced, c10d.AllgatherOptions, as_given, several
    )
    all_gather_single = _collective(
        moves.all_gather_singles, c10d.AllgatherOptions, several, several
    )
    gather = _collective(moves.gather, c10d.GatherOptions, row, one, short_form="root")
    scatter = _collective(moves.scatter, c10d.ScatterOptions, one, row, short_form="root")
    alltoall = _collective(moves.all_to_all, c10d.AllToAllOptions, several, several)
    all_to_all_single = _collective(
        moves.all_to_all_single, c10d.AllToAllOptions, one, one, as_given, as_given
    )

    # With the names that earlier releases use.
    reduce_scatter_single_coalesced = reduce_scatter_single
    reduce_scatter_tensor_coalesced = _reduce_scatter_base = reduce_scatter_single
    all_gather_single_coalesced = all_gather_single
    allgather_into_tensor_coalesced = _allgather_base = all_gather_single
    alltoall_base = all_to_all_single

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> MessageWork:
        call = moves.send(self.group, one(tensors), dstRank, tag)
        return MessageWork(call, self._timeout, self.group.rank)

    def recv(self, tensors: list[Tensor], srcRank: int | None, tag: int) -> MessageWork:
        call = moves.recv(self.group, one(tensors), srcRank, tag)
        return MessageWork(call, self._timeout, srcRank)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> MessageWork:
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
        return "coterie"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _refuse(self, name: str, error: BaseException) -> None:
        if self._sequencer.holds_up_caller():
            self._sequencer.add(lambda: self.group._refuse_for(name, error))
        else:
            self.group._refuse_for(name, error)
