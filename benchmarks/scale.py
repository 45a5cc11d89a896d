"""Check every plan for a cluster in the simulator, and print what its calls would cost.

The table is a model: counted from the plans, and timed with the cost model's links.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from coterie._plans import all_reduce, barrier, broadcast, cost, pairwise, reduce_scatter, scan
from coterie._plans import reduce as reduce_plans
from coterie._plans.topology import Topology

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from simulator import SPECIFICATIONS, Lengths, PlanError, check, collector_paused, traffic

KiB, MiB = cost.KiB, cost.MiB
SIZES = (8 * KiB, MiB, 64 * MiB)
COLUMNS = ("collective", "size", "algorithm", "steps", "memory", "network", "connections", "time")

# For each collective: its sizes, its algorithm for (topology, size), and that one's arguments.
Choice = Callable[[Topology, int], cost.Algorithm]
COLLECTIVES: dict[str, tuple[Sequence[int], Choice, tuple[object, ...]]] = {
    "barrier": ([0], lambda *_: barrier.barrier, ()),
    "all_reduce": ((8, *SIZES), cost.choose_all_reduce, ()),
    "reduce": ((8, *SIZES), cost.choose_reduce, (0,)),
    "reduce_scatter": (SIZES, lambda *_: reduce_scatter.direct, ()),
    "scan": ((8, *SIZES), lambda *_: scan.chain, (False,)),
    "broadcast": ((8, *SIZES), lambda *_: broadcast.tree, (0,)),
    "all_gather": (SIZES, lambda topology, _: cost.choose_all_gather(topology), ()),
    "gather": (SIZES, lambda *_: pairwise.gather, (0,)),
    "scatter": (SIZES, lambda *_: pairwise.scatter, (0,)),
    "all_to_all": (SIZES, lambda *_: pairwise.all_to_all, (False,)),
    "shift": ((8, *SIZES), lambda *_: pairwise.shift, (1, True)),
}
# In these, a block is one rank's share of the array.
CUT_COLLECTIVES = {"reduce_scatter", "all_gather", "gather", "scatter", "all_to_all"}
CUT_ALGORITHMS = {all_reduce.slices, reduce_plans.slices}


def check_plans(topology: Topology, names: Sequence[str]) -> None:
    tried = 0
    for specification in SPECIFICATIONS.values():
        for arguments in specification.variants(topology) if specification.suits(topology) else []:
            call = specification.in_words(arguments)
            if not names or any(call.startswith(name) for name in names):
                start = time.process_time()
                variant = specification._replace(variants=lambda _, only=arguments: [only])
                check(variant, topology, saturate=True)
                print(f"{call} is right ({time.process_time() - start:.1f} s)", file=sys.stderr)
                tried += 1
    if not tried:
        sys.exit(f"no plan for this cluster begins with {' or '.join(names)}")


def rows(topology: Topology, collective: str) -> Iterator[list[str]]:
    sizes, choose, arguments = COLLECTIVES[collective]
    plans = {}
    for size in sizes:
        algorithm = choose(topology, size)
        specification = SPECIFICATIONS[algorithm]
        if algorithm not in plans:
            plans[algorithm] = specification.plans(topology, arguments)
        cut = collective in CUT_COLLECTIVES or algorithm in CUT_ALGORITHMS
        lengths = Lengths((size // topology.size if cut else size,))
        roles = specification.roles(topology, lengths, *arguments)
        counted = traffic.count(topology, plans[algorithm], roles)
        yield [
            collective,
            bytes_in_words(size),
            algorithm.__name__,
            str(max(counted.steps)),
            bytes_in_words(max(counted.memory_bytes)),
            bytes_in_words(max(counted.network_bytes)),
            str(max(counted.connections)),
            seconds_in_words(counted.seconds),
        ]


def bytes_in_words(size: int) -> str:
    unit, scale = ("MiB", MiB) if size >= MiB else ("KiB", KiB) if size >= KiB else ("B", 1)
    return f"{size / scale:.4g} {unit}"


def seconds_in_words(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{seconds / scale:.3g} {unit}"


def print_table(topology: Topology, collectives: Sequence[str]) -> None:
    print(f"| {' | '.join(COLUMNS)} |\n|---|--:|---|{'--:|' * 5}")
    for collective in collectives:
        with collector_paused():
            for row in rows(topology, collective):
                print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=128)
    parser.add_argument("--ranks-per-host", type=int, default=8)
    parser.add_argument(
        "--check", nargs="*", metavar="PLAN", help="only check: all plans, or those that begin so"
    )
    parser.add_argument(
        "--table", nargs="*", choices=COLLECTIVES, help="only count: all collectives, or these"
    )
    options = parser.parse_args()
    if min(options.hosts, options.ranks_per_host) < 1:
        parser.error("--hosts and --ranks-per-host must be at least 1")
    ranks = range(options.hosts * options.ranks_per_host)
    topology = Topology.of(rank // options.ranks_per_host for rank in ranks)
    both = options.check is None and options.table is None
    if both or options.check is not None:
        try:
            check_plans(topology, options.check or [])
        except PlanError as error:
            sys.exit(str(error))
    if both or options.table is not None:
        print_table(topology, options.table or list(COLLECTIVES))


if __name__ == "__main__":
    main()
