"""A send that has returned is delivered, or close says that it was not. The MTU is 1,500."""

import contextlib
import os
import signal
import time

import netns
import numpy as np
import pytest
from faulting import stop
from meetings import values
from polling import eventually

import coterie


def send_all_that_returns(world):
    world.send(0, 1), world.recv(1)
    yield
    sent = 0
    with contextlib.suppress(coterie.DeadlineError):
        while True:
            world.send(np.full(8000, sent), 1, timeout=0.1)
            sent += 1
    yield sent
    try:
        world.close()
    except coterie.CoterieError as error:
        return type(error), error.ranks, str(error)


def receive_all(world):
    world.recv(0), world.send(0, 0)
    yield
    got = []
    with contextlib.suppress(coterie.PeerLostError):
        while True:
            got.append(int(world.recv(0)[-1]))
    return got


def start(job, network, timeout):
    def rank(world):
        return (receive_all if world.rank else send_all_that_returns)(world)

    ranks = job.ranks(2, rank, hosts=network.hosts, timeout=timeout)
    values(ranks)
    return ranks


def test_close_waits_for_a_receiver_that_is_paused(job):
    with netns.Network(2) as network:
        sender, receiver = start(job, network, timeout=30)
        stop(receiver.pid)
        sender.resume()
        sent = sender.value()
        sender.resume()
        time.sleep(3)
        os.kill(receiver.pid, signal.SIGCONT)
        receiver.resume()
        assert sent > 10 and values([sender, receiver]) == [None, list(range(sent))]


def test_close_raises_at_the_deadline_if_it_stays_paused(job):
    with netns.Network(2) as network:
        sender, receiver = start(job, network, timeout=3)
        stop(receiver.pid)
        sender.resume()
        sender.value()
        sender.resume()
        kind, ranks, message = sender.value()
        assert (kind, ranks) == (coterie.DeadlineError, [1])
        assert "sent to rank 1 of the world are lost" in message


@pytest.mark.slow
@pytest.mark.parametrize(("wakes", "ending"), [(True, "close"), (False, "close"), (False, "drop")])
def test_a_longer_pause_is_waited_out_at_exit(jobs, wakes, ending):
    program = jobs.program("""
        import contextlib
        import numpy as np
        rank, count = int(sys.argv[1]), 0
        world = coterie.init(rank=rank, size=2, address="node0:29500", token="a", timeout=17)
        world.send(0, 1 - rank), world.recv(1 - rank)
        say("ready")
        await_file("stopped")
        with contextlib.suppress(coterie.DeadlineError, coterie.PeerLostError):
            while True:
                world.recv(0) if rank else world.send(np.zeros(8000), 1, timeout=0.1)
                count += 1
        if sys.argv[2] == "close":
            world.close()
        else:  # A background thread drops the last reference.
            world.send(0, 0, async_op=True)
            del world
            time.sleep(0.2)
        say(str(count))
    """)
    with netns.Network(2) as network:
        sender, receiver = (
            jobs.start(*program.command, rank, ending, host=host)
            for rank, host in enumerate(network.hosts)
        )
        eventually(lambda: len(program.said()) == 2, 60)
        stop(receiver.pid)
        (jobs.folder / "stopped").touch()
        eventually(lambda: len(program.said()) == 3, 60)
        if wakes:
            os.kill(receiver.pid, signal.SIGCONT)
            jobs.finish(sender, receiver)
            assert program.said()[0] == program.said()[1]
        else:
            assert sender.wait(60) == 1
            assert "of the world are lost" in (jobs.folder / "output0").read_text()
            receiver.kill()


@pytest.mark.slow
def test_close_raises_if_the_link_is_cut(job):
    with netns.Network(2) as network:
        sender, _ = start(job, network, timeout=600)
        network.hosts[1].cut()
        sender.resume()
        sender.value()
        sender.resume()
        kind, ranks, message = sender.value()
        assert (kind, ranks) == (coterie.PeerLostError, [1]) and "can't be reached" in message


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_receive_from_anyone_notices_a_cut_in_a_large_group(jobs):
    """The rank that is cut off is far from rank 0 in every tree and ring, so they have no link."""
    program = jobs.program("""
        import coterie._world
        size, victim, rank = 260, 131, int(sys.argv[1])
        for child in range(1, size) if rank == 0 else ():
            if child != victim and os.fork() == 0:
                rank = child
                break
        options = {"address": "node0:29500", "token": "a", "transport": "tcp", "timeout": 200}
        world = coterie.init(rank=rank, size=size, **options)
        world.barrier()
        if rank == 0:
            say("ready")
            await_file("cut")
            try:
                world.recv(timeout=100)
            except coterie.PeerLostError as error:
                say(str(error.ranks))
            pathlib.Path("over").touch()
        while not os.path.exists("over"):
            time.sleep(1)
        os._exit(0)
    """)
    with netns.Network(2) as network:
        near, far = network.hosts
        first = jobs.start(*program.command, 0, host=near)
        jobs.start(*program.command, 131, host=far)
        eventually(program.said, 200)
        far.cut()
        (jobs.folder / "cut").touch()
        jobs.finish(first)
    assert program.said() == [["[131]"], ["ready"]]
