import array
import ctypes
import pickle

import numpy as np
from common import MPI, after, before, comm, raises, rank, same, size


class OnlyDLPack:
    """As libraries exported before DLPack had versions."""

    def __init__(self, x):
        self.x = x

    def __dlpack_device__(self):
        return self.x.__dlpack_device__()

    def __dlpack__(self, stream=None):
        return self.x.__dlpack__()


def check_every_way_of_writing_a_buffer():
    x = np.arange(6, dtype="i4")
    ways = [
        (x, range(6)),
        (x.reshape(2, 3), range(6)),
        (x.reshape(2, 3).T, range(6)),  # In memory order.
        ([x, MPI.INT], range(6)),
        ((x, "i"), range(6)),
        ([x, 2], range(2)),
        ([x, np.int64(8), MPI.BYTE], range(2)),
        ([x, (3, 1), MPI.INT], range(1, 4)),
        ([x, (None, 4)], range(4, 6)),
        ([x, 1, 5, MPI.INT], [5]),
        ([None, 0, MPI.INT], []),
        (x.tobytes(), range(6)),
        (memoryview(x), range(6)),
        (array.array("i", [7, 8]), [7, 8]),
        ((ctypes.c_int * 2)(3, 4), [3, 4]),
        (np.int32(9), [9]),
        (OnlyDLPack(x), range(6)),
    ]
    status = MPI.Status()
    for spec, expected in ways:
        room = np.full(8, -1, "i4")
        comm.Sendrecv(spec, after, 5, OnlyDLPack(room), before, status=status)
        same(room, [*expected, *[-1] * (8 - len(expected))])
        assert (status.source, status.tag, status.Get_count(MPI.INT)) == (before, 5, len(expected))
    assert status.Get_count() == 24 and status.Get_count(MPI.LONG_DOUBLE) == MPI.UNDEFINED


def check_columns_and_records():
    column = MPI.DOUBLE.Create_vector(3, 1, 4).Commit()
    assert (column.size, column.extent) == (24, 72)
    grid = np.arange(12.0).reshape(3, 4) + 100 * rank
    flat = grid.ravel()
    comm.Sendrecv([flat[2:], 1, column], after, 0, [flat, 1, column], before)
    same(grid[:, 0], [100 * before + n for n in (2, 6, 10)])
    comm.Sendrecv(np.array([-1.0, -2.0]), after, 0, [flat[1:], 1, column], before)
    same(grid[:, 1], [-1, -2, 100 * rank + 9])
    column.Free()

    records = np.array([(rank, 0.5)] * 2, "i8, f4")
    record = MPI.BYTE.Create_contiguous(records.itemsize).Commit()
    comm.Sendrecv_replace([records, record], after, source=before)
    same(records, [(before, 0.5)] * 2)
    record.Free()


def check_a_message_that_is_too_long():
    sending = comm.Isend(np.zeros(3), after)
    with raises(MPI.ERR_TRUNCATE):
        comm.Recv(np.zeros(2), before)
    sending.Wait()


def check_order_holds_across_sizes_modes_and_kinds():
    MPI.Attach_buffer(bytearray(1 << 20))
    blobs = [pickle.dumps(bytes([n]) * length) for n, length in enumerate((9, 300_000, 9, 9))]
    requests = [comm.Isend(blobs[0], after, 3), comm.Isend(blobs[1], after, 2)]
    requests += [comm.Issend(blobs[2], after, 1), comm.Ibsend(blobs[3], after, 0)]
    requests.append(comm.isend("last", after, 7))
    status = MPI.Status()
    for n in range(4):
        assert comm.recv(source=before, status=status)[0] == n and status.tag == 3 - n
    comm.Probe(status=status)
    room = bytearray(status.count)
    comm.Recv(room, status.source, status.tag)
    assert pickle.loads(room) == "last"
    MPI.Request.Waitall(requests)
    MPI.Detach_buffer()


def check_a_buffered_send_takes_a_copy():
    MPI.Attach_buffer(bytearray(1 << 21))
    x = np.full(100_000, rank)
    comm.Bsend(x, after)
    x[:] = -1
    comm.Recv(x, before)
    assert (x == before).all()
    MPI.Detach_buffer()


