"""Reductions by a Python function, and subgroups by host, name and timeout."""

import operator

import numpy as np
import pytest
from harness import MIXED, SHM

import coterie


def test_a_function_is_applied_from_the_left_in_rank_order(layout):
    def job(world):
        def bracket(left, right):
            return f"({left}{right})"

        prefixes = ["a", "(ab)", "((ab)c)", "(((ab)c)d)"]
        letter = "abcd"[world.rank]
        assert world.all_reduce(letter, bracket) == prefixes[3]
        assert world.all_reduce(letter, bracket, async_op=True).wait() == prefixes[3]
        assert world.reduce(letter, bracket, root=2) == (prefixes[3] if world.rank == 2 else None)
        assert world.scan(letter, bracket) == prefixes[world.rank]
        assert world.scan(letter, bracket, exclusive=True) == [None, *prefixes][world.rank]

        x, out = np.full(3, 10.0**world.rank), np.zeros(3)
        assert world.all_reduce(x, np.subtract, out=out) is out
        assert out.tolist() == [-1109] * 3 and x[0] == 10**world.rank

    layout.run(job, 4)


def test_its_error_breaks_nothing_and_another_function_is_a_mismatch():
    def job(world):
        with pytest.raises(ZeroDivisionError):
            world.all_reduce(1 - world.rank, operator.truediv)
        assert world.all_reduce([world.rank], operator.add) == [0, 1]
        with pytest.raises(coterie.MismatchError, match=r"all_reduce\(an object, op=min\)"):
            world.all_reduce(1, (min, max)[world.rank])

    SHM.run(job, 2)


def test_the_group_of_this_host():
    def job(world):
        host = world.local_group()
        assert (host.rank, host.size) == (world.local_rank, world.local_size)
        return host.all_gather(world.rank).tolist()

    assert MIXED.run(job, 5) == [[0, 2, 4], [1], [0, 2, 4], [3], [0, 2, 4]]


def test_a_subgroup_with_a_name_and_a_timeout():
    def job(world):
        names = ["quick", "other"][:: 1 - 2 * world.rank]  # Names pair them, in whatever order.
        groups = {name: world.subgroup([0, 1], name=name) for name in names}
        assert groups["quick"].all_reduce(1) == 2
        with pytest.raises(coterie.DeadlineError, match=r"group 'quick' timed out after 0\.01 s"):
            world.subgroup([world.rank], name="quick", timeout=0.01).recv(0)

    SHM.run(job, 2)
