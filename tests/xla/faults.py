"""What goes wrong in and around jit, on three ranks."""

import jax
import jax.numpy as jnp
import pytest

import coterie
import coterie.jax as cj


def fails(words, function, *arguments):
    with pytest.raises(jax.errors.JaxRuntimeError, match=words):
        jax.block_until_ready(jax.jit(function)(*arguments))


def check_a_mismatch_has_coteries_words(world):
    x, group = jnp.ones(2 + world.rank // 2), world.subgroup(range(3))
    fails(
        r"(?s)MismatchError.*rank 2: all_reduce\(float32\[3\]", lambda x: cj.all_reduce(group, x), x
    )
    world.barrier()
    fails("MismatchError: rank . sent.*unless counts=", lambda x: cj.all_gather(world, x), x)
    assert cj.all_reduce(world, 1) == 3


def check_a_late_rank_and_a_lost_one_are_named(world):
    late, lost = world.subgroup(range(3)), world.subgroup(range(3))
    if world.rank == 1:
        lost.close()
    else:
        fails("DeadlineError.* 0.5 s.*1", lambda x: cj.all_reduce(late, x, timeout=0.5), 1.0)
        world.all_reduce(0, async_op=True)
        fails("PeerLostError.*needs rank 1", lambda x: cj.all_reduce(lost, x), 1.0)
    if world.rank == 1:
        world.all_reduce(0)
    world.barrier()


def check_a_groups_own_calls_raise_while_jax_traces(world):
    window = world.window(world.zeros(1))
    for call in [
        lambda x: world.all_reduce(x),
        lambda x: world.all_reduce(1.0),
        lambda x: world.barrier(),
        lambda x: world.send(x, 0),
        lambda x: world.broadcast_object(1),
        lambda x: world.agree(True),
        lambda x: window.put(1.0, 0),
    ]:
        for trace in (jax.jit, lambda f: lambda x: jax.lax.scan(lambda *_: (x, f(x)), x, length=1)):
            with pytest.raises(coterie.CoterieError, match=r"coterie\.jax"):
                trace(call)(jnp.ones(2))
    for transform in (jax.grad, jax.vmap):
        with pytest.raises(coterie.CoterieError, match=r"coterie\.jax"):
            transform(lambda x: world.all_reduce(x).sum())(jnp.ones(2))
    assert jax.grad(lambda x: x * world.all_reduce(1.0))(1.0) == 3
    window.close()


def check_a_derivative_on_one_rank_meets_no_other_call(world):
    def loss(x):
        y = cj.all_reduce(world, x if world.rank else jnp.ones(2))
        return y.sum() + x.sum()

    def step(x):
        return jax.grad(loss)(x), cj.all_reduce(world, x)

    fails("(?s)MismatchError.*for a derivative", step, jnp.ones(2))


def check_bad_arguments(world):
    x = jnp.ones(3)
    for error, words, call in [
        (TypeError, "must be a coterie.Group", lambda: cj.all_reduce(x, world)),
        (TypeError, "not defined for bool", lambda: cj.all_reduce(world, x > 0)),
        (TypeError, "key_data", lambda: cj.broadcast(world, jax.random.key(0))),
        (TypeError, "x is None", lambda: cj.broadcast(world, None)),
        (ValueError, "axis=1", lambda: cj.all_gather(world, x, axis=1)),
        (ValueError, "but it has 3", lambda: cj.all_gather(world, x, counts=[1, 1, 1])),
        (ValueError, "add up to 4", lambda: cj.reduce_scatter(world, x, counts=[1, 1, 2])),
        (ValueError, "dst is 3", lambda: cj.send(world, x, 3)),
    ]:
        with pytest.raises(error, match=words):
            jax.jit(call)()
    with pytest.raises(NotImplementedError, match="send has no derivative"):
        jax.grad(lambda x: cj.send(world, x, 0) or x)(1.0)
    with pytest.raises(NotImplementedError, match=r"on the CPU.* compiled for cuda"):
        jax.jit(lambda x: cj.all_reduce(world, x)).trace(x).lower(lowering_platforms=("cuda",))
    assert cj.all_reduce(world, 1) == 3
