"""Data-parallel SGD of a narrow, deep network, whose gradient is twenty small arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np

STEPS = 100
LAYERS, WIDTH, BATCH, RATE = 10, 16, 8, 0.01


def _parameters(seed: int) -> list[Any]:
    """Return each layer's weights, and then each layer's biases."""
    random = np.random.default_rng(seed)
    weights = [random.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)) for _ in range(LAYERS)]
    return weights + [np.zeros(WIDTH) for _ in range(LAYERS)]


def _batches(seed: int, rank: int, steps: int) -> Iterator[tuple[Any, Any]]:
    inputs = np.random.default_rng([seed, rank, 1]).normal(size=(steps, BATCH, WIDTH))
    return zip(inputs, np.sin(inputs), strict=True)


def _loss_and_gradients(parameters: list[Any], x: Any, y: Any) -> tuple[float, list[Any]]:
    outputs = [x]
    for layer in range(LAYERS):
        outputs.append(np.tanh(outputs[-1] @ parameters[layer] + parameters[LAYERS + layer]))
    error = outputs[-1] - y
    loss = float(np.vdot(error, error)) / 2
    gradients: list[Any] = [None] * len(parameters)
    for layer in reversed(range(LAYERS)):
        error = error * (1 - outputs[layer + 1] ** 2)
        gradients[layer], gradients[LAYERS + layer] = outputs[layer].T @ error, error.sum(0)
        error = error @ parameters[layer].T
    return loss, gradients


def _descend(parameters: list[Any], sums: list[Any], size: int) -> None:
    for parameter, gradient in zip(parameters, sums, strict=True):
        parameter -= RATE / (size * BATCH) * gradient


def with_coterie(world: Any, seed: int, steps: int) -> Any:
    parameters, losses = _parameters(seed), []
    for x, y in _batches(seed, world.rank, steps):
        loss, gradients = _loss_and_gradients(parameters, x, y)
        world.all_reduce_many(gradients, out=gradients)
        _descend(parameters, gradients, world.size)
        losses.append(world.all_reduce(loss))
    return np.concatenate([losses, *parameters], axis=None)


def with_mpi(comm: Any, seed: int, steps: int) -> Any:
    from mpi4py import MPI

    parameters, losses = _parameters(seed), []
    for x, y in _batches(seed, comm.rank, steps):
        loss, gradients = _loss_and_gradients(parameters, x, y)
        for gradient in gradients:
            comm.Allreduce(MPI.IN_PLACE, gradient)
        _descend(parameters, gradients, comm.size)
        losses.append(comm.allreduce(loss))
    return np.concatenate([losses, *parameters], axis=None)
