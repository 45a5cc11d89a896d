"""Recovery and `coterie status` in a job on RDMA. suite.txt has more of tests/recovery."""

import json
import signal

import numpy as np
import pytest
from meetings import values
from on_verbs import count, queue_pairs, transports
from polling import until

import coterie
from coterie._tools.status import main


def test_a_job_that_shrinks_and_grows_stays_on_rdma(job):
    def check(group):
        before = count("sent_pkts")
        assert (group.all_reduce(np.ones(1 << 14)) == group.size).all()
        assert count("sent_pkts") - before >= (8 << 14) // 4096
        with group.window(np.zeros(1)) as win:
            assert win._routes().count("verbs") == group.size - 1
            group.barrier()
        assert set(transports(group)) == {"verbs"}
        return group.ranks

    def member(world):
        yield check(world)
        with pytest.raises(coterie.PeerLostError):
            world.all_reduce(np.ones(1 << 14))
        with world.shrink() as smaller:
            yield check(smaller)
            with smaller.grow(min_size=3) as larger:
                return check(larger)

    def newcomer(address, token):
        with coterie.join(address, token=token, timeout=30) as group:
            return check(group)

    first, doomed, last = job.ranks(3, member, transport="verbs")
    values([first, doomed, last])
    first.resume(), last.resume()
    doomed.signal(signal.SIGKILL)
    assert values([first, last]) == [[0, 2]] * 2
    first.resume(), last.resume()
    assert values([first, last, job.start(newcomer, job.address, job.token)]) == [[0, 2, 3]] * 3
    assert queue_pairs() == 0


def test_status_names_the_rank_that_the_others_wait_for(job):
    def rank(world):
        yield
        world.barrier()
        return transports(world)

    def verdict():
        text = main.report(str(ranks[0].pid), timeout=30, patience=0, recent=0, as_json=True)
        return [finding["text"] for finding in json.loads(text)["verdict"]]

    ranks = job.ranks(3, rank, transport="verbs")
    values(ranks)
    ranks[0].resume(), ranks[1].resume()
    until(verdict, ["rank 2 has not entered call 1 (barrier)"])
    ranks[2].resume()
    assert values(ranks) == [["verbs"] * 2] * 3
