"""A data-parallel training step under jax.jit, beside the same run in one process.

coterie run -n 4 examples/jax_training.py
"""

import sys

import jax
import jax.numpy as jnp

import coterie
import coterie.jax as cj

STEPS, ROWS, RATE = 200, 32, 0.1


def initial_weights() -> dict[str, jax.Array]:
    first, second = jax.random.split(jax.random.key(0))
    return {
        "hidden": 0.5 * jax.random.normal(first, (4, 16)),
        "bias": jnp.zeros(16),
        "output": 0.5 * jax.random.normal(second, (16,)),
    }


def loss_of(weights: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    predicted = jnp.tanh(x @ weights["hidden"] + weights["bias"]) @ weights["output"]
    return jnp.mean((predicted - jnp.sin(x[:, 0]) - x[:, 1] * x[:, 2]) ** 2)


def train(
    batches: jax.Array, world: coterie.Group | None
) -> tuple[dict[str, jax.Array], jax.Array]:
    def step(weights: dict[str, jax.Array], x: jax.Array) -> tuple[dict[str, jax.Array], jax.Array]:
        loss, gradients = jax.value_and_grad(loss_of)(weights, x)
        if world is not None:
            loss, gradients = cj.all_reduce(world, (loss, gradients), "avg")  # One call for all.
        return jax.tree.map(lambda w, g: w - RATE * g, weights, gradients), loss

    return jax.jit(lambda weights: jax.lax.scan(step, weights, batches))(initial_weights())


def main(world: coterie.Group) -> bool:
    batches = jax.random.normal(jax.random.key(1), (STEPS, world.size, ROWS, 4))
    weights, losses = train(batches[:, world.rank], world)
    serial, _ = train(batches.reshape(STEPS, -1, 4), None)
    gap = world.all_reduce(max(float(abs(weights[n] - serial[n]).max()) for n in serial), "max")
    if world.rank == 0:
        print(f"{STEPS} steps on {world.size} ranks: loss from {losses[0]:.3f} to {losses[-1]:.3f}")
        print(f"largest difference from the serial run's weights: {gap:.1e}")
    return bool(gap < 1e-4)


if __name__ == "__main__":
    with coterie.init() as world:
        right = main(world)
    sys.exit(0 if right else "the weights differ from the serial run's")
