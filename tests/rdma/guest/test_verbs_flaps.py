"""The RDMA link goes away for a while, or for good, and TCP stays well."""

import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from faulting import busy_twin, later
from meetings import checked_init, values
from numpy.testing import assert_array_equal
from on_verbs import limit_locked_memory, out_of_locked_memory, transports

import coterie


@pytest.fixture
def start(change, job):  # The ranks must end first: deleting a device waits for its users.
    """Starts two ranks whose devices are the ends of a veth pair. Their TCP takes the loopback.

    They have all run `fn` up to its first `yield` when this returns.
    """
    change("ip link add v0 mtu 4200 type veth peer v1 mtu 4200", "ip link delete v0")
    for end in range(2):
        change(
            f"ip address add 10.90.0.{end + 1}/24 dev v{end} && ip link set v{end} up && "
            f"rdma link add wire{end} type rxe netdev v{end}",
            f"rdma link delete wire{end}",
        )
    mend()

    def rank(fn, options):
        limit_locked_memory(256 << 20)
        with checked_init(**options) as world:
            return (yield from fn(world))

    def both(fn, **options):
        envs = [{"_COTERIE_HOST": r, "COTERIE_INTERFACE": f"v{r}"} for r in range(2)]
        ranks = [job.start(rank, fn, job.options(r, 2, **options), env=envs[r]) for r in range(2)]
        values(ranks)
        return ranks

    return both


def accept_local(flag):
    for end in range(2):
        Path(f"/proc/sys/net/ipv4/conf/v{end}/accept_local").write_text(f"{flag}\n")


def cut():
    """Each end drops what comes from the other, whose address is also this machine's."""
    accept_local(0)


def mend():
    accept_local(1)


def cut_and_forget():
    """Rank 0's ibv_modify_qp then waits a second for rank 1's address, and gives ETIMEDOUT.

    Rank 1 is told rank 0's, since its question would be an answer too.
    """
    cut()
    hardware = Path("/sys/class/net/v0/address").read_text().strip()
    for command in ["flush dev v0 nud all", f"replace 10.90.0.1 lladdr {hardware} dev v1"]:
        subprocess.run(["ip", "neighbour", *command.split()], check=True)


def resume(ranks):
    for rank in ranks:
        rank.resume()
    return ranks


def test_a_flap_is_outlasted_a_death_shows_at_once_and_a_cut_after_half_a_minute(start):
    """Three jobs share one cut, to save time. Each begins to need the link at another moment."""

    def wait(world):
        world.send(0, 1 - world.rank)
        world.recv(1 - world.rank)
        world.barrier()
        yield
        world.recv(1 - world.rank, timeout=600)

    def reduce(world):
        yield
        world.all_reduce(1, timeout=600)

    def use_all(world):
        other, x = 1 - world.rank, np.arange(5000)
        win, counter = world.window(np.zeros_like(x)), world.window(np.zeros(1))
        world.send(0, other)
        world.recv(other)
        world.barrier()
        yield
        works = [world.send(x, other, async_op=True), win.put(x, other, async_op=True)]
        works.append(counter.fetch_add(1, other, async_op=True))  # This opens a connection.
        assert_array_equal(world.all_reduce(x), 2 * x)
        assert_array_equal(world.recv(other), x)
        coterie.wait_all(works)
        assert_array_equal(win.get(np.zeros_like(x), other), x)
        world.barrier()
        return transports(world)

    doomed, bereaved, flapping = start(wait), start(reduce), start(use_all, timeout=60)
    cut()
    began = time.monotonic()
    resume([*doomed, bereaved[0]])
    assert not bereaved[0].speaks_by(began + 2)
    killed = bereaved[1].signal(signal.SIGKILL)
    assert "RDMA" not in str(bereaved[0].error(coterie.PeerLostError))
    assert bereaved[0].time - killed < 3

    assert not doomed[0].speaks_by(began + 19)
    flap_began = time.monotonic()
    resume(flapping)
    errors = [rank.error(coterie.PeerLostError) for rank in doomed]
    assert not flapping[0].speaks_by(flap_began + 11)  # Longer than TCP's keep-alive waits.
    mend()
    assert [error.ranks for error in errors] == [[1], [0]]
    assert all("RDMA requests got no answer" in str(error) for error in errors), errors
    assert doomed[0].time - began > 25
    assert values(flapping) == [["verbs"]] * 2


