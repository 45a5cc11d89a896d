"""Dense collectives on one host, against the fastest MPI at each size."""

from driver.contenders import MPIS
from driver.sweep import SIZES, Sweep
from driver.targets import NearBareLoop, Target

WITH_BARE_LOOP = ("coterie", *MPIS, "gloo", "bare")

SWEEPS = {
    "all_reduce": Sweep(
        "all_reduce of float32 in place, 2 ranks",
        "all_reduce",
        [
            Target(2, SIZES[:2]),
            Target(3, SIZES[-1:]),
            Target(1.8, SIZES, mean=True),
            Target(1, SIZES),
            NearBareLoop(1.2, 0.15e-6, SIZES),
        ],
        WITH_BARE_LOOP,
    ),
    "shared": Sweep(
        "all_reduce of float32 in place, 2 ranks, shared arrays",
        "all_reduce",
        [Target(4, SIZES[2:])],
        WITH_BARE_LOOP,
        sizes=SIZES[2:],
        shared=True,
    ),
    **{
        name: Sweep(f"{name} with out=, 2 ranks", name, [Target(1.3, SIZES, mean=True)])
        for name in ("all_gather", "reduce_scatter", "broadcast", "all_to_all")
    },
    **{
        f"{ranks}_ranks": Sweep(
            f"all_reduce of float32 in place, {ranks} ranks",
            "all_reduce",
            [Target(1.2, SIZES, mean=True)],
            ranks=ranks,
        )
        for ranks in (4, 8)
    },
    "32_ranks": Sweep(
        "all_reduce of float32 in place, 32 ranks",
        "all_reduce",
        [Target(1.2, SIZES[:4]), Target(2, SIZES[:4], mean=True)],
        ("coterie", "openmpi", "intel"),
        ("openmpi", "intel"),
        ranks=32,
        sizes=SIZES[:4],
    ),
    "jax": Sweep(
        "all_reduce of float32 in a jitted loop, 2 ranks",
        "all_reduce",
        [Target(1, SIZES[:4]), Target(2, SIZES[:4], mean=True)],
        ("coterie", "mpi4jax"),
        ["mpi4jax"],
        sizes=SIZES[:4],
        library="ranks.with_jax:Coterie",
    ),
}
