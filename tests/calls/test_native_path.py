"""Ordinary calls run no Python of Coterie's, whatever their lengths, counts and tags."""

import contextlib
import sys

import numpy as np
import pytest
from harness import SHM

import coterie

RECORD = np.dtype([("id", "i8"), ("position", "f4", 3), ("name", "S4")])


@contextlib.contextmanager
def functions_entered():
    entered = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(coterie.__path__[0]):
            entered.append(frame.f_code.co_qualname)

    sys.setprofile(note)
    try:
        yield entered
    finally:
        sys.setprofile(None)


def make_everyday_calls(world, rank, size, n, wrap):
    """Every size and tag follows from `n`."""
    ahead, behind = (rank + 1) % size, (rank - 1) % size
    x, ragged = wrap(np.ones(n)), wrap(np.ones((n + rank, 2)))
    grid = wrap(np.ones((size * n, size * 2), "f4"))
    counts = np.arange(size) + n
    rows = wrap(np.ones(counts.sum()))

    assert world.all_reduce(x)[-1] == size
    assert world.all_reduce(grid[:, 1], "max", out=grid[:, 0])[-1] == 1
    assert world.all_reduce(n + 0.5) == size * (n + 0.5)
    assert world.all_reduce(n, "min") == n
    assert world.all_reduce(np.float32(n)) == size * n
    assert world.all_reduce(x, async_op=True).wait()[-1] == size
    assert [len(each) for each in world.all_reduce_many([x, grid, x[:1]])] == [n, size * n, 1]
    assert len(world.reduce_scatter(rows, counts=counts)) == n + rank
    assert world.scan(x)[-1] == rank + 1
    assert len(world.broadcast(x if rank == 0 else None)) == n
    assert len(world.scatter(rows if rank == 0 else None, counts=counts)) == n + rank
    assert world.all_gather(ragged, return_counts=True)[1] == counts.tolist()
    assert world.all_gather(grid, axis=1).shape == (size * n, size * size * 2)
    assert world.all_to_all(rows, counts=counts, return_counts=True)[1] == [n + rank] * size
    assert world.all_to_all(grid, split_axis=1, concat_axis=0).shape == (size * size * n, 2)
    assert len(world.shift(grid[:, -1], periodic=True)) == size * n
    assert len(world.exchange({ahead: ragged}, [behind])[behind]) == n + behind
    assert world.all_gather_object({"step": n, "name": "x" * n})[-1]["step"] == n
    world.barrier()

    world.send(ragged, ahead, tag=n)
    got, source, tag = world.recv(tag=None, return_source=True, return_tag=True)
    assert (len(got), source, tag) == (n + behind, behind, n)
    receive = world.recv(behind, tag=n + 1, out=grid[:, 0], async_op=True)
    world.send(grid[:, 1], ahead, tag=n + 1, synchronous=True)
    receive.wait()
    world.send_object(("task", n), ahead, tag=n + 2)
    assert world.probe(behind).tag == n + 2
    assert world.recv_object(behind, tag=n + 2) == ("task", n)

    records = np.zeros(n + rank, RECORD)
    assert world.all_gather(records).dtype == RECORD
    assert len(world.shift(records[::-1], periodic=True)) == n + behind
    world.send(records, ahead)
    assert world.recv(behind).dtype == RECORD
    world.barrier()


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_new_lengths_counts_and_tags_need_no_python(library):
    def job(world):
        rank, size = world.rank, world.size
        wrap = __import__("torch").from_numpy if library == "torch" else np.asarray
        with functions_entered() as first:
            make_everyday_calls(world, rank, size, 2, wrap)
        with functions_entered() as later:
            for n in 3, 7, 20:
                make_everyday_calls(world, rank, size, n, wrap)
        return bool(first), set(later)

    # The first time, Python writes the plans.
    assert SHM.run(job, 3) == [(True, set())] * 3