def check_small_sends_are_buffered_without_limit():
    x = np.zeros(500)
    for n in range(2_000):  # 8 MB.
        x[0] = n
        comm.Send(x, after)
    for n in range(2_000):
        comm.Recv(x, before)
        assert x[0] == n


def check_nobody():
    status = MPI.Status()
    comm.Send(np.ones(1), MPI.PROC_NULL)
    assert comm.recv(source=MPI.PROC_NULL) is None
    for call in (comm.Probe, comm.Iprobe, lambda *rest: comm.Recv(None, *rest)):
        call(MPI.PROC_NULL, 0, status)
        assert (status.source, status.tag, status.count) == (MPI.PROC_NULL, MPI.ANY_TAG, 0)
    assert comm.Mprobe(MPI.PROC_NULL) == MPI.MESSAGE_NO_PROC
    with raises(MPI.ERR_RANK):
        comm.send(0, size)
    with raises(MPI.ERR_TAG):
        comm.Send(np.ones(1), 0, -5)


def check_matched_probes():
    assert comm.improbe() is None and not comm.Iprobe()
    comm.Barrier()
    requests = [comm.Isend(np.full(2, 1.0), after), comm.isend("second", after)]
    status = MPI.Status()
    first = comm.Mprobe(before, status=status)
    while (second := comm.improbe(before)) is None:
        pass
    assert not comm.Iprobe(before) and status.Get_count(MPI.DOUBLE) == 2
    room = np.zeros(3)
    assert second.recv() == "second" and first.Irecv(room).Wait() and not first
    same(room, [1, 1, 0])
    MPI.Request.Waitall(requests)


def check_requests():
    rooms = np.zeros((3, 1), int)
    requests = [comm.Irecv(rooms[tag], before, tag) for tag in range(3)]
    assert MPI.Request.Testany(requests) == (MPI.UNDEFINED, False)
    assert MPI.Request.Testsome(requests) == [] and not MPI.Request.Testall(requests)
    comm.Barrier()
    comm.Send(np.array([rank + 1]), after, True)
    status = MPI.Status()
    assert MPI.Request.Waitany(requests, status) == 1 and status.tag == 1
    assert requests[1] == MPI.REQUEST_NULL and requests[0] != requests[2]
    requests[0].Cancel()
    comm.Barrier()
    comm.Send(np.array([9]), after, 2)
    while not requests[2].Get_status():
        pass
    statuses = []
    MPI.Request.Waitall(requests, statuses)
    assert [each.Is_cancelled() for each in statuses] == [True, False, False]
    assert statuses[2].source == before and MPI.Request.Waitsome(requests) is None
    same(rooms, [[0], [before + 1], [9]])


def check_persistent_requests_outlive_their_datatype():
    x, room = np.zeros(4), np.zeros(2)
    evens = MPI.DOUBLE.Create_vector(2, 1, 2).Commit()
    requests = [comm.Recv_init(room, before), comm.Ssend_init([x, 1, evens], after)]
    evens.Free()
    for step in range(3):
        x[:] = np.arange(4) + step
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)
        same(room, [step, step + 2])
    for request in requests:
        assert request
        request.Free()


def check_another_pickler():
    MPI.pickle.__init__(lambda obj: repr(obj).upper().encode(), lambda data: bytes(data).decode())
    assert comm.sendrecv("a", after, source=before) == comm.bcast("a") == "'A'"
    MPI.pickle.__init__()
    assert MPI.pickle.loads(MPI.pickle.dumps([1])) == [1]


def check_a_column_named_by_its_first_row():
    grid = np.arange(6.0).reshape(2, 3) + 10 * rank
    column = MPI.DOUBLE.Create_vector(2, 1, 3).Commit()
    comm.Sendrecv([grid[0, 1:], 1, column], after, recvbuf=[grid[0, 2:], 1, column], source=before)
    same(grid[:, 2], [10 * before + 1, 10 * before + 4])


def check_ranks_that_are_floats():
    comm.issend(rank, after / 1, 1.0).Free()
    assert comm.recv(source=before / 1, tag=1.0) == before and comm.bcast(rank, 4 / 2) == 2
