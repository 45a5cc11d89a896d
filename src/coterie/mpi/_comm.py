"""The classes of communicators, and how one is made from another."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from coterie._errors import CoterieError
from coterie.mpi import _constants as c
from coterie.mpi import _errors, _grids
from coterie.mpi._buffers import (
    equal_blocks,
    readable_bytes,
    typed_blocks,
    varying_blocks,
    views_of,
)
from coterie.mpi._context import Context
from coterie.mpi._errhandlers import abort
from coterie.mpi._errors import MpiError, refuse_methods, unsupported
from coterie.mpi._grids import Grid
from coterie.mpi._groups import Group
from coterie.mpi._handles import PREDEFINED, predefine
from coterie.mpi._info import INFO_NULL, Info
from coterie.mpi._moves import Reader
from coterie.mpi._objects import Objects
from coterie.mpi._requests import Prequest, Request, persistent, started


class Comm(Objects):
    def __new__(cls, comm: Comm | None = None, *_: object, **__: object) -> Self:
        made = super().__new__(cls, comm)
        if comm and not made._suits_its_class():
            raise TypeError(f"this communicator is no {cls.__name__}")
        return made

    def _suits_its_class(self) -> bool:
        is_missing = isinstance(self, Intercomm | Graphcomm | Distgraphcomm)
        return not is_missing and (self.is_topo or not isinstance(self, Topocomm))

    def Get_rank(self) -> int:
        return self._state.rank

    def Get_size(self) -> int:
        return self._state.size

    def Get_group(self) -> Group:
        return Group._with(self._state.group.ranks)

    def Is_inter(self) -> bool:
        return not self.Is_intra()

    def Is_intra(self) -> bool:
        return self._state.size > 0  # It raises for a null.

    def Get_topology(self) -> int:
        return c.UNDEFINED if self._state.grid is None else c.CART

    rank, size, group = property(Get_rank), property(Get_size), property(Get_group)
    is_inter, is_intra, topology = property(Is_inter), property(Is_intra), property(Get_topology)
    is_topo = property(lambda self: self._state.grid is not None)

    @classmethod
    def Get_parent(cls) -> Intercomm:
        """Null, since no job here was spawned by another."""
        return Intercomm()

    def Compare(self, comm: Comm) -> int:
        members = Comm.Get_group(self).Compare(Comm.Get_group(comm))
        return c.CONGRUENT if members == c.IDENT and self != comm else members

    def _predefined_attributes(self) -> dict[int, Any]:
        return {
            c.TAG_UB: 2**31 - 1,
            c.HOST: c.PROC_NULL,
            c.IO: c.ANY_SOURCE,
            c.WTIME_IS_GLOBAL: False,
            c.LASTUSEDCODE: c.ERR_LASTCODE,
            c.UNIVERSE_SIZE: PREDEFINED["COMM_WORLD"].size,
        }

    def Dup(self, info: Info | None = None) -> Self:
        copy = self._of(self._state.dup())
        copy._state.grid = self._state.grid
        self._copy_attributes(copy)
        return copy

    def Clone(self) -> Self:
        return Comm.Dup(self)

    def Dup_with_info(self, info: Info) -> Self:
        return Comm.Dup(self)

    def Idup(self, info: Info | None = None) -> tuple[Self, Request]:
        return Comm.Dup(self), started(self._state)

    def Idup_with_info(self, info: Info) -> tuple[Self, Request]:
        return Comm.Idup(self)

    def _subset(self, ranks: Sequence[int], name: str | None = None) -> Any:
        """The state of a communicator of some ranks, which is null on the others."""
        context = self._state
        if context.rank not in ranks:
            return self._null
        return context.child(context.group.subgroup(ranks, name=name))

    def Create(self, group: Group) -> Intracomm:
        return Intracomm._of(self._subset(self._ranks_of(group)))

    def _ranks_of(self, group: Group) -> list[int]:
        ranks = group.Translate_ranks(None, Comm.Get_group(self))
        if c.UNDEFINED in ranks:
            raise self._state.error(c.ERR_GROUP, "the group has ranks that the communicator lacks")
        return ranks

    def Split(self, color: int = 0, key: int = 0) -> Intracomm:
        context, made = self._state, object.__new__(Intracomm)
        if color < 0 and color != c.UNDEFINED:
            raise context.error(c.ERR_ARG, f"the color is {color}, and may not be negative")
        try:
            group = context.group.split(None if color < 0 else int(color), int(key))
        except CoterieError as error:
            raise context.failure(error) from error
        made._state = _NULL if group is None else context.child(group)
        return made

    def Split_type(self, split_type: int, key: int = 0, info: Info = INFO_NULL) -> Intracomm:
        if split_type == c.UNDEFINED:
            return Comm.Split(self, c.UNDEFINED)
        if split_type != c.COMM_TYPE_SHARED:
            raise unsupported("MPI.Comm.Split_type by hardware", "use MPI.COMM_TYPE_SHARED")
        return Comm.Split(self, self._state.group.local_group().ranks[0], key)

    def Free(self) -> None:
        """Calls that are under way go on."""
        context = self._state
        if context.is_predefined:
            raise context.error(c.ERR_COMM, f"{context.name} can't be freed")
        if context.attributes:
            self._delete_attributes()
        context.release()
        self._state = _NULL

    Disconnect = Free

    def Abort(self, errorcode: int = 0) -> NoReturn:
        """End the job. This process's exit status is `errorcode`, or 1 for 0."""
        abort(errorcode, f"MPI.Comm.Abort({errorcode}) was called, so the job ends.")

    def Attach_buffer(self, buf: Any) -> None:
        """Buffered sends have memory of their own, so this one is never in use."""
        self._state.attached = buf

    def Detach_buffer(self) -> Any:
        attached, self._state.attached = self._state.attached, None
        return attached

    def Flush_buffer(self) -> None:
        pass

    def Iflush_buffer(self) -> Request:
        return started(self._state)


