"""A job whose ranks a test starts one by one, each with an `init` of its own."""

import inspect
import logging
import secrets
import threading
import time
from concurrent.futures import Future

from polling import LONG, eventually
from processes import Processes
from sockets_of import descriptors, tcp_listeners

import coterie


class Meeting(Processes):
    def __init__(self, host, port):
        super().__init__()
        self.port, self.address, self.token = port, f"{host}:{port}", secrets.token_hex()

    def options(self, rank, size, **changes):
        usual = {"address": self.address, "token": self.token, "timeout": 30}
        return {"rank": rank, "size": size} | usual | changes

    def rank(self, rank, size, fn=None, *, host=None, env=None, **changes):
        """A process that calls `init`, and then `fn(world)`: by default it sums rank + 1.

        An error from `init` has the times `.began` and `.ended`, and must leave no descriptor.
        """
        options = self.options(rank, size, **changes)
        return self.start(_run, fn or total, options, host=host, env=env)

    def admitted(self, rank, size, fn=None, *, host=None, **changes):
        """The same, once rank 0 has counted it as present."""
        options = self.options(rank, size, **changes)
        process = self.start(_tell_when_admitted, fn or total, options, host=host)
        process.value()
        process.resume()
        return process

    def ranks(self, size, fn=None, *, hosts=None, **changes):
        hosts = hosts or [None] * size
        return [self.rank(rank, size, fn, host=hosts[rank], **changes) for rank in range(size)]


def total(world):
    return world.all_reduce(world.rank + 1)


def values(processes):
    return [process.value() for process in processes]


def wait_until_listening(first):
    return eventually(lambda: tcp_listeners(first.pid), LONG)


def checked_init(**options):
    coterie.init(rank=0, size=1).close()  # The memory behind Group.empty stays, for all worlds.
    before, began = descriptors(), time.monotonic()
    try:
        return coterie.init(**options)
    except BaseException as error:
        error.began, error.ended = began, time.monotonic()
        # Not a join, which raises for a thread that Ctrl-C caught as it was being started.
        eventually(lambda: threading.active_count() == 1, LONG)
        assert descriptors() == before, f"init turned {before} into {descriptors()}"
        raise


def _tell_when_admitted(fn, options):
    admitted, outcome = threading.Event(), Future()

    class Watcher(logging.Handler):
        def emit(self, record):
            if "has reached rank 0" in record.getMessage():
                admitted.set()

    def run():
        try:
            with coterie.init(**options) as world:
                outcome.set_result(fn(world))
        except Exception as error:
            outcome.set_exception(error)

    logging.getLogger("coterie").addHandler(Watcher())
    logging.getLogger("coterie").setLevel("DEBUG")
    threading.Thread(target=run, daemon=True).start()
    yield admitted.wait()
    return outcome.result()


def _run(fn, options):
    with checked_init(**options) as world:
        result = fn(world)
        return (yield from result) if inspect.isgenerator(result) else result
