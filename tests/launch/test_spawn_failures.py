import atexit
import os
import pickle
import signal
import sys
import threading
import time

import pytest
from launch.watching import alive

import coterie


def failure(fn, n=1, args=(), **options):
    with pytest.raises(coterie.RankError) as caught:
        coterie.spawn(fn, n, args, **options)
    return caught.value


def test_the_rank_that_raised_is_named_though_it_exits_last():
    def divide(world):
        if world.rank == 2:
            atexit.register(time.sleep, 0.3)
            return 1 / 0
        world.barrier()

    error = pickle.loads(pickle.dumps(failure(divide, 3)))
    assert error.rank == 2
    assert type(error.__cause__) is ZeroDivisionError
    assert "in divide" in error.traceback and "return 1 / 0" in error.traceback
    assert str(error).startswith("rank 2 ") and error.traceback.strip() in str(error)


def test_survivors_hear_the_error_and_sleepers_are_stopped(tmp_path):
    def work(world):
        pids = world.all_gather(os.getpid())
        if world.rank == 0:
            raise ValueError(*pids.tolist())
        if world.rank == 1:
            try:
                world.recv(0)
            except coterie.PeerLostError as error:
                (tmp_path / "heard").write_text(error.last_error)
        time.sleep(100)

    error = failure(work, 3)
    assert not alive(error.__cause__.args)
    assert "ValueError" in (tmp_path / "heard").read_text()


@pytest.mark.parametrize(
    ("end", "words", "cause"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL", type(None)),
        (lambda: os._exit(0), "exited with status 0 before its function returned", type(None)),
        (lambda: sys.exit(3), "raised SystemExit: 3", SystemExit),
    ],
)
def test_a_rank_that_ends_without_returning(end, words, cause):
    error = failure(lambda world: end() if world.rank == 1 else world.barrier(), 2)
    assert error.rank == 1 and words in str(error)
    assert type(error.__cause__) is cause


def test_the_timeout_is_for_each_call():
    error = failure(
        lambda world: time.sleep(100) if world.rank else world.barrier(), 2, timeout=0.1
    )
    assert type(error.__cause__) is coterie.DeadlineError and error.__cause__.ranks == [1]


def test_an_exception_with_its_own_constructor():
    class Picky(Exception):
        def __init__(self, code, *, where):
            super().__init__(f"{code} at {where}")
            self.code = code

    def fail(world):
        raise Picky(4, where="home")

    cause = failure(fail).__cause__
    assert (type(cause), str(cause), cause.code) == (Picky, "4 at home", 4)


def test_an_exception_that_holds_something_unpicklable():
    def fail(world):
        error = ValueError("bad \udcff name")
        error.lock = threading.Lock()
        raise error

    cause = failure(fail).__cause__
    assert (type(cause), str(cause)) == (ValueError, "bad \udcff name")


def test_an_exception_whose_class_only_the_rank_can_import(tmp_path):
    (tmp_path / "private.py").write_text("class Secret(Exception): pass")

    def fail(world):
        sys.path.append(str(tmp_path))
        raise __import__("private").Secret("hush")

    cause = failure(fail).__cause__
    assert type(cause) is RuntimeError and "private.Secret: hush" in str(cause)


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize(
    ("fn", "args", "words", "cause"),
    [
        (lambda _: threading.Lock(), (), "can't pickle the function's result, a lock", TypeError),
        (lambda _: Unloadable(), (), "the result of rank 0 can't be unpickled", ValueError),
        (print, (Unloadable(),), "could not load the function", ValueError),
    ],
)
def test_values_that_cannot_travel(fn, args, words, cause):
    error = failure(fn, 1, args)
    assert words in str(error)
    assert type(error.__cause__) is cause
