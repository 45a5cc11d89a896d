"""Forks, leaks, and the ways in which an interpreter ends."""

import ctypes
import gc
import multiprocessing
import os
import secrets
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from faulting import die, stop, twin
from harness import SHM, Layout, reserved_port
from polling import eventually

import coterie
from coterie import ClosedError, DeadlineError, PeerLostError


def descriptors():
    with os.scandir("/proc/self/fd") as entries:
        return [os.readlink(entry.path) for entry in entries]


def allocated():
    """The bytes that malloc has handed out, on all threads."""

    class Totals(ctypes.Structure):
        _fields_ = (("before", ctypes.c_int * 7), ("in_use", ctypes.c_int), ("_", ctypes.c_int * 2))

    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = Totals
    return mallinfo().in_use


def test_forked_workers_harm_nothing_and_cannot_use_the_group(layout):
    def ranks(world):
        other = 1 - world.rank
        pending = world.recv(other, async_op=True)
        shared = world.zeros(50_000)
        shared[:] = 1

        def worker():
            assert not [name for name in descriptors() if "coterie" in name or "event" in name]
            calls = world.barrier, pending.wait, lambda: world.send(1, 0), lambda: twin(world)
            for call in (*calls, lambda: coterie.wait_any([pending], 5).wait()):
                with pytest.raises(ClosedError, match="forked child"):
                    call()
            assert shared.all()
            world.abort("from a child")
            world.close()
            with coterie.init(rank=0, size=1) as own:
                assert own.all_reduce(own.zeros(1) + 1, async_op=True).wait() == 1

        for _ in range(2):
            busy = world.all_reduce(np.ones(100_000), async_op=True)
            child = multiprocessing.get_context("fork").Process(target=worker)
            child.start()
            child.join()
            assert child.exitcode == 0
            assert (busy.wait() == 2).all()
        world.send(5, other)
        assert pending.wait() == 5 and (world.all_reduce(shared, out=shared) == 2).all()

    layout.run(ranks, 2)


def test_a_forked_child_does_not_hide_its_parents_death(layout, board):
    def ranks(world):
        world.all_reduce(np.ones(4))
        if world.rank == 1:
            if os.fork() == 0:
                try:
                    board.post("forked")
                    board.when("noticed")
                finally:
                    os._exit(0)
            board.when("forked")
            board.post("end")
            die()
        with pytest.raises(PeerLostError):
            world.barrier()
        board.post("noticed")
        return board.since("end")

    outcome = layout.outcomes(ranks, 2, abandon=[1])[0]
    assert outcome.error is None and outcome.value < 1, outcome.trace


def test_a_thousand_groups_leave_memory_descriptors_and_threads_flat(layout):
    def ranks(world):
        def usage_after(count):
            for turn in range(count):
                group = twin(world)
                assert group.all_reduce(1) == 2
                group.send(turn, 1 - world.rank)
                assert group.recv() == turn
                if turn % 2:  # The others are closed by being dropped.
                    group.close()
            del group
            world.barrier()
            gc.collect()
            with open("/proc/self/statm") as statm, open("/proc/self/maps") as maps:
                resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGESIZE")
                segments = maps.read().count("coterie (deleted)")
            return resident, segments, len(descriptors()), len(os.listdir("/proc/self/task"))

        # This touches all of the ring that messages go through.
        world.send(np.ones(200_000), 1 - world.rank, async_op=True)
        world.recv()
        before = usage_after(20)
        after = usage_after(1000)
        assert after[0] - before[0] < 1 << 20
        assert all(now <= then for now, then in zip(after[1:], before[1:], strict=True))

    layout.run(ranks, 2)


def test_a_departure_that_is_told_twice_leaves_nothing_behind(board):
    """A rank tells it again if a question crossed it. Both wait here for the pair's first link."""
    asker, leaver, count = 3, 7, 200

    def ranks(world):
        pids = world.gather_object(os.getpid())
        pair = [asker, leaver]
        if world.rank in pair:
            first, last, *groups = (world.subgroup(pair) for _ in range(2 + count))
            board.post(f"made.{world.rank}")
        if world.rank == 0:
            board.last("made", pair)
            stop(pids[asker])
            board.post("leave")
            board.when("left")
            stop(pids[leaver])
            board.post("ask")
            os.kill(pids[asker], signal.SIGCONT)
            board.when("asked")
            os.kill(pids[leaver], signal.SIGCONT)
        elif world.rank == leaver:
            board.when("leave")
            while groups:
                groups.pop().close()
            board.post("left")
            with pytest.raises(ClosedError):
                first.recv(0)
            last.abort()  # This follows the answers, as the first followed the questions.
        elif world.rank == asker:
            board.when("ask")
            while groups:
                with groups.pop() as group, pytest.raises(DeadlineError):
                    group.recv(1, timeout=0)
            first.abort()
            gc.collect()
            before = allocated()
            board.post("asked")
            with pytest.raises(ClosedError):
                last.recv(1)
            freed = before - allocated()
        board.meet("end", world.rank, range(world.size))
        return freed if world.rank == asker else None

    # The frames that waited free about 250 bytes a group, and its health 700 more.
    assert Layout(hosts="abc").run(ranks, 9)[asker] > 600 * count


