"""What the ranks of a fault test need: a way around Coterie to signal, and ways to go wrong."""

import ctypes
import os
import signal
import threading
import time

import numpy as np
from polling import LONG, eventually


class Board:
    """Named moments that ranks post in a directory. The monotonic clock is the machine's."""

    def __init__(self, directory):
        self.directory = directory

    def post(self, name):
        # A link appears together with its target, which a file's contents would not.
        os.symlink(repr(time.monotonic()), self.directory / name)

    def when(self, name):
        """Waits until it is posted."""
        eventually((self.directory / name).is_symlink, 30)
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


def busy_twin(world):
    """A twin that has a channel of its own, and so lends shared arrays. All ranks call this."""
    group = twin(world)
    group.all_reduce(group.zeros(1024))
    group.barrier()
    return group


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def stop(pid):
    """Returns once all of the process's threads have stopped."""
    os.kill(pid, signal.SIGSTOP)
    threads = os.listdir(f"/proc/{pid}/task")
    eventually(lambda: all(state_of(pid, thread) in ("T", None) for thread in threads), LONG)


def state_of(pid, thread=None):
    """The letter that ps shows, or None once it is gone."""
    try:
        with open(f"/proc/{pid}/task/{thread or pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None


def is_alive(pid):
    return state_of(pid) not in (None, "Z")


def hold_gil(seconds):
    """Sleeps, and lets no other Python thread run."""
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def later(seconds, action, *args):
    timer = threading.Timer(seconds, action, args)
    timer.start()
    return timer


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
