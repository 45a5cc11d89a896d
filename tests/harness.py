"""Runs a function on real ranks, and tells what became of each, even of those that were killed.

Ranks are forked from a server that has NumPy and Coterie loaded, so a job costs milliseconds.
A job that uses TCP runs at Ethernet's MTU, if this user may make a network namespace.
"""

import contextlib
import dataclasses
import multiprocessing
import multiprocessing.connection
import os
import pickle
import secrets
import socket
import sys
import time
import traceback

import cloudpickle
import netns
import pytest

import coterie

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["harness", "coterie._world", "ml_dtypes", "numpy.testing"])


@dataclasses.dataclass
class Outcome:
    """`exitcode` is set for a rank that ended without returning or raising."""

    value: object = None
    error: BaseException | None = None
    trace: str = ""
    exitcode: int | None = None


@dataclasses.dataclass(frozen=True)
class Layout:
    """A transport, and the host of each rank. A job with more ranks repeats the pattern."""

    transport: str = "auto"
    hosts: str = "a"
    trust_network: bool | None = None
    sysfs: str = ""  # Of a made-up machine, on whose CPU r rank r pretends to run.

    @property
    def uses_tcp(self):
        return self.transport == "tcp" or len(set(self.hosts)) > 1

    def run(self, fn, size, *args, **options):
        """The results of `fn(world, *args)` on `size` ranks, all of which must succeed."""
        outcomes = self.outcomes(fn, size, *args, **options)
        failed = [(rank, o) for rank, o in enumerate(outcomes) if o.error or o.exitcode is not None]
        # A rank that only lost a peer is not the cause.
        failed.sort(key=lambda pair: isinstance(pair[1].error, coterie.PeerLostError))
        if failed:
            rank, outcome = failed[0]
            pytest.fail(f"rank {rank}: {outcome.trace or outcome.exitcode}", pytrace=False)
        return [outcome.value for outcome in outcomes]

    def outcomes(self, fn, size, *args, timeout=20, abandon=(), limit=90):
        """Each rank's Outcome. The ranks in `abandon` are killed once the others have ended."""
        module = sys.modules.get(fn.__module__)
        if module is not None:
            cloudpickle.register_pickle_by_value(module)
        task = cloudpickle.dumps((fn, args))
        network = netns.loopback() if self.uses_tcp else None
        with reserved_port(network) as port:
            options = {"size": size, "address": f"127.0.0.1:{port}", "token": secrets.token_hex()}
            options |= {"transport": self.transport, "trust_network": self.trust_network}
            ranks = []
            try:
                for rank in range(size):
                    reader, writer = _context.Pipe(duplex=False)
                    host = self.hosts[rank % len(self.hosts)]
                    place = {"_COTERIE_HOST": host}
                    if self.sysfs:
                        place["_COTERIE_MACHINE"] = f"{self.sysfs}:{rank}"
                    work = (task, {**options, "rank": rank}, timeout, place, network, writer)
                    process = _context.Process(target=_rank, args=work)
                    process.start()
                    writer.close()
                    ranks.append((process, reader))
                return _collect(ranks, set(abandon), time.monotonic() + limit)
            finally:
                for process, reader in ranks:
                    process.kill()
                    process.join()
                    reader.close()


SHM = Layout()
TCP = Layout("tcp")
# Six ranks make hosts of 3, 1 and 2. They interleave, so two ranks already span hosts.
MIXED = Layout(hosts="abacac")
TRUSTED = dataclasses.replace(MIXED, trust_network=True)
LAYOUTS = {"shm": SHM, "tcp": TCP, "mixed": MIXED}


@contextlib.contextmanager
def reserved_port(network=None):
    """A port that a listener can take, and that nothing else gets meanwhile."""
    with netns.visit(network):
        holder = socket.socket()
    with holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def _rank(task, options, timeout, place, network, writer):
    netns.join(network)
    os.environ.update(place)
    try:
        fn, args = pickle.loads(task)
        with coterie.init(**options, timeout=timeout) as world:
            outcome = Outcome(fn(world, *args))
    except BaseException as error:
        known = isinstance(error, Exception | KeyboardInterrupt | SystemExit)
        outcome = Outcome(None, error if known else Exception(error), traceback.format_exc())
    writer.send_bytes(cloudpickle.dumps(outcome))


def _collect(ranks, abandon, deadline):
    outcomes = [Outcome() for _ in ranks]
    waiting = {reader: rank for rank, (_, reader) in enumerate(ranks) if rank not in abandon}
    while waiting:
        ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
        if not ready:
            pytest.fail(f"ranks {sorted(waiting.values())} hang", pytrace=False)
        for reader in ready:
            rank = waiting.pop(reader)
            try:
                outcomes[rank] = pickle.loads(reader.recv_bytes())
            except EOFError:
                process = ranks[rank][0]
                process.join()
                outcomes[rank].exitcode = process.exitcode
    return outcomes