class Intracomm(Comm):
    def Create_group(self, group: Group, tag: int = 0) -> Intracomm:
        return Intracomm._of(self._subset(self._ranks_of(group), f"tag {tag}" if tag else None))

    def Create_cart(
        self, dims: Sequence[int], periods: Sequence[bool] | None = None, reorder: bool = False
    ) -> Cartcomm:
        """Ranks keep their numbers."""
        grid = Grid.of(dims, periods, self._state.size)
        return Cartcomm._on(self._subset(range(grid.size)), grid)

    def Cart_map(self, dims: Sequence[int], periods: Sequence[bool] | None = None) -> int:
        context = self._state
        is_member = context.rank < Grid.of(dims, periods, context.size).size
        return context.rank if is_member else c.UNDEFINED


def _neighbourly(reader: Reader, gathers: bool, background: bool) -> Callable[..., Any]:
    def call(self: Topocomm, sendbuf: Any, recvbuf: Any) -> Request | None:
        count = len(self.inedges)
        if gathers:
            sent: Sequence[Any] = [readable_bytes(sendbuf)] * count
        else:
            sent = views_of(reader(sendbuf, count, False)) if count else []
        rooms = views_of(reader(recvbuf, count, True)) if count else []
        return _grids.exchange(self._state, sent, rooms, background)

    return call


class Topocomm(Intracomm):
    @property
    def _grid(self) -> Grid:
        grid: Grid | None = self._state.grid
        if grid is None:
            raise MpiError(c.ERR_TOPOLOGY, "this communicator is not from Create_cart")
        return grid

    inedges = outedges = property(lambda self: self._grid.neighbours(self._state.rank))
    inoutedges = property(lambda self: (self.inedges, self.outedges))
    indegree = outdegree = property(lambda self: len(self.inedges))
    degrees = property(lambda self: (self.indegree, self.outdegree))

    Neighbor_allgather = _neighbourly(equal_blocks, True, False)
    Neighbor_allgatherv = _neighbourly(varying_blocks, True, False)
    Neighbor_alltoall = _neighbourly(equal_blocks, False, False)
    Neighbor_alltoallv = _neighbourly(varying_blocks, False, False)
    Neighbor_alltoallw = _neighbourly(typed_blocks, False, False)
    Ineighbor_allgather = _neighbourly(equal_blocks, True, True)
    Ineighbor_allgatherv = _neighbourly(varying_blocks, True, True)
    Ineighbor_alltoall = _neighbourly(equal_blocks, False, True)
    Ineighbor_alltoallv = _neighbourly(varying_blocks, False, True)
    Ineighbor_alltoallw = _neighbourly(typed_blocks, False, True)

    def neighbor_allgather(self, sendobj: Any) -> list[Any]:
        return Topocomm.neighbor_alltoall(self, [sendobj] * self.outdegree)

    def neighbor_alltoall(self, sendobj: Sequence[Any] | None) -> list[Any]:
        """What lies beyond a wall gives None."""
        context, found = self._state, [None] * self.indegree
        objs = found if sendobj is None else list(sendobj)
        if len(objs) != len(found):
            raise ValueError(f"expecting {len(found)} items, and got {len(objs)}")
        going, coming = _grids.routes(context)
        blocks = {
            rank: np.frombuffer(context.pickle.dumps([objs[i] for i in indices]), np.uint8)
            for rank, indices in going.items()
        }
        try:
            arrived = context.group.exchange(blocks, list(coming))
        except CoterieError as error:
            raise context.failure(error) from error
        for rank, indices in coming.items():
            for index, obj in zip(indices, context.pickle.loads(arrived[rank]), strict=True):
                found[index] = obj
        return found


