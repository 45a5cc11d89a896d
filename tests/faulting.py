"""What the ranks of a fault test need: a way around Coterie to signal, and ways to go wrong."""

import contextlib
import ctypes
import os
import signal
import threading
import time

import numpy as np


class Board:
    """Named moments that ranks post in a directory. The monotonic clock is the machine's."""

    def __init__(self, directory):
        self.directory = directory

    def post(self, name):
        # A link appears together with its target, which a file's contents would not.
        os.symlink(repr(time.monotonic()), self.directory / name)

    def when(self, name):
        """Waits until it is posted."""
        deadline = time.monotonic() + 30
        while not (self.directory / name).is_symlink():
            assert time.monotonic() < deadline, f"nobody posted {name!r}"
            time.sleep(0.005)
        return float(os.readlink(self.directory / name))

    def since(self, name):
        return time.monotonic() - self.when(name)

    def meet(self, name, rank, ranks):
        """A barrier among `ranks`. Returns when the last of them came."""
        self.post(f"{name}.{rank}")
        return self.last(name, ranks)

    def last(self, name, ranks):
        return max(self.when(f"{name}.{rank}") for rank in ranks)


def others(world, *but):
    return [rank for rank in range(world.size) if rank not in but]


def twin(world):
    """A new group of the same ranks, to be broken."""
    return world.subgroup(range(world.size))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def stop(pid):
    """Returns once all of the process's threads have stopped."""
    os.kill(pid, signal.SIGSTOP)
    for thread in os.listdir(f"/proc/{pid}/task"):
        with contextlib.suppress(FileNotFoundError):
            while state_of(pid, thread) != "T":
                time.sleep(0.001)


def state_of(pid, thread):
    with open(f"/proc/{pid}/task/{thread}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0]


def hold_gil(seconds):
    """Sleeps, and lets no other Python thread run."""
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def later(seconds, action, *args):
    timer = threading.Timer(seconds, action, args)
    timer.start()
    return timer


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.005)


def _exchange(group, **options):
    ahead, behind = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    return group.exchange({ahead: np.ones(2)}, [behind], **options)


COLLECTIVES = {
    "all_reduce": lambda g, **k: g.all_reduce(np.ones(4), **k),
    "large all_reduce": lambda g, **k: g.all_reduce(np.ones(40_000), **k),
    "shared all_reduce": lambda g, **k: g.all_reduce(x := g.zeros(40_000), out=x, **k),
    "all_reduce_many": lambda g, **k: g.all_reduce_many([np.ones(2), np.arange(3)], **k),
    "reduce": lambda g, **k: g.reduce(np.ones(4), **k),
    "reduce_scatter": lambda g, **k: g.reduce_scatter(np.ones(g.size), **k),
    "scan": lambda g, **k: g.scan(np.ones(4), **k),
    "all_gather": lambda g, **k: g.all_gather(np.ones(4), **k),
    "gather": lambda g, **k: g.gather(np.ones(4), **k),
    "scatter": lambda g, **k: g.scatter(np.ones(g.size), **k),
    "broadcast": lambda g, **k: g.broadcast(np.ones(4), **k),
    "all_to_all": lambda g, **k: g.all_to_all(np.ones(g.size), **k),
    "shift": lambda g, **k: g.shift(np.ones(4), **k),
    "exchange": _exchange,
    "barrier": lambda g, **k: g.barrier(**k),
    "broadcast_object": lambda g, **k: g.broadcast_object("a", **k),
    "all_gather_object": lambda g, **k: g.all_gather_object("a", **k),
    "gather_object": lambda g, **k: g.gather_object("a", **k),
    "scatter_object": lambda g, **k: g.scatter_object(["a"] * g.size, **k),
    "split": lambda g, **k: g.split(0, **k),
}
