"""Random sequences of calls, blocking and not, against NumPy."""

from typing import NamedTuple

import numpy as np
import oracle
import pytest
from harness import LAYOUTS
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from oracle import cut, reduced, same, sample, scanned

NAMES = ["all_reduce", "all_reduce_many", "reduce", "reduce_scatter", "scan", "all_gather"]
NAMES += ["gather", "scatter", "broadcast", "all_to_all", "shift", "exchange", "barrier"]
NAMES += ["all_gather_object", "broadcast_object"]

calls = st.tuples(
    st.sampled_from(NAMES),
    st.sampled_from([(op, dtype.name) for op, dtype in oracle.PAIRS]),
    st.one_of(st.integers(0, 9), st.integers(10, 2000), st.integers(2000, 30_000)),
    st.sampled_from([(), (), (1,), (2,), (0,), (1, 2)]),
    st.integers(0, 2**16),
)


class Case(NamedTuple):
    x: object
    options: dict
    expected: object


def case_for(group, hosts, name, pair, rows, others, number):
    """What all ranks must agree on comes from `number`."""
    (op, dtype), rank, size, rng = pair, group.rank, group.size, np.random.default_rng(number)
    root, flag = int(rng.integers(size)), bool(rng.integers(2))
    table = rng.multinomial(rows, rng.dirichlet([0.5] * size), size).tolist()
    uneven = name in ("all_gather", "gather", "shift", "exchange") and number % 3
    lengths = table[0] if uneven else [rows] * size
    xs = [sample(dtype, (length, *others), number, i) for i, length in enumerate(lengths)]
    x, counts = xs[rank], table[0] if flag else None
    match name:
        case "all_reduce":
            return Case(x, {"op": op}, reduced(xs, op, hosts))
        case "all_reduce_many":
            total = reduced(xs, op, hosts)
            return Case(cut(x, size, table[0]), {"op": op}, cut(total, size, table[0]))
        case "reduce":
            total = reduced(xs, op, hosts) if rank == root else None
            return Case(x, {"op": op, "root": root}, total)
        case "reduce_scatter":
            block = cut(reduced(xs, op, hosts), size, counts)[rank]
            return Case(x, {"op": op, "counts": counts}, block)
        case "scan":
            return Case(x, {"op": op, "exclusive": flag}, scanned(xs, op, rank + (not flag)))
        case "all_gather":
            return Case(x, {}, np.concatenate(xs))
        case "gather":
            return Case(x, {"root": root}, np.concatenate(xs) if rank == root else None)
        case "scatter":
            block = cut(xs[root], size, counts)[rank]
            return Case(x if rank in (root, 1) else None, {"root": root, "counts": counts}, block)
        case "broadcast":
            return Case(x if rank == root or flag else None, {"root": root}, xs[root])
        case "all_to_all":
            blocks = [cut(x, size, row)[rank] for x, row in zip(xs, table, strict=True)]
            if flag:
                return Case(cut(x, size, table[rank]), {}, blocks)
            return Case(x, {"counts": table[rank]}, np.concatenate(blocks))
        case "shift":
            source = rank - (root - 1)
            expected = xs[source % size] if flag or 0 <= source < size else None
            return Case(x, {"by": root - 1, "periodic": flag}, expected)
        case "exchange":
            edges = rng.random((size, size)) < 0.4
            sources = np.flatnonzero(edges[:, rank]).tolist()
            sent = dict.fromkeys(np.flatnonzero(edges[rank]).tolist(), x)
            return Case(sent, {"sources": sources}, {source: xs[source] for source in sources})
        case "all_gather_object":
            return Case(x, {}, xs)
        case "broadcast_object":
            return Case(xs[root], {"root": root}, xs[root])
    return Case(None, {}, None)


def run_sequence(world, sequence):
    groups = [world, world, world.split(world.rank % 3 == 1, -world.rank)]
    placements, results = [oracle.hosts(group) for group in groups], []
    for position, (name, *rest, number) in enumerate(sequence):
        # Hypothesis likes to repeat itself, and the position keeps such calls' data apart.
        number += position
        group = groups[number % 3]
        x, options, expected = case_for(group, placements[number % 3], name, *rest, number)
        # Each rank makes these choices for itself.
        rng = np.random.default_rng([number, world.rank])
        waits, shares, has_out, in_place = rng.random(4) < (0.5, 0.6, 0.6, 0.5)
        maker = world if shares else np
        if isinstance(x, np.ndarray) and not name.endswith("object"):
            x, values = maker.empty(x.shape, x.dtype), x
            x[...] = values
        if has_out and isinstance(expected, np.ndarray) and not name.endswith("object"):
            in_place &= x is not None and x.shape == expected.shape
            options["out"] = x if in_place else maker.zeros(expected.shape, expected.dtype)
        arguments = () if name == "barrier" else (x,)
        result = getattr(group, name)(*arguments, **options, async_op=not waits)
        results.append((result, waits, expected, (position, name)))
    for result, waited, expected, note in results[:: 1 if world.rank % 2 else -1]:
        same(result if waited else result.wait(), expected, note)


@pytest.mark.parametrize("name", LAYOUTS)
@seed(20)
@settings(
    max_examples=6,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # Shrinking would start hundreds of jobs.
    suppress_health_check=list(HealthCheck),
)
@given(size=st.sampled_from([2, 3, 4, 5, 6]), sequence=st.lists(calls, min_size=30, max_size=50))
def test_any_sequence_gives_what_numpy_does(name, size, sequence):
    LAYOUTS[name].run(run_sequence, size, sequence)
