"""One job of the soak, seen from outside: it starts the processes, harms them, and judges.

The seed fixes the layout, the faults and the calls, but not where in the calls a fault lands.
"""

import collections
import contextlib
import ctypes
import faulthandler
import gc
import importlib
import logging
import multiprocessing
import multiprocessing.connection
import os
import random
import secrets
import signal
import time
import traceback

import netns
import pytest
from harness import reserved_port
from soak.member import CALM, Member, Round

# The transport, and the host of each place.
LAYOUTS = {
    "shm": ("auto", ["aaa", "aaaa", "aaaaa"]),
    "tcp": ("tcp", ["abc", "abcd", "abacd"]),
    "mixed": ("auto", ["aab", "abac", "abacb", "abacac"]),
    # From nine ranks on, news spreads from rank to rank.
    "large": ("auto", ["a" * 10, "aabbccddee", "abcabcabca"]),
    "torch": ("auto", ["aaa", "aaaa", "abac"]),
}
FAULTS = {
    "kill": 12,
    "pause": 3,
    "freeze": 3,
    "blip": 1,
    "partition": 2,
    "interrupt": 3,
    "cancel": 1,
}
# The ranks count these themselves, since only a call that was broken off is one.
_MANY_TO_A_ROUND = ("interrupt", "cancel")
_NEED_A_NETWORK = ("blip", "partition")
PATIENCE = 45
_PORT = 29500
_SHORT_TIMEOUT = 1.0
_PR_SET_PDEATHSIG = 1

# Unlike the harness, a job forks by itself: many run at once, and each would need a fork server.
_context = multiprocessing.get_context("fork")
for _name in "_recovery.newcomer", "_recovery.runner", "_rma.window", "_sparse.reducing":
    importlib.import_module(f"coterie.{_name}")  # Once, and not in each newcomer.


class Failure(AssertionError):
    pass


def run(seed, kinds, prepare=None, patience=PATIENCE):
    """A job with these faults, as far as it can have them."""
    job = Job(seed, patience, prepare)
    return job.run(kind for kind in kinds if kind in job.possible_faults())