class Cartcomm(Topocomm):
    @classmethod
    def _on(cls, state: Any, grid: Grid) -> Cartcomm:
        if isinstance(state, Context):
            state.grid = grid
        return Cartcomm._of(state)

    def Get_dim(self) -> int:
        return len(self._grid.dims)

    def Get_topo(self) -> tuple[list[int], list[int], list[int]]:
        grid = self._grid
        return list(grid.dims), list(grid.periods), grid.coords(self._state.rank)

    dim = ndim = property(Get_dim)
    topo = property(Get_topo)
    dims = property(lambda self: self.topo[0])
    periods = property(lambda self: self.topo[1])
    coords = property(lambda self: self.topo[2])

    def Get_cart_rank(self, coords: Sequence[int]) -> int:
        if (rank := self._grid.rank(coords)) == c.PROC_NULL:
            raise self._state.error(c.ERR_ARG, f"{coords} is outside a grid of {self.dims}")
        return rank

    def Get_coords(self, rank: int) -> list[int]:
        return self._grid.coords(rank)

    def Shift(self, direction: int, disp: int) -> tuple[int, int]:
        return self._grid.shift(self._state.rank, direction, disp)

    def Sub(self, remain_dims: Sequence[bool]) -> Cartcomm:
        grid, own = self._grid, self.coords
        if len(remain_dims) != len(own):
            raise ValueError(f"expecting {len(own)} items, and got {len(remain_dims)}")
        kept = [axis for axis, remains in enumerate(remain_dims) if remains]
        line = tuple(slice(None) if axis in kept else at for axis, at in enumerate(own))
        ranks = np.arange(grid.size).reshape(grid.dims)[line].ravel().tolist()
        smaller = Grid(*(tuple(each[axis] for axis in kept) for each in grid))
        return Cartcomm._on(self._subset(ranks), smaller)


class Graphcomm(Topocomm):
    """There is none but the null one."""


class Distgraphcomm(Topocomm):
    """There is none but the null one."""


class Intercomm(Comm):
    """There is none but the null one."""


def _persistent_form(start: Callable[..., Request]) -> Callable[..., Prequest]:
    """Ranks may start persistent collectives in different orders, so each has its own group."""
    signature = inspect.signature(start)
    hints = inspect.Parameter("info", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=INFO_NULL)
    signature = signature.replace(parameters=[*signature.parameters.values(), hints])

    def init(self: Comm, *arguments: Any, **options: Any) -> Prequest:
        given = signature.bind(self, *arguments, **options).arguments
        given.pop("info", None)
        given["self"] = own = (Topocomm if self.is_topo else Intracomm)._of(self._state.dup())
        own._state.grid = self._state.grid
        return persistent(functools.partial(start, **given))

    init.__signature__ = signature  # type: ignore[attr-defined]
    return init


_COLLECTIVES = {
    Comm: "Barrier Bcast Gather Gatherv Scatter Scatterv Allgather Allgatherv Alltoall Alltoallv "
    "Alltoallw Reduce Allreduce Reduce_scatter Reduce_scatter_block Scan Exscan",
    Topocomm: "Neighbor_allgather Neighbor_allgatherv Neighbor_alltoall Neighbor_alltoallv "
    "Neighbor_alltoallw",
}
for _class, _names in _COLLECTIVES.items():
    for _name in _names.split():
        setattr(_class, f"{_name}_init", _persistent_form(getattr(_class, f"I{_name.lower()}")))

refuse_methods(Comm, "Join", _errors.FOR_PROCESSES)
refuse_methods(Comm, "Psend_init Precv_init", "send each part on its own")
refuse_methods(
    Comm,
    "Revoke Is_revoked Get_failed Ack_failed Agree Iagree Shrink Ishrink",
    _errors.FOR_RECOVERY,
)
refuse_methods(
    Intracomm, "Spawn Spawn_multiple Accept Connect Create_intercomm", _errors.FOR_PROCESSES
)
refuse_methods(Intracomm, "Create_from_group", "use Create_group")
refuse_methods(
    Intracomm,
    "Create_graph Create_dist_graph Create_dist_graph_adjacent Graph_map",
    _errors.FOR_GRAPHS,
)
refuse_methods(
    Intercomm, "Create_from_groups Get_remote_group Get_remote_size Merge", _errors.FOR_PROCESSES
)

_NULL: Any = Comm._null
COMM_NULL = predefine("COMM_NULL", Comm())
