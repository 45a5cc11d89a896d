"""Processes that a test starts one by one, for what happens before and during `init`."""

import contextlib
import inspect
import multiprocessing
import os
import pickle
import sys
import time
import traceback

import cloudpickle
import harness  # noqa: F401  It tells the fork server what to load.
import pytest
from faulting import stop

_context = multiprocessing.get_context("forkserver")
_PATIENCE = 40


class Process:
    """Runs `fn(*args, **options)`. A generator stops at each `yield` until it is resumed."""

    def __init__(self, fn, args, options, host, env):
        for module in (each.__module__ for each in (fn, *args) if inspect.isfunction(each)):
            if module.rpartition(".")[2].startswith("test_"):
                cloudpickle.register_pickle_by_value(sys.modules[module])
        self._pipe, theirs = _context.Pipe()
        task = cloudpickle.dumps((fn, args, options))
        self._process = _context.Process(target=_main, args=(task, host, env, theirs))
        self._process.start()
        theirs.close()
        self.pid = self._process.pid
        self.time = None  # When it produced what was last read, by time.monotonic.

    def value(self, patience=_PATIENCE):
        """What it yields or returns next."""
        value, trace = self._read(patience)
        if trace:
            pytest.fail(trace, pytrace=False)
        return value

    def error(self, kind, patience=_PATIENCE):
        """What it raises next, which must be a `kind`."""
        value, trace = self._read(patience)
        if not trace or not isinstance(value, kind):
            pytest.fail(f"expected {kind}, but got {trace or repr(value)}", pytrace=False)
        return value

    def resume(self, value=None):
        self._pipe.send(value)

    def speaks_by(self, deadline):
        return self._pipe.poll(max(0, deadline - time.monotonic()))

    def freeze(self):
        stop(self.pid)

    def signal(self, number):
        """Returns the time of sending."""
        now = time.monotonic()
        os.kill(self.pid, number)
        return now

    def close(self):
        self._process.kill()
        self._process.join()
        self._process.close()
        self._pipe.close()

    def _read(self, patience):
        if not self._pipe.poll(patience):
            pytest.fail(f"process {self.pid} hangs", pytrace=False)
        value, trace, self.time = pickle.loads(self._pipe.recv_bytes())
        return value, trace


class Processes(contextlib.ExitStack):
    """Kills on exit whatever it started."""

    def start(self, fn, *args, host=None, env=None, **options):
        """`host` is a netns.Host. In `env`, None removes a variable."""
        process = Process(fn, args, options, host, env or {})
        self.callback(process.close)
        return process


def _main(task, host, env, pipe):
    def say(value, trace=""):
        pipe.send_bytes(cloudpickle.dumps((value, trace, time.monotonic())))

    try:
        if host is not None:
            host.enter()
        for name, value in env.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: str(value)})
        fn, args, options = pickle.loads(task)
        result = fn(*args, **options)
        if inspect.isgenerator(result):
            try:
                say(next(result))
                while True:
                    say(result.send(pipe.recv()))
            except StopIteration as end:
                result = end.value
        say(result)
    except BaseException as error:
        known = isinstance(error, Exception | KeyboardInterrupt)
        say(error if known else Exception(error), traceback.format_exc())