class Process:
    def __init__(self, place, main):
        self.place, self.state = place, None
        self.pipe, theirs = _context.Pipe()
        self.process = _context.Process(target=main, args=(theirs,))
        self.process.start()
        theirs.close()
        self.pid = self.process.pid

    def signal(self, number):
        os.kill(self.pid, number)

    def close(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


class Job(contextlib.ExitStack):
    """Whatever takes longer than `patience` hangs. `prepare()` runs first in each process."""

    def __init__(self, seed, patience=PATIENCE, prepare=None):
        super().__init__()
        self.seed, self.patience, self.prepare = seed, patience, prepare
        self.draw, self.layout = random.Random(seed), list(LAYOUTS)[seed % len(LAYOUTS)]
        self.transport, choices = LAYOUTS[self.layout]
        self.places = self.draw.choice(choices)
        self.counts, self.log = collections.Counter(), collections.deque(maxlen=120)
        self.living, self.verdicts, self.groups = {}, {}, {}
        self.round = Round(str(seed))
        # In this round: who may be left out, and which errors calls may raise.
        self.harmed, self.errors = set(), set()

    def run(self, faults):
        """`faults` yields their kinds, once the job runs. Returns how many of each there were."""
        with self:
            self._meet()
            for number, kind in enumerate(faults):
                self._note(f"round {number}: {kind}")
                getattr(self, f"_{kind}")(f"{self.seed}.{number}")
                self._settle()
                self.counts[kind] += kind not in _MANY_TO_A_ROUND
                self.harmed, self.errors = set(), set()
            self._order(None, self.living.values())
            self._until("the end", lambda: not self.living)
        return +self.counts

    def possible_faults(self):
        return [kind for kind in FAULTS if self.hosts or kind not in _NEED_A_NETWORK]

    def random_fault(self):
        kinds = self.possible_faults()
        return self.draw.choices(kinds, [FAULTS[kind] for kind in kinds])[0]

    # Faults. Each returns when it is over.

    def _kill(self, seed):
        victim = self._any_process()
        self._begin(Round(seed), {"PeerLostError"})
        self._replace(victim)
        self._maybe_kill_another(len(self.places) - 1)

    def _pause(self, seed):
        victim = self._any_process()
        self._begin(Round(seed), set())
        victim.signal(signal.SIGSTOP)
        self._listen(self.draw.uniform(0, 0.3))
        victim.signal(signal.SIGCONT)
        self._order(CALM, self.living.values())

    def _freeze(self, seed):
        victim = self._any_process()
        self._begin(Round(seed, _SHORT_TIMEOUT), {"PeerLostError", "DeadlineError"})
        victim.signal(signal.SIGSTOP)
        self._await_exclusion({victim.pid})
        victim.signal(signal.SIGCONT)

    def _blip(self, seed):
        host = self.draw.choice(list(self.hosts.values()))
        self._begin(Round(seed), set())
        host.cut()
        self._listen(self.draw.uniform(0, 0.3))
        host.mend()
        self._order(CALM, self.living.values())

    def _partition(self, seed):
        small = [name for name in self.hosts if 2 * self.places.count(name) < len(self.places)]
        name = self.draw.choice(small)
        # With no timeout it is the links that must notice, which takes ten seconds.
        timeout = self.draw.choice([_SHORT_TIMEOUT, _SHORT_TIMEOUT, None])
        self._begin(Round(seed, timeout), {"PeerLostError", "DeadlineError"})
        self.harmed = {pid for pid, each in self.living.items() if self.places[each.place] == name}
        self.hosts[name].cut()
        self._await_exclusion(self.harmed)
        self.hosts[name].mend()

    def _interrupt(self, seed):
        self._begin(Round(seed, focus="interrupt"), set())
        for _ in range(150):
            self._any_process().signal(signal.SIGINT)
            self._listen(self.draw.uniform(0, 0.003))
        self._order(CALM, self.living.values())

    def _cancel(self, seed):
        self._begin(Round(seed, focus="cancel"), set())
        self._listen(0.3)
        self._order(CALM, self.living.values())

    def _begin(self, round, errors):
        self.round, self.errors = round, errors
        self._order(round, self.living.values())
        self._until("the start of a round", lambda: all(p.state for p in self.living.values()))
        # On a busy machine, calls with a short timeout may only fail and shrink.
        enough = len(self.verdicts) + len(self.groups) + self.draw.randrange(3)
        self._until("the first calls", lambda: len(self.verdicts) + len(self.groups) >= enough)
        self._listen(self.draw.uniform(0, 0.02))

    def _await_exclusion(self, pids):
        self.harmed = pids

        def is_done():
            return not pids & set(self.groups[max(self.groups)])

        self._until(f"leaving out {sorted(pids)}", is_done)
        self._listen(self.draw.choice([0, 0.01, 0.2]))

    def _maybe_kill_another(self, survivors):
        """It lands in the shrink, the calls after it or the grow, and may hit the newcomer."""
        place, delay = self.draw.randrange(len(self.places)), 0.25 * self.draw.random() ** 2
        if self.draw.random() < 0.4 and survivors > 1:
            self._listen(delay)
            self._replace(next(each for each in self.living.values() if each.place == place))
            self.counts["kill in recovery"] += 1

    def _any_process(self):
        return self.draw.choice(sorted(self.living.values(), key=lambda each: each.place))

    # Processes.

    def _meet(self):
        self.hosts, names, self.extra = {}, sorted(set(self.places)), []
        if self.layout == "torch":
            self.extra = [importlib.import_module("soak.with_torch").through_torch]
        if len(names) > 1:
            with contextlib.suppress(pytest.skip.Exception):
                network = self.enter_context(netns.Network(len(names)))
                self.hosts = dict(zip(names, network.hosts, strict=True))
        if self.hosts:
            address = f"{network.hosts[0].name}:{_PORT}"
            self.addresses = [f"{host.ipv4()}:{_PORT}" for host in network.hosts]
        else:
            address = self.addresses = f"127.0.0.1:{self.enter_context(reserved_port())}"
        self.options = {"size": len(self.places), "address": address, "token": secrets.token_hex()}
        self.options |= {"transport": self.transport, "timeout": 2 * self.patience}
        self.options["trust_network"] = False  # So all that leaves a host goes through TLS.
        self.callback(lambda: [each.close() for each in self.living.values()])
        for place in range(len(self.places)):
            self._start(place, place)
        self._settle()

    def _start(self, place, rank):
        def main(pipe):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            faulthandler.register(signal.SIGUSR1, file=2)
            gc.freeze()
            logging.disable(logging.WARNING)
            os.environ["_COTERIE_HOST"] = self.places[place]
            try:
                if self.hosts:
                    self.hosts[self.places[place]].enter()
                if self.prepare:
                    self.prepare()
                Member(pipe, self.options, self.addresses, self.round, self.extra).live(rank)
            except Exception:
                pipe.send(("raised", traceback.format_exc()))

        process = Process(place, main)
        self.living[process.pid] = process
        self._note(f"{process.pid} starts on host {self.places[place]}")

    def _replace(self, victim):
        self._note(f"{victim.pid} is killed")
        self.living.pop(victim.pid).close()
        self._start(victim.place, None)

    def _order(self, order, processes):
        for process in processes:
            if order != CALM:
                process.state = None
            process.pipe.send(order)

    # Judging.

    def _settle(self):
        """Waits until all rest in one group. One that rests with a dead member must find that."""

        def is_settled():
            for state in {each.state for each in self.living.values()}:
                if state and state[0] == "rests":
                    resting = [each for each in self.living.values() if each.state == state]
                    if set(state[2]) == set(self.living) and len(resting) == len(self.living):
                        return True
                    if not set(state[2]) <= set(self.living):
                        self._order(Round(self.round.seed), resting)
            return False

        self._until("the recovery", is_settled)

    def _until(self, what, condition):
        deadline = time.monotonic() + self.patience
        while not condition():
            if not self._hear(deadline):
                for process in self.living.values():
                    process.signal(signal.SIGUSR1)
                time.sleep(0.2)
                self._fail(f"hang in {what}")

    def _listen(self, seconds):
        deadline = time.monotonic() + seconds
        while self._hear(deadline):
            pass

    def _hear(self, deadline):
        by_pipe = {each.pipe: each for each in self.living.values()}
        left = deadline - time.monotonic()
        ready = multiprocessing.connection.wait(by_pipe, left) if left > 0 else []
        for pipe in ready:
            try:
                event = pipe.recv()
            except (EOFError, ConnectionResetError):
                by_pipe[pipe].process.join()
                event = "raised", f"exit code {by_pipe[pipe].process.exitcode}"
            self._judge(by_pipe[pipe], event)
        return bool(ready)

    def _judge(self, process, event):
        pid, process.state = process.pid, event
        if event[0] != "agreed":
            self._note(f"{pid} {event}")
        match event:
            case "raised", trace:
                self._fail(f"{pid} failed: {trace}")
            case "failed", error, text if pid not in self.harmed and error not in self.errors:
                self._fail(f"{pid} got an error that the fault doesn't explain: {error}: {text}")
            case "left out", _, text if pid not in self.harmed:
                self._fail(f"{pid} was left out though unharmed: {text}")
            case "moved" | "rests", generation, pids:
                if self.groups.setdefault(generation, pids) != pids:
                    self._fail(f"two groups of generation {generation}")
            case "agreed", key, verdict, counts:
                self.counts.update(dict(counts))
                if self.verdicts.setdefault(key, verdict) != verdict:
                    self._fail(f"two verdicts in agreement {key}")
            case ("done",):
                self.living.pop(pid).close()

    def _note(self, text):
        self.log.append(f"{time.monotonic():.3f} {text}")

    def _fail(self, why):
        where = f"seed {self.seed} ({self.layout}, hosts {self.places})"
        raise Failure("\n".join([f"{where}: {why}", "What led up to it:", *self.log]))
