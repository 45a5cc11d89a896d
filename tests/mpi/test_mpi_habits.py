"""What differs from a real MPI: errors, deadlines, the end of a rank, and what is missing."""

import ctypes
import importlib
import math
import mmap
import os
import pickle
import threading
import types

import numpy as np
import pytest
from harness import MIXED, SHM, TRUSTED
from jobs import COTERIE_RUN, PYTHON
from polling import eventually

import coterie


def with_mpi(function):
    """Makes `function(MPI, comm)` a job of the harness, whose world stands for a launcher's."""

    def job(world):
        importlib.import_module("coterie._world")._launchers_world = world
        from coterie.mpi import MPI

        return function(MPI, MPI.COMM_WORLD)

    return job


def assert_error(MPI, error_class, words, call, *arguments):
    with pytest.raises(MPI.Exception, match=words) as caught:
        call(*arguments)
    assert caught.value.Get_error_class() == error_class
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    return caught.value


def test_a_mismatch_raises_with_coteries_message():
    @with_mpi
    def job(MPI, comm):
        def differs(words, call):
            return assert_error(MPI, MPI.ERR_NOT_SAME, words, call, comm.Dup())

        x = np.zeros(2, ("f4", "i4")[comm.rank])
        error = differs(r"rank 1: all_reduce\(int32\[2\]", lambda c: c.Allreduce(MPI.IN_PLACE, x))
        assert isinstance(error.__cause__, coterie.MismatchError)
        differs("barrier", lambda c: c.Bcast(x) if c.rank else c.Ibarrier().Wait())
        differs("uint8", lambda c: c.Bcast(x[: c.rank + 1]))
        differs(r"op=MPI\.MAX", lambda c: c.allreduce(1, (MPI.SUM, MPI.MAX)[c.rank]))
        differs("all_gather_object", lambda c: c.allreduce("a") if c.rank else c.allgather("a"))
        differs("root=1", lambda c: c.reduce(1, root=c.rank))
        differs("to one reduction", lambda c: c.Allreduce(None, np.zeros(c.rank + 1, "g")))
        blocks = [np.zeros(4), [2, 2]]
        assert_error(MPI, MPI.ERR_TRUNCATE, "16 bytes", comm.Scatterv, blocks, np.zeros(1))
        # The lengths add up, but each block is in the wrong place.
        own, room = np.zeros(1 + comm.rank), [np.zeros(3), [2, 1]]
        differs("rank 0 sent 8 bytes, but rank . expected 16", lambda c: c.Allgatherv(own, room))

    SHM.run(job, 2)


def test_a_dead_rank_raises_in_every_kind_of_wait(layout):
    @with_mpi
    def job(MPI, comm):
        win = MPI.Win.Allocate(8, comm=comm)
        if comm.rank == 1:
            win.Lock(0)
        comm.Barrier()
        if comm.rank == 1:
            comm.recv()
            os._exit(1)
        pending = comm.irecv(source=1)
        comm.send(None, 1)
        for call in (
            lambda: MPI.Request.Waitany([pending]),
            lambda: comm.Recv(bytearray(1), 1),
            lambda: eventually(lambda: comm.Iprobe(1)),
            lambda: eventually(comm.irecv(source=1).Test),
            lambda: comm.send(None, 1),
            lambda: comm.allreduce(1),
            lambda: win.Lock(0),
            win.Fence,
        ):
            assert_error(MPI, MPI.ERR_PROC_FAILED, "rank 1", call)
        return "raised"

    outcome, _ = layout.outcomes(job, 2)
    assert outcome.value == "raised", outcome.trace


def test_a_rank_that_has_finished_fails_only_what_would_hang():
    @with_mpi
    def job(MPI, comm):
        requests = [comm.irecv(source=source) for source in (1, 2)] if comm.rank == 0 else []
        if comm.rank == 1:
            return MPI.Finalize()
        if comm.rank == 2:
            return comm.send(comm.recv(source=0), 0), MPI.Finalize()
        assert_error(MPI, MPI.ERR_PROC_FAILED, "closed the group", comm.recv, None, 1)
        comm.send("unread", 1)
        assert not comm.Iprobe(1) and not requests[0].Test()
        comm.send("echo", 2)
        assert MPI.Request.waitany(requests) == (1, "echo")
        status = MPI.Status()
        requests[0].Cancel()
        assert requests[0].Wait(status) and status.Is_cancelled()
        MPI.Finalize()
        assert MPI.Is_finalized()
        assert_error(MPI, MPI.ERR_COMM, "finalized", comm.Barrier)

    SHM.run(job, 3)


