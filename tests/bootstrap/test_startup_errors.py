"""Start-up explains itself. Every failed init here is also checked to leave no descriptor."""

import contextlib
import logging
import logging.handlers
import math
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import time

import pytest
from meetings import checked_init, total, values, wait_until_listening
from polling import LONG, eventually
from sockets_of import descriptors, tcp_connections, unix_listeners

import coterie
from coterie import CoterieError, DeadlineError, MismatchError, PeerLostError, _native
from coterie._bootstrap import rendezvous
from coterie._bootstrap.client import RendezvousClient
from coterie._bootstrap.server import RendezvousServer


def join_on_cue(options):
    yield
    checked_init(**options)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_ranks_start_in_any_order(job, order):
    ranks = []
    for rank in order:
        if ranks:
            eventually(lambda: unix_listeners(ranks[-1].pid), LONG)
        ranks.append(job.rank(rank, 3))
    assert values(ranks) == [6, 6, 6]


def test_a_taken_port_is_named_on_both_sides(job):
    with socket.create_server(("127.0.0.1", job.port)) as other:
        error = job.rank(0, 2).error(CoterieError)
        assert "port is taken" in str(error) and job.address in str(error)

        joiner = job.rank(1, 2)
        with other.accept()[0] as connection:
            connection.sendall(b"220 mail.example ESMTP ready\r\n")
            error = joiner.error(CoterieError)
        assert f"port is taken: another program listens at {job.address}" in str(error)

        error = job.rank(1, 2, timeout=0.3).error(DeadlineError)
        assert "port may be taken" in str(error) and error.ranks == [0]


def test_a_second_rank_0_is_refused_and_harms_nothing(job):
    first = job.rank(0, 2)
    wait_until_listening(first)
    assert "second rank 0" in str(job.rank(0, 2).error(CoterieError))
    assert values([job.rank(1, 2), first]) == [3, 3]


def test_a_duplicate_rank_names_both_processes_to_everyone(job):
    latecomer = job.start(join_on_cue, job.options(2, 3))
    latecomer.value()
    first, twins = job.rank(0, 3), [job.rank(1, 3), job.rank(1, 3)]
    errors = [twin.error(MismatchError) for twin in twins]
    latecomer.resume()
    for error in [*errors, latecomer.error(MismatchError), first.error(MismatchError)]:
        assert "two processes claim to be rank 1" in str(error) and error.ranks == [1]
        assert all(f"pid {twin.pid} on {socket.gethostname()}" in str(error) for twin in twins)


@pytest.mark.parametrize(("rank", "size"), [(1, 2), (5, 8)])
def test_differing_sizes_are_named(job, rank, size):
    for process in [job.rank(0, 3), job.admitted(2, 3), job.rank(rank, size)]:
        error = process.error(MismatchError)
        assert "disagree about the job's size" in str(error)
        assert error.calls == {0: "size=3", rank: f"size={size}"}


def test_differing_protocol_versions_are_named(job):
    def newer(options):
        _native.PROTOCOL_VERSION += 1
        checked_init(**options)

    version = _native.PROTOCOL_VERSION
    for process in [job.rank(0, 2), job.start(newer, job.options(1, 2))]:
        error = process.error(MismatchError)
        assert "different versions of Coterie" in str(error)
        assert error.calls == {rank: f"protocol version {version + rank}" for rank in (0, 1)}


def test_a_rank_can_start_again_at_once_after_a_mismatch(job):
    def twice(options, first_size):
        with pytest.raises(MismatchError):
            coterie.init(**options | {"size": first_size})
        with coterie.init(**options) as world:
            return total(world)

    assert values([job.start(twice, job.options(r, 2), 2 + r) for r in (0, 1)]) == [3, 3]


def test_differing_transports_are_named(job):
    for process in [job.rank(0, 2), job.rank(1, 2, transport="tcp")]:
        calls = process.error(MismatchError).calls
        assert calls == {0: "init(transport='auto')", 1: "init(transport='tcp')"}


def test_shared_memory_is_refused_across_hosts(job):
    ranks = [job.rank(r, 3, transport="shm", env={"_COTERIE_HOST": "aab"[r]}) for r in range(3)]
    for process in ranks:
        assert "shares no memory with rank 2" in str(process.error(CoterieError))


@pytest.mark.parametrize("impatient", [0, 2])
def test_ranks_that_never_came_are_named_to_all_who_did(job, impatient):
    timeouts = {0: 30, 2: 30} | {impatient: 1}
    ranks = [job.start(join_on_cue, job.options(r, 5, timeout=t)) for r, t in timeouts.items()]
    values(ranks)
    for process in ranks:
        process.resume()
    for rank, process in zip(timeouts, ranks, strict=True):
        error = process.error(DeadlineError)
        assert error.ranks == [1, 3, 4]
        assert f"ranks 1, 3 and 4 had not joined {job.address} after 1 s" in str(error)
        assert rank != impatient or 1 <= error.ended - error.began < 2


@pytest.mark.parametrize("timeout", [0, 0.3])
def test_a_rank_0_that_never_came_is_named(job, timeout):
    error = job.rank(1, 2, timeout=timeout).error(DeadlineError)
    assert error.ranks == [0] and job.address in str(error) and "refused" in str(error)
    assert timeout <= error.ended - error.began < timeout + 1


