"""Trains a linear model while its ranks are killed at random, and loses no step.

    coterie run -n 4 --max-restarts 3 examples/elastic_training.py

Each rank keeps two shards of the optimizer's state, its own and a neighbour's. The weights at the
end are compared with those of a serial run, which one lost or repeated step would change.
"""

import random
import signal

import numpy as np

import coterie
from coterie.train import ShardedOptimizer

STEPS, FEATURES, BATCH = 200, 32, 48
KILLS_AT = (40, 90, 140)
TRUTH = np.linspace(-1, 1, FEATURES)


def gradient(weights, step, rank=0, size=1):
    """Of a rank's share of that step's batch, scaled so that the ranks' average is the whole's."""
    inputs = np.random.default_rng(step).normal(size=(BATCH, FEATURES))[rank::size]
    return inputs.T @ (inputs @ (weights - TRUTH)) * size / BATCH


def momentum(param, grad, state, lr):
    state["velocity"] = 0.9 * state.get("velocity", 0) + grad
    param -= lr * state["velocity"]


world = coterie.init()  # In a replacement, this returns once the others have taken it in.
weights = np.zeros(FEATURES)
optimizer = ShardedOptimizer(world, [weights], momentum, replicas=2, lr=0.001)
state = {"step": 0, "victims": [random.random() for _ in KILLS_AT]}
if not world.joined:
    state["victims"] = world.broadcast_object(state["victims"])


def setup(group):
    optimizer.regroup(group, steps=state["step"])
    if group.rank == 0:
        print(f"generation {group.generation}: ranks {group.ranks} from step {state['step']}")


def step(group, state):
    if state["step"] in KILLS_AT and group.size > 1:
        kill = KILLS_AT.index(state["step"])
        # By generation, since after the death this step may be run again.
        if group.generation == 2 * kill and group.rank == int(state["victims"][kill] * group.size):
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 0.002))  # It kills outright.
    optimizer.step([gradient(weights, state["step"], group.rank, group.size)])
    state["step"] += 1
    return state["step"] == STEPS


group = coterie.elastic(world, setup, step, state)

if group.rank == 0:
    serial, memory = np.zeros(FEATURES), {}
    for number in range(STEPS):
        momentum(serial, gradient(serial, number), memory, lr=0.001)
    print(
        f"{optimizer.steps} steps; distance from the serial run: {abs(weights - serial).max():.1e}"
    )
