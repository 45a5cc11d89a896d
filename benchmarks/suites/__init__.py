"""The suites. Each is a function from the settings to a result."""

from collections.abc import Callable, Collection, Sequence

from driver.contenders import EARLIER, MPIS
from driver.report import Result
from driver.settings import Settings
from driver.sweep import Sweep
from ranks.everyday import EVERYDAY, LAYERED
from ranks.programs import PROGRAMS
from suites import (
    dense,
    encrypted,
    everyday,
    iterators,
    matching,
    memory,
    programs,
    recovery,
    shaped,
    sparse,
    startup,
    tcp,
    torch_backend,
    training,
    windows,
)

SUITES: dict[str, Callable[[Settings], Result]] = {
    **dense.SWEEPS,
    "everyday": everyday.measure,
    "programs": programs.measure,
    "mpi_everyday": everyday.measure_mpi_layer,
    "mpi_programs": programs.measure_layer,
    "layered": everyday.measure_layered,
    "matching": matching.measure,
    "memory": memory.measure,
    "startup": startup.measure,
    "tcp": tcp.SWEEP,
    "shaped": shaped.measure,
    "encrypted": encrypted.measure,
    "iterators": iterators.measure,
    "iterator_growth": iterators.measure_growth,
    "sparse": sparse.measure,
    "sparse_growth": sparse.measure_growth,
    **torch_backend.SUITES,
    "windows": windows.measure,
    "training": training.measure,
    "recovery": recovery.measure,
}

CASES: dict[str, Collection[str]] = {
    "everyday": EVERYDAY,
    "programs": PROGRAMS,
    "mpi_everyday": EVERYDAY,
    "mpi_programs": PROGRAMS,
    "layered": LAYERED,
    "matching": matching.CASES,
    "torch_calls": torch_backend.SMALL,
    "torch_large": torch_backend.LARGE,
}
"""What `--cases` chooses from."""

PEERS: dict[str, Sequence[str]] = {
    **{name: suite.contenders for name, suite in SUITES.items() if isinstance(suite, Sweep)},
    **dict.fromkeys(("everyday", "programs", "mpi_everyday", "mpi_programs", "windows"), MPIS),
    "layered": [EARLIER],
    "encrypted": ["openmpi"],
}
"""The contenders to install for a suite while the network can still be reached."""
