"""all_reduce over loopback TCP."""

from driver.sweep import SIZES, Sweep
from driver.targets import Target

SWEEP = Sweep(
    "all_reduce of float32 in place, 2 ranks, loopback TCP",
    "all_reduce",
    [Target(1.2, SIZES, mean=True), Target(0.9, SIZES), Target(1, SIZES, peers=["gloo"])],
    contenders=("coterie", "openmpi", "gloo"),
    peers=["openmpi"],
    tcp=True,
)
