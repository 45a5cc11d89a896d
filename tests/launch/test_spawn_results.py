"""What goes into `spawn` and what comes back."""

import contextlib
import importlib.util
import io
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import coterie


def test_a_closure_with_arguments():
    scale = 10
    results = coterie.spawn(lambda world, x: (world.rank, world.all_reduce(x) * scale), 4, [2])
    assert results == [(rank, 80) for rank in range(4)]


def test_large_arguments_and_results():
    def grow(world, x):
        x += world.rank
        return np.tile(x, 10)

    x = np.arange(2_000_000)
    for rank, result in enumerate(coterie.spawn(grow, 2, (x,))):
        assert result.nbytes == 160_000_000 and result.flags.writeable
        assert (result.reshape(10, -1) == x + rank).all()


def test_path_directory_and_environment_carry_over(tmp_path, monkeypatch):
    (tmp_path / "library").mkdir()
    (tmp_path / "library/nearby.py").write_text("VALUE = 5")
    monkeypatch.syspath_prepend(tmp_path / "library")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GREETING", "hello")
    [seen] = coterie.spawn(
        lambda _: (__import__("nearby").VALUE, os.getcwd(), os.environ["GREETING"], sys.argv), 1
    )
    assert seen == (5, str(tmp_path), "hello", sys.argv)


def test_a_function_from_a_module_that_is_not_on_the_path(tmp_path, monkeypatch):
    (tmp_path / "file.py").write_text("def size(world): return world.size")
    spec = importlib.util.spec_from_file_location("plugins.loaded", tmp_path / "file.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setitem(sys.modules, "plugins", type(sys)("plugins"))
    monkeypatch.setitem(sys.modules, "plugins.loaded", module)
    assert coterie.spawn(module.size, 1) == [1]


def test_output_reaches_pythons_streams_unprefixed(capsys):
    def talk(world):
        print(f"é{world.rank}", end="")
        world.barrier()
        os.write(1, b" \xff")
        print("oops", file=sys.stderr)

    with contextlib.redirect_stdout(io.StringIO()) as out:
        coterie.spawn(talk, 2)
    assert sorted(out.getvalue().splitlines()) == [r"é0 \xff", r"é1 \xff"]
    assert capsys.readouterr().err == "oops\noops\n"


def test_a_slow_start_does_not_count_against_the_timeout():
    class Slow:
        def __reduce__(self):
            return exec, ("import os, time; time.sleep(0.5 * int(os.environ['RANK']))",)

    assert coterie.spawn(lambda world, _: world.size, 2, (Slow(),), timeout=0.01) == [2, 2]


def test_nested():
    def outer(world):
        inner = coterie.spawn(lambda group: group.all_reduce(1), world.rank + 1)
        return inner, world.all_reduce(1)

    assert coterie.spawn(outer, 2) == [([1], 2), ([2, 2], 2)]


def test_jobs_on_several_threads_leave_nothing_open():
    def job(n):
        return coterie.spawn(lambda world: world.all_reduce(n), n)

    before = sorted(os.listdir("/proc/self/fd")), threading.active_count()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(job, [2, 3])) == [[4] * 2, [9] * 3]
    assert (sorted(os.listdir("/proc/self/fd")), threading.active_count()) == before


def test_a_fork_that_returns_gives_no_result():
    def fork(world):
        if os.fork() == 0:
            return "child"
        return "parent", os.wait()[1]

    assert coterie.spawn(fork, 1) == [("parent", 0)]


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"fn": 3}, TypeError, "fn must be"),
        ({"n": 0}, ValueError, "at least 1"),
        ({"n": 2.0}, TypeError, "must be an integer"),
        ({"args": "text"}, TypeError, r"args=\(x,\)"),
        ({"args": (1, threading.Lock())}, TypeError, r"args\[1\], a lock"),
        ({"fn": lambda _, lock=threading.Lock(): 0}, TypeError, "the function <lambda>"),  # noqa: B008
        ({"timeout": float("nan")}, ValueError, "timeout"),
        ({"timeout": "1"}, TypeError, "timeout"),
        ({"transport": "udp"}, ValueError, "transport"),
        ({"resources": {"GPU": 1}}, ValueError, "is for engine=.ray."),
        ({"engine": "steam"}, ValueError, "engine must be 'local'"),
    ],
)
def test_bad_arguments(given, error, words):
    with pytest.raises(error, match=words):
        coterie.spawn(**{"fn": print, "n": 2} | given)
