"""A process of the soak: it calls, recovers, and joins again if it was left out.

It tells the supervisor what happens as tuples, and rests between rounds until it gets a Round.
"""

import collections
import contextlib
import dataclasses
import faulthandler
import gc
import os
import pathlib
import time

from soak import calls, messages
from sockets_of import descriptors

import coterie
from coterie import _native
from coterie._recovery import growth

CALM = "calm"  # From the supervisor: the fault is over, and was too short to break anything.
_CALLS_IN_A_BATCH = 4
_CHECKED = collections.Counter({"checked results": _CALLS_IN_A_BATCH})
_LOSSES = (coterie.PeerLostError, coterie.DeadlineError)


@dataclasses.dataclass(frozen=True)
class Round:
    """A `timeout` is short only if nothing else would end the calls: it would hide a hang."""

    seed: str
    timeout: float | None = None
    focus: str = ""  # Of calls.FOCUSES.


class Leak(AssertionError):
    pass


class Member:
    """`options` are those of `init`, and `addresses` those for `join`.

    `extra` has kinds of call that each batch ends with.
    """

    def __init__(self, pipe, options, addresses, round, extra):
        self.pipe, self.options, self.addresses, self.round = pipe, options, addresses, round
        self.group, self.lent, self.extra = None, [], extra
        self.faults = collections.Counter()
        messages.handle_interrupts()

    def live(self, rank):
        """Without a `rank` it is a newcomer."""
        with coterie.init(rank=0, size=1) as alone:  # What this sets up stays, for all worlds.
            alone.window(alone.zeros(1)).close()
            calls.Caller(alone, "", None, []).run(len(self.extra), self.extra)
        at_first = _holdings()
        while True:
            if rank is None:
                limits = {name: self.options[name] for name in ("timeout", "token")}
                self.group = coterie.join(self.addresses, **limits)
            else:
                self.group, rank = coterie.init(rank=rank, **self.options), None
            is_over = self._take_part()
            # A rank that was cut off learns here that what it had sent is lost.
            with contextlib.suppress(*() if is_over else [coterie.PeerLostError]):
                self.group.close()
            self.group = None
            calls.check_lent(self.lent)
            while growth._old_worlds:
                growth._old_worlds.pop().close()
            if leaked := _leaked(at_first, self.options["timeout"] / 20):
                faulthandler.dump_traceback(2)
                works = [repr(work) for work in _native.unsettled_works()]
                raise Leak(f"leak, with all groups closed: {dict(leaked)}, under way: {works}")
            if is_over:
                return self._tell("done")

    def _take_part(self):
        """Returns whether the job is over, or else goes on without this process."""
        is_calm = True
        while True:
            try:
                self._work(is_calm)
                calls.check_lent(self.lent)
                self._tell("rests", self.group.generation, _pids(self.group))
                while (order := self.pipe.recv()) == CALM:
                    pass
                if order is None:
                    return True
                self.round, is_calm = order, False
                self._tell("began")
            except (*_LOSSES, coterie.ClosedError) as error:
                self._tell("failed", _kind_of(error), str(error))
                if not self._shrink():
                    return False
                # On a busy machine a short timeout can pass before the fault.
                is_calm |= self.group.size < self.options["size"]

    def _work(self, is_calm):
        """After a fault, one batch at each size. Before it, as many as there is time for."""
        if self.group.size < self.options["size"]:
            self._batch("short", None)
            self._move_to(self.group.grow(min_size=self.options["size"]))
        timeout = None if is_calm else self.round.timeout
        for number in range(10**9):
            self._batch(f"{is_calm}{number}", timeout)
            # A rank that is late for this is left out, so it must outlast a call's timeout.
            verdict = self.group.agree(is_calm or self.pipe.poll(), timeout=timeout and timeout + 4)
            key = self.round.seed, self.group.generation, is_calm, number
            self._tell("agreed", key, verdict, tuple((self.faults + _CHECKED).items()))
            self.faults.clear()
            if verdict:
                return

    def _batch(self, name, timeout):
        seed = f"{self.round.seed}/{self.group.generation}/{name}"
        caller = calls.Caller(self.group, seed, timeout, self.lent)
        caller.run(_CALLS_IN_A_BATCH, calls.FOCUSES.get(self.round.focus))
        caller.run(len(self.extra), self.extra)
        self.faults += caller.faults

    def _shrink(self):
        try:
            self._move_to(self.group.shrink())
        except (coterie.ClosedError, coterie.PeerLostError) as error:
            self._tell("left out", type(error).__name__, str(error))
            return False
        return True

    def _move_to(self, group):
        self.group.close()
        self.group = group
        self._tell("moved", group.generation, _pids(group))

    def _tell(self, *event):
        self.pipe.send(event)


def _kind_of(error):
    """A peer that meets a loss first closes its window, and this rank may hear only of that."""
    is_echo = isinstance(error, coterie.ClosedError) and error._by_peer
    return "PeerLostError" if is_echo else type(error).__name__


def _pids(group):
    return tuple(group._directory.members[rank].pid for rank in group._ranks)


def _leaked(at_first, seconds):
    """Coterie's threads free the arrays of calls that nobody waited for, and end when idle."""
    deadline = time.monotonic() + seconds
    while (leaked := _holdings() - at_first) and time.monotonic() < deadline:
        time.sleep(0.2)
    return leaked


def _holdings():
    gc.collect()
    held = collections.Counter(f"descriptor {each.partition(':[')[0]}" for each in descriptors())
    held["shared mapping"] = pathlib.Path("/proc/self/maps").read_text().count(" rw-s ")
    for thread in os.listdir("/proc/self/task"):
        try:
            stat = pathlib.Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(")")[2]
            children = pathlib.Path(f"/proc/self/task/{thread}/children").read_text().split()
        except OSError:
            continue
        # A thread that has been joined is listed for a moment longer, with PF_EXITING.
        held["thread"] += not int(stat.split()[6]) & 4
        held["child process"] += len(children)
    return held