def test_a_listener_outlasts_the_other_ranks_while_a_thread_may_send():
    @with_mpi
    def job(MPI, comm):
        if comm.rank == 1:
            return MPI.Finalize()
        assert_error(MPI, MPI.ERR_PROC_FAILED, "rank 1", comm.recv, None, 1)
        status = MPI.Status()
        for tag, receive in enumerate(
            [
                lambda: comm.recv(status=status),
                lambda: comm.Recv(bytearray(99), status=status),
                lambda: comm.Probe(status=status) and comm.recv(),
            ]
        ):
            sender = threading.Timer(0.05, comm.send, ("stop", 0, tag))
            sender.start()
            receive()
            sender.join()
            assert (status.source, status.tag) == (0, tag)
        assert_error(MPI, MPI.ERR_PROC_FAILED, "rank 1", comm.Recv, bytearray(1))
        MPI.Finalize()

    SHM.run(job, 2)


def test_what_is_left_behind_at_exit_ends_without_a_word(jobs):
    source = """
        import threading
        from coterie.mpi import MPI

        comm = MPI.COMM_WORLD

        class Owner:
            def __del__(self):
                self.win.Free(), self.comm.Free()
                print("freed")

        owner = Owner()
        owner.comm, owner.win = comm.Dup(), MPI.Win.Allocate(8, comm=comm)
        for listen, *args in [comm.recv], [comm.Probe], [comm.Recv, bytearray(8)]:
            threading.Thread(target=listen, args=args, daemon=True).start()
        comm.Barrier()
        time.sleep(0.2 * comm.rank)
        say(comm.rank)
    """
    program = jobs.program(source)
    jobs.run(*COTERIE_RUN, 2, program.path)
    assert sorted(program.said()) == [[0], [1]]
    output = (jobs.folder / "output0").read_text()
    assert output.count("freed") == 2 and "Traceback" not in output


def test_at_its_end_a_rank_stays_for_its_sends_and_windows(jobs):
    source = """
        import numpy as np
        from coterie.mpi import MPI

        comm = MPI.COMM_WORLD
        win = MPI.Win.Create(np.full(1, 7.0), comm=comm)
        if comm.rank == 0:
            comm.Bsend(np.ones(100_000), 1)
            comm.isend(bytes(100_000), 1)
            comm.issend("nobody takes this", 1, tag=1)
        else:
            time.sleep(1)  # Closing a group gives up on its sends sooner than that.
            x = np.zeros(100_000)
            comm.Recv(x, 0, 0)
            length = len(comm.recv(source=0, tag=0))
            win.Get(x[:1], 0)
            say(x.sum(), length)
    """
    program = jobs.program(source)
    jobs.run(*COTERIE_RUN, 2, program.path)
    assert program.said() == [[100_006, 100_000]]


@pytest.mark.parametrize(("ending", "status"), [("comm.Abort(7)", 7), ("comm.Abort()", 1)])
def test_abort_ends_a_job_whose_other_ranks_are_busy(jobs, ending, status):
    source = f"""
        from mpi4py import MPI
        comm = MPI.COMM_WORLD
        {ending} if comm.rank else time.sleep(600)
    """
    process = jobs.start(*COTERIE_RUN, 2, "--mpi4py", jobs.program(source).path)
    assert process.wait(60) == status
    assert "MPI.Comm.Abort" in (jobs.folder / "output0").read_text()


def test_there_is_no_deadline_unless_one_is_set():
    def job(world, setting):
        os.environ["COTERIE_TIMEOUT"] = setting
        return with_mpi(wait)(world)

    def wait(MPI, comm):
        if os.environ["COTERIE_TIMEOUT"]:
            return assert_error(MPI, MPI.ERR_OTHER, r"timed out after 0\.05 s", comm.recv).args[0]
        return comm.Dup()._state.group._timeout

    assert SHM.run(job, 1, "") == [math.inf]
    SHM.run(job, 1, "0.05")


def test_hosts():
    @with_mpi
    def job(MPI, comm):
        host = comm.Split_type(MPI.COMM_TYPE_SHARED)
        MPI.Win.Allocate_shared(8, comm=host).Free()
        allocate = MPI.Win.Allocate_shared
        assert_error(MPI, MPI.ERR_RMA_SHARED, "several hosts", allocate, 8, 1, None, comm)
        x = np.zeros(8_000)
        for n in range(60 * (comm.rank < 2)):  # Between hosts, Open MPI buffers these too.
            comm.Send(x + n, 1 - comm.rank)
        for n in range(60 * (comm.rank < 2)):
            comm.Recv(x, 1 - comm.rank)
            assert x[-1] == n
        return host.allgather(comm.rank)

    assert MIXED.run(job, 3) == [[0, 2], [1], [0, 2]]


