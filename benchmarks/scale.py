"""Check every plan for a cluster in the simulator, and print what its calls would cost.

The table is a model: counted from the plans, and timed with the cost model's links.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from coterie._plans.topology import Topology

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from hardware import made_up_host
from simulator import SPECIFICATIONS, PlanError, check, collector_paused
from simulator.calls import CALLS, SHARED_OUT, counted_call

KiB, MiB = 2**10, 2**20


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
    smallest = 8 * topology.size if collective in SHARED_OUT else 8
    for size in [0] if collective == "barrier" else [smallest, MiB, 64 * MiB]:
        counted = counted_call(collective, topology, size)
        yield [
            collective,
            bytes_in_words(size),
            bytes_in_words(max(counted.memory_bytes)),
            *(
                [bytes_in_words(max(counted.network_bytes)), str(max(counted.connections))]
                if len(topology.hosts) > 1
                else [bytes_in_words(counted.bytes_across_sockets), str(max(counted.lines))]
            ),
            seconds_in_words(counted.seconds),
        ]


def bytes_in_words(size: int) -> str:
    unit, scale = ("MiB", MiB) if size >= MiB else ("KiB", KiB) if size >= KiB else ("B", 1)
    return f"{size / scale:.4g} {unit}"


def seconds_in_words(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{seconds / scale:.3g} {unit}"


def print_table(topology: Topology, collectives: Sequence[str]) -> None:
    columns = "network | connections" if len(topology.hosts) > 1 else "across sockets | lines"
    print(f"| collective | size | memory | {columns} | time |\n|---|{'--:|' * 5}")
    for collective in collectives:
        with collector_paused():
            for row in rows(topology, collective):
                print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=128)
    parser.add_argument("--ranks-per-host", type=int, default=8)
    parser.add_argument(
        "--host", type=int, nargs=3, metavar=("SOCKETS", "CACHES", "CORES"), help="one large host"
    )
    parser.add_argument(
        "--check", nargs="*", metavar="PLAN", help="only check: all plans, or those that begin so"
    )
    parser.add_argument(
        "--table", nargs="*", choices=CALLS, help="only count: all collectives, or these"
    )
    options = parser.parse_args()
    if min(options.hosts, options.ranks_per_host, *options.host or ()) < 1:
        parser.error("all counts must be at least 1")
    ranks = range(options.hosts * options.ranks_per_host)
    topology = Topology.of(rank // options.ranks_per_host for rank in ranks)
    if options.host:
        topology = made_up_host(*options.host)
    both = options.check is None and options.table is None
    if both or options.check is not None:
        try:
            check_plans(topology, options.check or [])
        except PlanError as error:
            sys.exit(str(error))
    if both or options.table is not None:
        print_table(topology, options.table or list(CALLS))


if __name__ == "__main__":
    main()
