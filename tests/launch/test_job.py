"""`Job`, as other parts of Coterie use it."""

import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from coterie._bootstrap.launcher_socket import FIRST_EXTRA_FD
from coterie._launch.job import Job
from coterie._launch.output import Relay
from coterie._launch.sinks import stream_sinks


@pytest.fixture
def relay():
    relay = Relay(*stream_sinks())
    yield relay
    relay.close()


def test_a_job_outlives_the_thread_that_started_it(relay):
    ours, theirs = socket.socketpair()
    code = f"import os; os._exit(os.read({FIRST_EXTRA_FD}, 1)[0])"

    def start():
        job = Job(1, relay)
        job.start(0, [sys.executable, "-c", code], fds=[theirs.fileno()])
        return job

    with ThreadPoolExecutor(1) as pool:
        started = pool.submit(start)
    with ours, theirs, started.result() as job:
        assert not job.wait_until(lambda: not job.running(), 0.1)
        ours.send(bytes([42]))
        assert job.wait_until(lambda: not job.running(), 30)
        assert job.ranks[0].fate == "exited with status 42"


def test_ranks_that_never_read_their_launcher_socket_block_nothing(relay):
    with Job(2, relay) as job:
        job.start(0, ["/bin/sleep", "100"])
        for _ in range(400):  # More departures than a socket holds.
            rank = job.start(1, ["/bin/true"])
            assert job.wait_until(lambda rank=rank: rank.status == 0, 30)
        assert job.running() == [job.ranks[0]]


def test_a_signal_right_after_the_start_is_not_lost(relay):
    with Job(1, relay) as job:
        for _ in range(20):
            rank = job.start(0, ["/bin/sleep", "100"])
            job.stop(signal.SIGTERM, 30)
            assert rank.fate == "was killed by SIGTERM"


def test_a_program_that_cannot_start(capsys):
    relay = Relay(*stream_sinks())
    with Job(1, relay) as job:
        rank = job.start(0, ["/no/such/program"])
        job.wait_until(lambda: not job.running())
    relay.close()
    assert rank.status == 127
    assert "could not start '/no/such/program'" in capsys.readouterr().err