def test_on_a_trusted_network_only_signed_objects_are_unpickled():
    @with_mpi
    def job(MPI, comm):
        other = 1 - comm.rank
        assert comm.sendrecv("signed", other) == "signed"
        comm.Send(pickle.dumps("not signed"), other)
        assert_error(MPI, MPI.ERR_OTHER, "not unpickled", comm.recv)
        comm.Barrier()

    TRUSTED.run(job, 2)


def test_persistent_collectives_may_start_in_any_order():
    @with_mpi
    def job(MPI, comm):
        xs = np.array([[1.0], [10.0]])
        requests = [comm.Allreduce_init(MPI.IN_PLACE, x, info=MPI.INFO_NULL) for x in xs]
        for _ in range(2):
            MPI.Prequest.Startall(requests[:: 1 - 2 * comm.rank])
            MPI.Request.Waitall(requests)
        assert xs.tolist() == [[4], [40]]

    SHM.run(job, 2)


def test_what_is_missing_says_what_to_use():
    @with_mpi
    def job(MPI, comm):
        unreadable = mmap.mmap(-1, 4096)
        address = ctypes.addressof(ctypes.c_char.from_buffer(unreadable))
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), 4096, 0) == 0
        interface = {"data": (address, False), "typestr": "<f4", "shape": (4,), "version": 3}
        on_gpu = types.SimpleNamespace(__cuda_array_interface__=interface)
        for words, call in {
            "Create_struct: use Create_contiguous": lambda: MPI.Datatype.Create_struct([], [], []),
            "Create_subarray: use": lambda: MPI.INT.Create_subarray([2], [1], [0]),
            "File.Open: write a file": lambda: MPI.File.Open(comm, "name", MPI.MODE_RDONLY),
            "Spawn: start all ranks": lambda: comm.Spawn("program"),
            "Create_intercomm: start all ranks": lambda: comm.Create_intercomm(0, comm, 0),
            "Create_graph: use Create_cart": lambda: comm.Create_graph([0], []),
            "py2f.*real MPI": comm.py2f,
            "handle.*real MPI": lambda: comm.handle,
            "_addressof.*real MPI": lambda: MPI._addressof(comm),
            "C interface": lambda: MPI.__pyx_capi__,
            "on a GPU: copy it": lambda: comm.Bcast(on_gpu),
        }.items():
            with pytest.raises(NotImplementedError, match=words):
                call()
        with pytest.raises(ValueError, match="not contiguous"):
            comm.Send(np.zeros((2, 2))[:, 0], 0)
        with pytest.raises(ValueError, match="don't fit a buffer of 16 bytes"):
            comm.Recv([np.zeros(2), 3, MPI.DOUBLE])

    SHM.run(job, 1)


def test_starting_by_hand_fatal_errors_and_futures(jobs):
    source = """
        import mpi4py.rc
        mpi4py.rc.initialize = False
        from mpi4py import MPI
        from mpi4py.futures import MPIPoolExecutor

        say(MPI.Is_initialized(), MPI.Init_thread() == MPI.THREAD_MULTIPLE, MPI.Is_initialized())
        try:
            MPIPoolExecutor()
        except NotImplementedError as error:
            say(True, "MPIPoolExecutor: use mpipool" in str(error))
        MPI.COMM_WORLD.Set_errhandler(MPI.ERRORS_ARE_FATAL)
        try:
            MPI.COMM_WORLD.send(None, 5)
        finally:
            say(True, "the error was raised")
    """
    program = jobs.program(source)
    assert jobs.start(PYTHON, "-m", "coterie.mpi", program.path).wait(60) != 0
    assert program.said() == [[False, True, True], [True, True]]
    assert "MPI_ERR_RANK" in (jobs.folder / "output0").read_text()


@pytest.mark.slow
def test_tensors_are_buffers():
    @with_mpi
    def job(MPI, comm):
        import torch

        x = torch.ones(2, 2)
        comm.Allreduce(MPI.IN_PLACE, x)
        comm.Sendrecv(x[0].to(torch.bfloat16), 0, 0, room := torch.zeros(3, dtype=torch.bfloat16))
        return x.tolist(), room.tolist()

    assert SHM.run(job, 1) == [([[1, 1], [1, 1]], [1, 1, 0])]
