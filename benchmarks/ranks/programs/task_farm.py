"""Rank 0 hands arrays of varying length to whichever worker is free, with a tag for each task."""

from typing import Any

import numpy as np

STEPS = 600
SHORTEST, LONGEST = 16, 512
STOP = 0
"""The tag that ends a worker."""


def _tasks(seed: int, steps: int) -> dict[int, Any]:
    """Return the tasks by tag. Each run has other tags, low enough for any MPI."""
    random = np.random.default_rng(seed)
    lengths = random.integers(SHORTEST, LONGEST, steps)
    return dict(enumerate(map(random.random, lengths), 1 + seed * steps % (1 << 16)))


def _work(task: Any) -> Any:
    return np.array([task.sum(), task @ task])


def _answer(results: dict[int, Any]) -> Any:
    return np.concatenate([results[tag] for tag in sorted(results)])


def _alone(seed: int, steps: int) -> Any:
    return _answer({tag: _work(task) for tag, task in _tasks(seed, steps).items()})


def with_coterie(world: Any, seed: int, steps: int) -> Any:
    if world.size == 1:
        return _alone(seed, steps)
    if world.rank > 0:
        while True:
            _, tag = world.probe(0)
            task = world.recv(0, tag=tag)
            if tag == STOP:
                return np.empty(0)
            world.send(_work(task), 0, tag=tag)

    tasks, results = iter(_tasks(seed, steps).items()), {}

    def assign(worker: int) -> None:
        tag, task = next(tasks, (STOP, np.empty(0)))
        world.send(task, worker, tag=tag)

    for worker in range(1, world.size):
        assign(worker)
    while len(results) < steps:
        worker, tag = world.probe()
        results[tag] = world.recv(worker, tag=tag)
        assign(worker)
    return _answer(results)


def with_mpi(comm: Any, seed: int, steps: int) -> Any:
    from mpi4py import MPI

    if comm.size == 1:
        return _alone(seed, steps)
    status = MPI.Status()
    if comm.rank > 0:
        while True:
            comm.Probe(0, MPI.ANY_TAG, status)
            task = np.empty(status.Get_count(MPI.DOUBLE))
            comm.Recv(task, 0, status.tag)
            if status.tag == STOP:
                return np.empty(0)
            comm.Send(_work(task), 0, status.tag)

    tasks, results = iter(_tasks(seed, steps).items()), {}

    def assign(worker: int) -> None:
        tag, task = next(tasks, (STOP, np.empty(0)))
        comm.Send(task, worker, tag)

    for worker in range(1, comm.size):
        assign(worker)
    while len(results) < steps:
        result = np.empty(2)
        comm.Recv(result, MPI.ANY_SOURCE, MPI.ANY_TAG, status)
        results[status.tag] = result
        assign(status.source)
    return _answer(results)