def test_a_timeout_that_passes_just_as_the_last_rank_comes_harms_nothing(job):
    def slow_to_answer(options):
        stop_listening = RendezvousServer._stop_listening

        def stop_once_the_joiner_is_impatient(self):
            if not self.met:
                select.select([self._members[1].connection], [], [])
            stop_listening(self)

        RendezvousServer._stop_listening = stop_once_the_joiner_is_impatient
        with coterie.init(**options) as world:
            return world.all_reduce(1)

    first = job.start(slow_to_answer, job.options(0, 2))
    wait_until_listening(first)
    joiner = job.rank(1, 2, lambda world: world.all_reduce(1, timeout=30), timeout=0.5)
    assert values([first, joiner]) == [2, 2]


def test_a_frozen_rank_0_is_named(job):
    first = job.rank(0, 3)
    wait_until_listening(first)
    joiner = job.admitted(1, 3, timeout=1)
    first.freeze()
    error = joiner.error(DeadlineError)
    assert error.ranks == [0] and "frozen" in str(error)


def test_a_rank_that_freezes_after_joining_is_named(job):
    def join(options):
        rendezvous.SETTLING_TIME = 0.1
        if options["rank"] == 1:
            coterie._bootstrap.startup._host = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
        checked_init(**options)

    job.start(join, job.options(1, 2))
    error = job.start(join, job.options(0, 2, timeout=1.5)).error(DeadlineError)
    assert error.ranks == [1] and "frozen" in str(error)


@pytest.mark.parametrize(("rank", "awaited"), [(0, "ranks 1 and 2 to join"), (1, "rank 0 of")])
def test_a_long_wait_logs_one_warning(job, rank, awaited):
    def wait(options):
        rendezvous.WARN_AFTER = 0.05
        log = logging.handlers.BufferingHandler(100)
        logging.getLogger("coterie").addHandler(log)
        with pytest.raises(DeadlineError):
            coterie.init(**options)
        return [record.getMessage() for record in log.buffer]

    (warning,) = job.start(wait, job.options(rank, 3, timeout=0.7)).value()
    assert f"in init for {awaited} {job.address}" in warning


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_while_others_are_awaited_is_named_within_a_second(job, victim):
    ranks = [job.rank(0, 4, timeout=math.inf), job.admitted(1, 4), job.admitted(2, 4)]
    dead = ranks.pop(victim)
    killed = dead.signal(signal.SIGKILL)
    for process in ranks:
        error = process.error(PeerLostError)
        assert error.ranks == [victim] and process.time - killed < 1
        assert victim == 0 or (error.pid, error.host) == (dead.pid, socket.gethostname())


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_that_dies_after_any_round_is_named(job, victim, transport):
    def die(options, rounds):
        side = RendezvousClient if options["rank"] else RendezvousServer
        all_gather, done = side.all_gather, []

        def gather_and_count(*args):
            done.append(all_gather(*args))
            if len(done) == rounds:
                os.kill(os.getpid(), signal.SIGKILL)
            return done[-1]

        side.all_gather = gather_and_count
        coterie.init(**options)

    for rounds in range(1, 5 if transport == "tcp" else 3):
        job.start(die, job.options(victim, 4, transport=transport), rounds)
        others = [job.rank(r, 4, transport=transport) for r in range(4) if r != victim]
        for process in others:
            assert process.error(PeerLostError).ranks == [victim], f"after round {rounds}"


@pytest.mark.parametrize("state", ["hosting", "refused", "unanswered", "queued", "admitted"])
def test_ctrl_c_ends_init_within_a_second(job, state):
    with contextlib.ExitStack() as stack:
        if state in ("unanswered", "queued"):
            stack.enter_context(socket.create_server(("127.0.0.1", job.port), backlog=0))
        if state == "queued":  # The listener's queue is full, so connect itself waits.
            stack.enter_context(socket.create_connection(("127.0.0.1", job.port)))
        if state == "admitted":
            wait_until_listening(job.rank(0, 3))
        process = job.rank(int(state != "hosting"), 3, timeout=math.inf)
        connects = state in ("unanswered", "admitted")
        eventually(lambda: (tcp_connections if connects else unix_listeners)(process.pid), LONG)
        time.sleep(0.1)
        pressed = process.signal(signal.SIGINT)
    assert process.error(KeyboardInterrupt).ended - pressed < 1


@pytest.mark.parametrize("leaver", [0, 2])
def test_a_rank_that_exits_before_init_ends_the_job_even_with_status_0(tmp_path, leaver):
    script = tmp_path / "main.py"
    script.write_text(
        "import os, sys, coterie\n"
        f"if os.environ['RANK'] == '{leaver}': sys.exit(0)\n"
        "coterie.init(timeout=float('inf'))\n"
    )
    command = [sys.executable, "-m", "coterie", "run", "-n", "3", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert f"rank {leaver} (pid" in done.stderr.partition("coterie: ")[2]
    assert f"PeerLostError: rank {leaver} exited with status 0 before the job" in done.stderr


def test_a_rank_0_that_is_out_of_descriptors_says_so(job):
    def cramped(options):
        most = len(descriptors()) + 12
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        hoard = []
        with contextlib.suppress(OSError):
            while True:
                hoard.append(os.dup(0))
        for fd in hoard[:5]:  # For its four sockets and its selector.
            os.close(fd)
        coterie.init(**options)

    first = job.start(cramped, job.options(0, 2))
    job.rank(1, 2)
    assert "ulimit -n" in str(first.error(CoterieError))


def test_the_limit_on_descriptors_is_raised_to_fit(job):
    def cramped(options):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (600, hard))
        with contextlib.suppress(OSError):
            while True:
                os.dup(0)
        with coterie.init(**options) as world:
            return total(world)

    assert values([job.start(cramped, job.options(r, 2)) for r in (0, 1)]) == [3, 3]
