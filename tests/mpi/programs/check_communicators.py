import copy
import importlib.metadata
import inspect
import pickle
import threading

import mpi4py
import numpy as np
from common import MPI, after, before, comm, raises, rank, same, size
from mpi4py import run
from mpi4py.util import dtlib, pkl5


def check_what_libraries_ask_at_import():
    assert mpi4py.__version__ == importlib.metadata.version("mpi4py") and mpi4py.rc.initialize
    assert MPI.Is_initialized() and not MPI.Is_finalized() and MPI.Is_thread_main()
    assert MPI.Query_thread() == MPI.THREAD_MULTIPLE and MPI.Get_version() >= (3, 1)
    assert MPI.Wtime() <= MPI.Wtime() and 0 < MPI.Wtick() < 0.01 and MPI.Get_processor_name()
    assert isinstance(comm, MPI.Intracomm) and isinstance(MPI.COMM_NULL, MPI.Comm)
    assert MPI.Comm.Get_parent() == MPI.COMM_NULL and comm.Get_attr(MPI.TAG_UB) >= 32767
    assert MPI._typedict["d"] is MPI.DOUBLE and MPI.Datatype.fromcode("f").Get_size() == 4
    assert dtlib.to_numpy_dtype(dtlib.from_numpy_dtype("c8")) == np.complex64
    assert pkl5.Intracomm(comm).bcast(rank, 2) == 2
    for handle in (comm, MPI.COMM_NULL, MPI.SUM, MPI.INT, MPI.IN_PLACE):
        assert pickle.loads(pickle.dumps(handle)) is copy.deepcopy(handle) is handle
    info = MPI.Info.Create({"key": "value"})
    assert dict(info) == {"key": "value"} and not MPI.INFO_NULL
    info.Free()


def first(left, right, datatype):
    return left


def check_made_ops_and_datatypes_are_pickled():
    op, vector = comm.bcast((MPI.Op.Create(first), MPI.INT.Create_vector(2, 1, 3)))
    assert comm.allreduce(rank + 1, op) == 1 and (vector.size, vector.extent) == (8, 16)
    assert "Allreduce" in dict(inspect.getmembers(comm)) and callable(run.set_abort_status)


def check_a_window_is_a_buffer():
    win = MPI.Win.Allocate(8, comm=comm)
    np.frombuffer(win, "d")[0] = 1.5
    assert np.frombuffer(win.tomemory(), "d")[0] == 1.5
    win.Free()


def check_null_and_self():
    assert MPI.COMM_SELF.allgather(rank) == [rank] and not MPI.COMM_NULL
    with raises(MPI.ERR_COMM):
        MPI.COMM_NULL.Get_size()


def check_a_copy_has_its_own_messages_and_ends_after_them():
    class Mine(MPI.Intracomm):
        pass

    twin = Mine(comm).Dup()
    assert type(twin) is Mine and twin.Compare(comm) == MPI.CONGRUENT and Mine(comm) == comm
    room = np.zeros(100_000)
    requests = [twin.Isend(np.ones(100_000), after), comm.isend("other", after)]
    assert comm.recv() == "other"
    requests.append(twin.Irecv(room, before))
    twin.Free()
    MPI.Request.Waitall(requests)
    assert twin == MPI.COMM_NULL and room.all()


def check_attributes():
    deleted = []
    keyval = MPI.Comm.Create_keyval(
        lambda *three: three[2] + 1, lambda *three: deleted.append(three[2])
    )
    first = comm.Dup()
    first.Set_attr(keyval, 1)
    first.Set_name("first")
    second = first.Dup()
    assert (first.name, second.Get_attr(keyval), comm.Get_attr(keyval)) == ("first", 2, None)
    second.Free(), first.Free()
    assert deleted == [2, 1]


def check_splits():
    part = comm.Split(MPI.UNDEFINED if rank == 1 else 0, -rank)
    assert part == MPI.COMM_NULL if rank == 1 else part.allgather(rank) == [2, 0]
    host = comm.Split_type(MPI.COMM_TYPE_SHARED, key=-rank)
    assert host.allgather(rank) == [2, 1, 0] and host.Compare(comm) == MPI.SIMILAR
    host.Free()


def check_groups():
    everyone = comm.Get_group()
    ends, first = everyone.Incl([2, 0]), everyone.Range_excl([(1, 2, 1)])
    assert ends.Get_rank() == [1, MPI.UNDEFINED, 0][rank]
    assert MPI.Group.Union(ends, everyone).Translate_ranks() == [2, 0, 1]
    assert MPI.Group.Difference(ends, first).Translate_ranks([0], everyone) == [2]
    assert MPI.Group.Intersection(ends, first).Compare(first) == MPI.IDENT
    made = comm.Create(ends)
    assert not made if rank == 1 else made.allgather(rank) == [2, 0]
    if rank != 1:
        assert comm.Create_group(ends, tag=4).allreduce(1) == 2


def check_grids():
    assert MPI.Compute_dims(12, 3) == [3, 2, 2] and MPI.Compute_dims(6, [0, 3]) == [2, 3]
    assert bool(comm.Create_cart([2])) == (rank < 2)
    grid = comm.Create_cart([size, 1], periods=[False, True])
    assert grid.Get_topo() == ([3, 1], [0, 1], [rank, 0]) and grid.Get_cart_rank([1, -4]) == 1
    line = [MPI.PROC_NULL, 0, 1, 2, MPI.PROC_NULL]
    assert grid.Shift(0, 1) == (line[rank], line[rank + 2]) and grid.Shift(1, 1) == (rank, rank)
    assert grid.Sub([True, False]).allgather(rank) == [0, 1, 2] and grid.Dup().dims == [3, 1]
    room = np.full(4, -1)
    grid.Neighbor_alltoall(np.arange(4) + 10 * rank, room)
    same(room, [[-1, 1, 11][rank], [10, 20, -1][rank], 10 * rank + 3, 10 * rank + 2])
    assert grid.neighbor_allgather(rank) == [[None, 0, 1][rank], [1, 2, None][rank], rank, rank]


def check_threads():
    def ring(tag):
        found[tag] = [comm.sendrecv((tag, n), after, tag, None, before, tag) for n in range(20)]

    found = {}
    threads = [threading.Thread(target=ring, args=(tag,)) for tag in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {tag: [(tag, n) for n in range(20)] for tag in range(3)}