def test_a_connection_that_times_out_is_tried_again_and_holds_up_nothing_else(start):
    def rank(world):
        yield
        other = 1 - world.rank
        works = [world.send(7, other, async_op=True), world.recv(other, async_op=True)]
        began = last = time.monotonic()
        held_up = 0.0
        while world.agree(last < began + 3):  # This needs the service threads, and their locks.
            last, before = time.monotonic(), last
            held_up += last - before if last - before > 0.9 else 0
        assert held_up < 1.8 and not works[1].done()
        yield
        return coterie.wait_all(works)[1], transports(world)

    ranks = start(rank)
    cut_and_forget()
    values(resume(ranks))
    mend()
    assert values(resume(ranks)) == [(7, ["verbs"])] * 2


def test_a_connection_that_always_times_out_stays_on_tcp_within_the_deadline(start):
    def rank(world):
        yield
        return transports(world), world._directory.reach.of(1 - world.rank)[2]

    cut_and_forget()
    for found, obstacle in values(resume(start(rank, timeout=8))):
        assert found == ["tcp"] and obstacle.endswith("failed: Connection timed out")


def test_a_window_tries_again_too_and_is_served_if_only_one_end_connects(start):
    def rank(world):
        other = 1 - world.rank
        with out_of_locked_memory():
            on_tcp = busy_twin(world)
        routes = []
        for is_mended_in_time in (True, False):
            yield
            if is_mended_in_time and world.rank == 0:
                later(1.2, mend)
            with on_tcp.window(array := np.zeros(1)) as win:
                mend()
                win.put(5.0, other)
                on_tcp.barrier()
                assert array == 5
                routes.append(win._routes()[other])
        yield
        return routes

    ranks = start(rank)
    for _ in range(2):
        cut_and_forget()
        values(resume(ranks))
    assert values(resume(ranks)) == [["verbs", "served"]] * 2


def test_what_travels_as_a_message_waits_for_the_writes_before_it(start):
    """The messages take TCP, so only the origin keeps them from passing a write that is cut off."""

    def rank(world):
        other, x = 1 - world.rank, np.full(100, 7)
        arrays = np.zeros((4, 100), int)
        notified, fetched, accumulated, unwritten = windows = [*map(world.window, arrays)]
        for win in windows:
            assert win._routes()[other] == "verbs"
            win.put(0, other)
        with out_of_locked_memory():
            unwritten.fetch_add(0, other)
            world.barrier()
        yield
        if world.rank == 0:
            first, last = notified.batch(1), unwritten.batch(1)
            first.put(x, 0)
            first.notify()
            last.notify()
            works = [
                first.submit(),
                fetched.put(x, 1, async_op=True),
                fetched.fetch_add(1, 1, async_op=True),
                accumulated.put(x, 1, async_op=True),
                accumulated.accumulate(x, 1, async_op=True),
            ]
            last.submit().wait()
            yield
            assert coterie.wait_all(works)[2] == 7
        else:
            unwritten.wait_notify(0)  # By the same channel, and later.
            with pytest.raises(coterie.DeadlineError):
                notified.wait_notify(0, timeout=0.1)
            assert not arrays.any()
            yield
            notified.wait_notify(0)
            assert_array_equal(arrays[0], x)
        world.barrier()
        return arrays[1:3, 0].tolist()

    ranks = start(rank)
    cut()
    values(resume(ranks))
    mend()
    assert values(resume(ranks))[1] == [8, 14]
