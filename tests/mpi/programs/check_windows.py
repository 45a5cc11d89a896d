import numpy as np
from common import MPI, after, before, comm, rank, same, size


def check_fences():
    memory = np.zeros(6)
    win = MPI.Win.Create(memory, memory.itemsize, comm=comm)
    evens = MPI.DOUBLE.Create_vector(2, 1, 2).Commit()
    win.Fence()
    win.Put(np.array([rank + 1.0]), after, 1)
    win.Put(np.array([7.0, 8.0]), after, (2, 1, evens))
    win.Accumulate(np.array([rank + 0.5]), 0, [5, 1, MPI.DOUBLE], MPI.MAX)
    win.Fence()
    same(memory, [0, before + 1, 7, 0, 8, 0 if rank else 2.5])
    room = np.zeros(2)
    win.Get(room, before, target=(2, 1, evens))
    win.Fence()
    same(room, [7, 8])
    win.Free(), evens.Free()


def check_locks_exclude_and_atomics_count():
    win = MPI.Win.Allocate(32, 1, comm=comm)
    memory = np.frombuffer(win, np.int64)
    memory[:] = 0
    comm.Barrier()
    one, old, tickets = np.ones(1, np.int64), np.zeros(1, np.int64), []
    for _ in range(20):
        win.Lock(0)
        win.Get(old, 0)
        win.Flush(0)
        win.Put(old + 1, 0)
        win.Unlock(0)
        win.Lock(1, MPI.LOCK_SHARED)
        win.Fetch_and_op(one, old, 1, 8)
        win.Accumulate(np.ones(1, np.int16), 1, 16)
        win.Unlock(1)
        tickets.append(old.item())
    assert sorted(comm.allreduce(tickets)) == list(range(20 * size))
    win.Lock_all()
    win.Compare_and_swap(one * (rank + 1), one * 0, old, 2, 0)
    win.Flush_all()
    assert comm.allgather(old.item()).count(0) == 1
    win.Get_accumulate(one * (rank + 1), old, 2, 24, MPI.REPLACE)
    win.Unlock_all()
    replaced = comm.allgather(old.item())
    win.Lock(rank)
    assert rank != 0 or memory[0] == 20 * size
    assert rank != 1 or memory[2] == 20 * size
    assert rank != 2 or sorted([*replaced, memory[3]]) == [0, 1, 2, 3]
    win.Unlock(rank)
    win.Free()


def check_epochs_among_some():
    memory = np.zeros(1)
    win, everyone = MPI.Win.Create(memory, comm=comm), comm.group
    win.Post(everyone.Incl([before]))
    win.Start(everyone.Incl([after]))
    win.Put(np.array([rank + 1.0]), after)
    win.Complete()
    win.Wait()
    same(memory, [before + 1])
    win.Free()


def check_shared_memory():
    win = MPI.Win.Allocate_shared(8 * rank, 8, comm=comm)
    parts = [win.Shared_query(r) for r in range(size)]
    assert [(len(part), unit) for part, unit in parts[1:]] == [(8, 8), (16, 8)]
    assert parts[2][0].address == parts[1][0].address + 8 == win.Shared_query(1)[0].address + 8
    np.ndarray(rank, "d", win.tomemory())[:] = rank
    win.Fence()
    same(np.frombuffer(parts[2][0]), [2, 2])
    same(np.frombuffer(win.Shared_query(MPI.PROC_NULL)[0]), [1])
    win.Free()
