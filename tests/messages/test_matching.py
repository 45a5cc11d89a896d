"""Wildcards, envelopes, synchronous sends, and long queues."""

import random

import numpy as np
import pytest

import coterie


def test_a_receive_of_any_tag_takes_messages_in_order_and_tells_the_tag(layout):
    def job(world):
        tags = [7, -3, 2**62, 7, 0]
        if world.rank == 1:
            for i, tag in enumerate(tags):
                world.send(np.full(20_000 if i == 1 else 2, i), 0, tag=tag)
            return world.send_object("last", 0, tag=9)
        for i, tag in enumerate(tags):
            x, got = world.recv(1, tag=None, return_tag=True)
            assert (x[0], got) == (i, tag)
        assert world.recv_object(tag=None, return_source=True, return_tag=True) == ("last", 1, 9)

    layout.run(job, 2)


def test_a_probe_gives_the_size(layout):
    def job(world):
        if world.rank == 1:
            world.send(np.ones((300, 70), "f4"), 0, tag=5)
            return world.send_object(b"x" * 1000, 0, tag=6)
        found = world.probe()
        assert isinstance(found, coterie.Envelope) and found == (1, 5)
        assert (found.nbytes, found.shape, found.dtype) == (84_000, (300, 70), "float32")
        assert world.recv(found.source, tag=found.tag, out=np.empty(found.shape, found.dtype)).all()
        found = world.probe(1)
        assert (found.tag, found.shape, found.dtype) == (6, None, None)
        assert 1000 < found.nbytes < 1100
        world.recv_object(tag=6)

    layout.run(job, 2)


@pytest.mark.parametrize("dst", [0, 1], ids=["to itself", "to another"])
def test_a_synchronous_send_ends_only_once_it_is_matched(layout, dst):
    def job(world):
        if world.rank == 0:
            sends = [world.send(np.arange(3), dst, tag=1, synchronous=True, async_op=True)]
            sends.append(world.send_object("word", dst, tag=2, synchronous=True, async_op=True))
            world.send(np.zeros(1), dst, tag=3)
        if world.rank == dst:
            world.recv(0, tag=3)
            assert world.probe(0) == (0, 1)
        world.barrier()
        if world.rank == 0:
            with pytest.raises(coterie.DeadlineError):
                coterie.wait_any(sends, timeout=0.05)
        world.barrier()
        if world.rank == dst:
            assert world.recv_object(0, tag=2) == "word"
            assert world.recv(0, tag=1).tolist() == [0, 1, 2]
        if world.rank == 0:
            assert coterie.wait_all(sends) == [None, None]

    layout.run(job, 2)


def test_a_synchronous_send_that_times_out_is_never_delivered(layout):
    def job(world):
        if world.rank == 0:
            with pytest.raises(coterie.DeadlineError):
                world.send(np.zeros(1), 1, synchronous=True, timeout=0.05)
            world.send(np.ones(1), 1)
        world.barrier()
        if world.rank == 1:
            assert world.recv(0) == 1

    layout.run(job, 2)


def draw_selector(draw):
    return draw.choice([None, 0, 0]), draw.choice([None, *range(40)])


def test_a_long_queue_of_messages_gives_the_oldest_that_suits(layout):
    def job(world):
        draw = random.Random(1)
        waiting = [(i, draw.randrange(40)) for i in range(600)]
        if world.rank == 0:
            for i, tag in [*waiting, (0, 99)]:
                world.send(np.array([i]), 1, tag=tag)
            return
        world.recv(0, tag=99)
        while waiting:
            src, tag = draw_selector(draw)
            if oldest := next((each for each in waiting if tag in (None, each[1])), None):
                waiting.remove(oldest)
                assert world.recv(src, tag=tag)[0] == oldest[0]

    layout.run(job, 2)


def test_a_message_goes_to_the_oldest_of_many_receives_that_suits(layout):
    def job(world):
        draw = random.Random(2)
        selectors = [draw_selector(draw) for _ in range(400)]
        posted, tags, expected = dict(enumerate(selectors)), [], {}
        while posted:
            tag = draw.randrange(40)
            suited = [i for i, (_, wanted) in posted.items() if wanted in (None, tag)]
            if suited:
                del posted[suited[0]]
                expected[suited[0]] = len(tags)
                tags.append(tag)
        if world.rank == 1:
            works = [world.recv(src, tag=tag, async_op=True) for src, tag in selectors]
        world.barrier()
        if world.rank == 1:
            assert {i: x[0] for i, x in enumerate(coterie.wait_all(works))} == expected
        else:
            for number, tag in enumerate(tags):
                world.send(np.array([number]), 1, tag=tag)

    layout.run(job, 2)


def test_wait_all_ends_every_call_before_it_raises(layout):
    def job(world):
        peer = 1 - world.rank
        never = world.recv(peer, tag=1, timeout=0.05, async_op=True)
        large = world.recv(peer, tag=2, async_op=True)
        with pytest.raises(coterie.DeadlineError, match=r"of the 2 calls are still under way"):
            coterie.wait_all([large, never], timeout=0.01)
        world.barrier()
        sent = world.send(np.ones(1 << 20), peer, tag=2, async_op=True)
        with pytest.raises(coterie.DeadlineError, match="tag=1"):
            coterie.wait_all([never, large, sent])
        assert large.done() and sent.done() and large.wait().all()
        assert coterie.wait_all([]) == []
        with pytest.raises(TypeError, match="Work"):
            coterie.wait_all([large, None])
        # A rank that left now would end its peer's receive before that one's deadline.
        world.barrier()

    layout.run(job, 2)
