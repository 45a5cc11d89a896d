"""After a fork, a shared array is like any other: each side has its own, as it was then."""

import contextlib
import os
import resource
import signal
import threading
import traceback

import numpy as np
import pytest
from faulting import busy_twin, stop
from harness import SHM
from polling import eventually

import coterie
from coterie import _native


def fork(check):
    """Returns a function that has the child run `check`, and fails if that does."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.read(reader, 1)
            check()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def finish():
        os.write(writer, b".")
        assert os.waitpid(child, 0)[1] == 0

    return finish


def kib(field, file="status"):
    with open(f"/proc/self/{file}") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(field))


@pytest.mark.parametrize("length", [5000, 400_000])
def test_neither_side_sees_the_others_writes_frees_or_peers(length):
    def job(world):
        with coterie.shared_arrays():
            np.ones(length)  # The next array takes this one's memory.
            arrays = {"pooled": np.ones(length), "result": world.all_reduce(np.ones(length) / 2)}
        arrays |= {name: world.zeros(length) for name in ("window", "reduced", "dropped")}
        for array in arrays.values():
            array[:] = 1
        del array
        win = world.window(arrays["window"])

        def child():
            for array in arrays.values():
                assert (array == 1).all() and not _native.is_shared(array)
                array[:] = 2
            grandchild = fork(lambda: np.testing.assert_equal(arrays["pooled"], 2))
            arrays["pooled"][:] = 3
            grandchild()

        finish = fork(child)
        world.barrier()
        win.put(np.full(length, 5.0), 1 - world.rank)
        world.all_reduce(arrays["reduced"], out=arrays["reduced"])
        del arrays["dropped"], arrays["pooled"]
        with coterie.shared_arrays():
            arrays |= {"new": np.full(length, 7.0), "fresh": world.zeros(length)}
        finish()
        assert all(map(_native.is_shared, arrays.values()))
        return {name: set(array) for name, array in arrays.items()}

    expected = {"result": {1}, "window": {5}, "reduced": {2}, "new": {7}, "fresh": {0}}
    assert SHM.run(job, 2) == [expected] * 2


def test_children_of_one_burst_share_a_copy_which_each_side_then_frees():
    def job(world):
        arrays = [world.zeros(2**22)]
        arrays[0][:] = 1
        size, before = arrays[0].nbytes >> 10, kib("RssAnon")

        def child(step):
            assert arrays[0][:4].tolist() == [2] * step + [1] * (4 - step)
            own = kib("RssAnon")
            if step == 0:
                assert kib("Pss_Anon", "smaps_rollup") < own - size // 2
            arrays.clear()
            assert kib("RssAnon") < own - size // 2

        children = []
        for step in range(4):
            children.append(fork(lambda step=step: child(step)))
            arrays[0][step] = 2
        for finish in children:
            finish()
        eventually(lambda: kib("RssAnon") < before + size // 2)

    SHM.run(job, 1)


def test_a_fork_in_the_middle_of_a_call_does_not_disturb_it():
    def job(world):
        x = world.zeros(100_000)
        x[:] = 1
        if world.rank == 0:
            work = world.all_reduce(x, out=x, async_op=True)
            finish = fork(lambda: np.testing.assert_equal(x, 1))
            world.send(0, 1)
            work.wait()
            finish()
        else:
            world.recv(0)
            world.all_reduce(x, out=x)
        return set(x)

    assert SHM.run(job, 2) == [{2}] * 2


def fail_a_call_on(group, array):
    """Rank 1 never comes, but for all that rank 0 knows it might still write to the array."""
    if group.rank == 0:
        with pytest.raises(coterie.DeadlineError):
            group.all_reduce(array, out=array, timeout=0.01)


def test_a_failed_call_loses_no_write_to_the_rest_of_its_pages():
    def job(world):
        for _ in range(3):
            group, whole = busy_twin(world), world.zeros(2**21, np.int64)
            over, counts = threading.Event(), []

            def count(whole=whole, over=over, counts=counts):
                while not over.is_set():
                    whole[0] += 1
                    counts.append(None)

            (thread := threading.Thread(target=count)).start()
            fail_a_call_on(group, whole[1:])
            over.set()
            thread.join()
            assert whole[0] == len(counts)
            assert _native.is_shared(whole) == (world.rank == 1)
            world.barrier()

    SHM.run(job, 2)


@contextlib.contextmanager
def limited(kind, kib):
    before = resource.getrlimit(kind)
    # The heap can't grow under the limit, so leave some room in it.
    room = [bytes(size) for size in (100, 2000) for _ in range(200)]
    del room[::2]
    resource.setrlimit(kind, (1024 * kib, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def test_a_failed_call_needs_no_room_for_a_second_mapping_and_survives_a_refusal():
    def job(world):
        for is_refused in (False, True):
            group, x = busy_twin(world), world.zeros(2**23)
            group.barrier()
            x[:] = 1
            limit = (resource.RLIMIT_AS, kib("VmSize") + 2**14)
            with limited(*((resource.RLIMIT_DATA, 1) if is_refused else limit)):
                fail_a_call_on(group, x)
            assert (x == 1).all()
            world.barrier()

    SHM.run(job, 2)


def test_pages_that_two_failed_calls_share_keep_what_was_written_between_them():
    def job(world):
        groups, whole = [busy_twin(world), busy_twin(world)], world.zeros(20_000)
        if world.rank == 0:
            parts = whole[:10_001], whole[10_001:]
            works = [
                g.all_reduce(x, out=x, async_op=True) for g, x in zip(groups, parts, strict=True)
            ]
            for step, (group, work) in enumerate(zip(groups, works, strict=True)):
                group.abort("enough")
                with pytest.raises(coterie.ClosedError):
                    work.wait()
                whole[step] = whole[10_000 - step] = 1
            assert whole.sum() == 4
            fork(lambda: np.testing.assert_equal(whole.sum(), 4))()
        world.barrier()

    SHM.run(job, 2)


def test_a_close_says_so_if_it_cannot_keep_a_frozen_rank_out():
    def job(world):
        pid, words = int(world.all_gather(os.getpid())[0]), ""
        for _ in range(50):  # Until rank 0 is stopped in the middle of a copy.
            array = world.zeros(100_000)
            win = world.window(array)
            if world.rank == 0:
                with pytest.raises(coterie.ClosedError):
                    win.put_blocks(np.ones(100_000), 1, 0, np.zeros(200_000, int), 100_000)
            else:
                eventually(array.any)
                stop(pid)
                try:
                    with limited(resource.RLIMIT_DATA, 1):
                        win.close()
                except coterie.CoterieError as error:
                    words = str(error)
                os.kill(pid, signal.SIGCONT)
            if world.all_reduce(bool(words), "any"):
                break
        return words

    assert "may still write" in SHM.run(job, 2)[1]
