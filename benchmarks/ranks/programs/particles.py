"""Particles on a ring, of which rank r owns [r, r + 1). Their records move to whoever owns them."""

from typing import Any

import numpy as np

STEPS = 300
PER_RANK, TIME_STEP = 200, 0.2
PARTICLE = np.dtype([("id", "i8"), ("x", "f8"), ("v", "f8"), ("mass", "f4"), ("kind", "i4")])


def _particles(seed: int, rank: int) -> Any:
    random = np.random.default_rng([seed, rank])
    particles = np.empty(PER_RANK, PARTICLE)
    particles["id"] = rank * PER_RANK + np.arange(PER_RANK)
    particles["x"] = rank + random.random(PER_RANK)
    particles["v"] = random.normal(size=PER_RANK)
    particles["mass"] = 1 + random.random(PER_RANK)
    particles["kind"] = random.integers(4, size=PER_RANK)
    return particles


def _move(particles: Any, size: int) -> tuple[Any, Any]:
    """Return the particles a step later, in the order of their owners, and how many each owns."""
    particles["x"] = (particles["x"] + TIME_STEP * particles["v"]) % size
    owners = particles["x"].astype(np.int64) % size
    return particles.take(owners.argsort(kind="stable")), np.bincount(owners, minlength=size)


def _answer(particles: Any, most: int) -> Any:
    return np.concatenate([[most], *(particles[field] for field in PARTICLE.names or ())])


def with_coterie(world: Any, seed: int, steps: int) -> Any:
    particles, most = _particles(seed, world.rank), 0
    for _ in range(steps):
        moved, counts = _move(particles, world.size)
        particles = world.all_to_all(moved, counts=counts)
        most = max(most, world.all_reduce(len(particles), "max"))
    return _answer(particles, most)


def with_mpi(comm: Any, seed: int, steps: int) -> Any:
    from mpi4py import MPI

    particles, most = _particles(seed, comm.rank), 0
    record = MPI.BYTE.Create_contiguous(PARTICLE.itemsize).Commit()
    incoming = np.empty(comm.size, np.int64)
    for _ in range(steps):
        moved, counts = _move(particles, comm.size)
        comm.Alltoall(counts, incoming)
        particles = np.empty(incoming.sum(), PARTICLE)
        comm.Alltoallv([moved, counts, record], [particles, incoming, record])
        most = max(most, comm.allreduce(len(particles), MPI.MAX))
    record.Free()
    return _answer(particles, most)
