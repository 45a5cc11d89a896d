"""jvp, transposes and vmap, against the same function of all ranks' inputs in one process."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import coterie.jax as cj

assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)


def pairs(group):
    """Each call on this rank's input, and its result on rank r from the stack of all inputs."""

    def call(name, *arguments, **options):
        return lambda x: getattr(cj, name)(group, x, *arguments, **options)

    yield call("all_reduce"), lambda xs, r: xs.sum(0)
    yield call("all_reduce", "avg"), lambda xs, r: xs.mean(0)
    yield call("reduce_scatter", "avg"), lambda xs, r: jnp.array_split(xs.mean(0), 3)[r]
    yield call("reduce_scatter", counts=[0, 3, 1]), lambda xs, r: jnp.split(xs.sum(0), [0, 3])[r]
    yield call("all_gather", axis=1), lambda xs, r: jnp.concatenate(xs, 1)
    yield call("broadcast", root=1), lambda xs, r: xs[1]
    yield call("all_to_all"), lambda xs, r: jnp.concatenate(jnp.array_split(xs, 3, 1)[r])
    yield call("all_to_all", split_axis=1), lambda xs, r: jnp.concatenate(xs[:, :, r : r + 1])
    yield call("shift"), lambda xs, r: xs[r - 1] * (r > 0)
    yield call("shift", -1, periodic=True), lambda xs, r: xs[(r + 1) % 3]
    yield call("scan"), lambda xs, r: xs[: r + 1].sum(0)
    yield call("scan", exclusive=True), lambda xs, r: xs[:r].sum(0)


def nonlinear_pairs(group):
    yield lambda x: cj.all_reduce(group, x, "prod"), lambda xs, r: xs.prod(0)
    yield lambda x: cj.all_reduce(group, x, "max"), lambda xs, r: xs.max(0)
    yield (
        lambda x: cj.reduce_scatter(group, x, "min"),
        lambda xs, r: jnp.array_split(xs.min(0), 3)[r],
    )


XS, DIRECTIONS = np.random.default_rng(0).normal(size=(2, 3, 4, 3)).astype(np.float32)


def check_every_rule(world):
    rank = world.rank
    for parallel, serial in [*pairs(world), *nonlinear_pairs(world)]:

        def own(x, f=parallel):
            return jnp.sin(f(x)).sum()

        def total(xs, f=serial):
            return sum(jnp.sin(f(xs, r)).sum() for r in range(3))

        def ours(x, direction, f=parallel):
            second = jax.jvp(jax.grad(own), (x,), (direction,))
            batched = jax.vmap(f, 1)(jnp.stack([x, direction], 1))
            return *jax.jvp(f, (x,), (direction,)), *second, batched

        def theirs(xs, directions, f=lambda xs, f=serial: f(xs, rank)):
            second = [each[rank] for each in jax.jvp(jax.grad(total), (xs,), (directions,))]
            return *jax.jvp(f, (xs,), (directions,)), *second, jnp.stack([f(xs), f(directions)])

        got, wanted = jax.jit(ours)(XS[rank], DIRECTIONS[rank]), jax.jit(theirs)(XS, DIRECTIONS)
        for pair in zip(got, wanted, strict=True):
            assert_close(*pair)


def check_a_transpose_is_the_adjoint(world):
    def sides(x):
        def both(f):
            y = f(x)
            weights = jnp.cos(y)
            return jnp.vdot(y, weights), jnp.vdot(x, *jax.linear_transpose(f, x)(weights))

        return jnp.array([both(f) for f, _ in pairs(world)])

    left, right = world.all_reduce(jax.jit(sides)(XS[world.rank])).T
    assert_close(left, right)


def check_a_rank_that_uses_no_result_still_takes_part(world):
    def loss(x):
        y = cj.all_reduce(world, {"used": x, "not": 2 * x, "whole": jnp.arange(2)})
        return y["used"].sum() if world.rank else 0 * x.sum()

    for gradient in (jax.grad(loss), jax.jit(jax.grad(loss))):
        assert gradient(jnp.ones(2)).tolist() == [2, 2]


def check_gradients_through_control_flow(world):
    def layer(x, _):
        return jnp.tanh(cj.all_reduce(world, x, "avg") + x), None

    def own(x):
        y = jax.lax.scan(jax.checkpoint(layer), x, length=3)[0]
        return jax.lax.cond(y.size > 0, lambda y: layer(y, 0)[0], lambda y: y, y).sum()

    def total(xs):
        for _ in range(4):
            xs = jnp.tanh(xs.mean(0) + xs)
        return xs.sum()

    assert_close(jax.jit(jax.grad(own))(XS[world.rank]), jax.grad(total)(XS)[world.rank])
