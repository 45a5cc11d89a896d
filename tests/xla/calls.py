"""The calls' values and order, on three ranks."""

import jax
import jax.numpy as jnp
import numpy as np
from manual import blocks_of
from numpy.testing import assert_array_equal

import coterie.jax as cj


def sample(rank, dtype):
    return ((jnp.arange(12).reshape(4, 3) * (rank + 1)) % 7).astype(dtype)


def check_every_call_gives_what_the_groups_does(world):
    rank = world.rank
    calls = [
        ("all_reduce", {}),
        ("all_reduce", {"op": "max"}),
        ("reduce_scatter", {}),
        ("reduce_scatter", {"counts": [0, 3, 1]}),
        ("all_gather", {"axis": -1}),
        ("broadcast", {"root": 2}),
        ("all_to_all", {}),
        ("all_to_all", {"split_axis": 1, "counts": [2, 0, 1]}),
        ("shift", {"by": -1}),
        ("shift", {"periodic": True}),
        ("scan", {}),
        ("scan", {"exclusive": True}),
    ]

    def every_call(x):
        return [getattr(cj, name)(world, x, **options) for name, options in calls]

    tree = {
        "wide": sample(rank, jnp.float32),
        "more": [sample(rank, t) for t in ("bfloat16", "int8")],
    }
    for (name, options), results in zip(calls, jax.jit(every_call)(tree), strict=True):
        for x, result in zip(jax.tree.leaves(tree), jax.tree.leaves(results), strict=True):
            expected = getattr(world, name)(x, **options)
            assert result.dtype == x.dtype
            assert_array_equal(result, jnp.zeros_like(x) if expected is None else expected)


def check_uneven_lengths_that_are_given(world):
    rank = world.rank
    x = jnp.full(rank, rank)
    assert cj.all_gather(world, x, counts=[0, 1, 2]).tolist() == [1, 2, 2]
    rows = [[1, 0, 2], [0, 0, 0], [3, 1, 1]]
    arriving = [each[rank] for each in rows]
    got = cj.all_to_all(
        world, jnp.full(sum(rows[rank]), rank), counts=rows[rank], recv_counts=arriving
    )
    assert got.tolist() == np.repeat(range(3), arriving).tolist()
    assert cj.all_gather(world, rank).tolist() == [0, 1, 2]
    assert cj.scan(world, 2.0, "min", exclusive=True) == (2 if rank else jnp.inf)


def check_a_tree_is_one_call(world):
    tree = {"a": jnp.ones(3), "b": (jnp.ones((2, 2), "bfloat16"), 5), "c": None}
    total = jax.jit(lambda tree: cj.all_reduce(world, tree))(tree)
    assert_array_equal(total["a"], [3, 3, 3])
    assert total["b"][1] == 15
    assert {name: each["calls"] for name, each in world.stats()["calls"].items()} == {
        "all_reduce_many": 1
    }


def check_calls_keep_their_order(world):
    """Nothing but the order links them, and each rank is slow to have another's input."""
    rank = world.rank

    def late(value, number):
        if number % 3 != rank:
            return value
        slow = jnp.ones((150, 150)) * value
        return value + 0 * jnp.sum(jnp.tanh(slow @ slow @ slow))

    def six(x):
        return jnp.stack([cj.all_reduce(world, late(x + number, number)) for number in range(6)])

    def program(x):
        cj.all_reduce(world, x)  # Its result is not used.
        scanned = jax.lax.scan(lambda x, _: (x + 1, six(x)), x, length=3)[1]
        chosen = jax.lax.cond(x == 0, six, lambda x: jnp.zeros(6), x)
        count = jax.lax.while_loop(lambda n: cj.all_reduce(world, n) < 9, lambda n: n + 1, x)
        return scanned, chosen, count, six(x)

    step, row = jax.jit(program), 3.0 * np.arange(6)
    for _ in range(5):
        scanned, chosen, count, last = step(0.0)
        assert world.all_reduce(np.float32(100)) == 300  # It comes after all of them.
        assert_array_equal([*scanned, chosen, last], [row, row + 3, row + 6, row, row])
        assert count == 3
    assert world.stats()["calls"]["all_reduce"]["calls"] == 5 * (1 + 18 + 6 + 4 + 6 + 1)


def check_messages_and_barriers(world):
    after, before = (world.rank + 1) % 3, (world.rank - 1) % 3

    @jax.jit
    def ring(tree):
        cj.send(world, tree, after, tag=4)
        cj.barrier(world)
        return cj.recv(world, jax.eval_shape(lambda: tree), before, tag=4)

    for number in range(3):
        got = ring({"x": jnp.full(2, world.rank + number), "flag": world.rank == 0})
        assert (got["x"].tolist(), got["flag"]) == ([before + number] * 2, before == 0)
    jax.effects_barrier()
    assert world.stats()["calls"]["barrier"]["calls"] == 3
    cj.send(world, jnp.ones(2), after)
    assert isinstance(world.recv(before), jax.Array)


def check_the_manual(world):
    code = blocks_of("docs/jax.md")[0]
    assert "assert" in code
    exec(code.replace("coterie.init()", "given"), {"given": world})


def check_a_function_compiled_ahead_of_time(world):
    step = jax.jit(lambda x: cj.all_reduce(world, x)).lower(x := jnp.ones(())).compile()
    assert [float(step(x + i)) for i in range(3)] == [world.size * (1 + i) for i in range(3)]