def test_closing_the_last_group_gives_everything_back(layout):
    def ranks(world):
        with twin(world) as group:
            group.send(np.ones(50_000), 1 - world.rank, async_op=True)
            group.all_reduce(group.recv())
        world.close()
        # The segment of shared arrays belongs to the process.
        assert sum("memfd:coterie" in name for name in descriptors()) == 1
        assert not any("event" in name for name in descriptors())
        eventually(lambda: len(os.listdir("/proc/self/task")) == 1)

    layout.run(ranks, 2)


def test_killing_all_ranks_leaves_no_file(layout, board):
    """Others may use /dev/shm meanwhile, so this looks at all that the ranks hold."""

    def ranks(world):
        x = world.zeros(50_000)
        twin(world).all_reduce(x, out=x)
        world.send(1, 1 - world.rank)
        world.recv()
        with open("/proc/self/maps") as maps, open("/proc/net/unix") as sockets:
            mapped = [line.split(None, 5)[5] for line in maps if line.split()[1] == "rw-s"]
            bound = {f"socket:[{f[6]}]": f[7] for f in map(str.split, sockets) if len(f) == 8}
        assert mapped and all(name.startswith("/memfd:") for name in mapped)
        held = descriptors()[3:]  # after the standard streams
        assert all(bound[name].startswith("@") for name in held if name in bound)
        assert not [name for name in held if os.path.isfile(name)]
        world.barrier()
        die()

    outcomes = layout.outcomes(ranks, 2)
    assert [o.exitcode for o in outcomes] == [-signal.SIGKILL] * 2, [o.trace for o in outcomes]


def run_scripts(layout, body):
    """Two whole interpreters, which end as scripts do."""
    with reserved_port() as port:
        children, token = [], secrets.token_hex()
        for rank in range(2):
            options = {"rank": rank, "size": 2, "address": f"127.0.0.1:{port}", "timeout": 20}
            options |= {"transport": layout.transport, "token": token}
            start = f"import threading, numpy as np, coterie\nworld = coterie.init(**{options})\n"
            children.append(
                subprocess.Popen(
                    [sys.executable, "-c", start + textwrap.dedent(body)],
                    env={**os.environ, "_COTERIE_HOST": layout.hosts[rank % len(layout.hosts)]},
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                )
            )
        try:
            return [(child.communicate(timeout=40)[0], child.returncode) for child in children]
        finally:
            for child in children:
                child.kill()


def test_a_script_ends_cleanly_with_daemon_threads_and_calls_still_waiting(layout):
    body = """
        def quietly(call):
            try:
                call()
            except coterie.CoterieError:
                pass

        groups = [world.subgroup([0, 1]) for _ in range(2)]
        calls = [world.recv, groups[world.rank].barrier, world.recv(async_op=True).wait]
        calls.append(lambda: coterie.wait_any([world.probe(tag=9, async_op=True)]))
        for call in calls:
            threading.Thread(target=quietly, args=(call,), daemon=True).start()
        world.recv(tag=2, async_op=True).add_done_callback(id)
        if world.rank == 0:
            world.send(np.arange(300_000), 1, tag=1, async_op=True)
        else:
            print(world.recv(0, tag=1)[-1])
    """
    (first, code), (second, other_code) = run_scripts(layout, body)
    assert (code, other_code) == (0, 0), first + second
    assert "Traceback" not in first + second and "299999" in second


def test_an_uncaught_exception_is_told_to_the_others(layout):
    body = """
        if world.rank == 1:
            raise KeyError("weights")
        try:
            world.barrier()
        except coterie.PeerLostError as error:
            print(error.ranks, error.last_error)
    """
    survivor, (trace, _) = run_scripts(layout, body)
    assert survivor == ("[1] KeyError: 'weights'\n", 0), survivor[0] + trace


def test_an_exception_that_a_tool_caught_and_kept_is_not():
    body = """
        import sys

        def as_pytest_does():
            try:
                raise KeyError("caught")
            except KeyError:
                sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()

        if world.rank == 1:
            as_pytest_does()
        else:
            try:
                world.barrier()
            except coterie.PeerLostError as error:
                print(error.ranks, error.last_error)
    """
    assert run_scripts(SHM, body)[0] == ("[1] None\n", 0)
