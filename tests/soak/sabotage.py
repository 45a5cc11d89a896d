"""Ways to break Coterie in one process, each of which the soak must notice."""

import mmap
import socket
import subprocess
import threading
import time

import numpy as np
from soak import calls

import coterie

_kept = []


def _wrap(name, wrapper):
    real = getattr(coterie.Group, name)
    setattr(coterie.Group, name, lambda *args, **options: wrapper(real, *args, **options))


def _at_each_shrink(action):
    _wrap("shrink", lambda real, group: (_kept.append(action()), real(group))[1])


def wrong_element():
    def all_reduce(real, *args, **options):
        result = real(*args, **options)
        if isinstance(result, np.ndarray):
            result.flat[-1] += 1
        return result

    _wrap("all_reduce", all_reduce)


def late_write():
    real = calls.Caller.run

    def run(caller, *args):
        caller.give_up(array := np.zeros(3))
        array[1] = 1
        real(caller, *args)

    calls.Caller.run = run


def _send_small_ones(times):
    def send(real, group, x, *args, **options):
        if np.size(x) > 30 or options.get("tag") != 0 or options.get("async_op"):
            return real(group, x, *args, **options)
        for _ in range(times):
            real(group, x, *args, **options | {"synchronous": False})
        return None

    _wrap("send", send)


def lost_message():
    _send_small_ones(0)


def doubled_message():
    _send_small_ones(2)


def needless_error():
    def fail(*args, **options):
        raise coterie.DeadlineError("made up")

    _wrap("agree", fail)


def hang():
    _at_each_shrink(lambda: time.sleep(1000))


def own_verdict():
    def agree(real, group, flag, **options):
        return real(group, flag, **options) != (group.rank == 0)

    _wrap("agree", agree)


def two_groups():
    def shrink(real, group):
        survivors = real(group)
        return survivors.subgroup([survivors.rank])

    _wrap("shrink", shrink)


def leaked_descriptor():
    _at_each_shrink(socket.socket)


def leaked_thread():
    _at_each_shrink(lambda: threading.Thread(target=time.sleep, args=[1000], daemon=True).start())


def leaked_mapping():
    _at_each_shrink(lambda: mmap.mmap(-1, 1))


def leaked_process():
    _at_each_shrink(lambda: subprocess.Popen(["true"]))
