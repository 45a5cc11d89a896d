"""The suites. Each is a function from the settings to a result."""

from collections.abc import Callable

from driver.report import Result
from driver.settings import Settings
from suites import (
    dense,
    iterators,
    memory,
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
    "memory": memory.measure,
    "startup": startup.measure,
    "tcp": tcp.SWEEP,
    "shaped": shaped.measure,
    "iterators": iterators.measure,
    "iterator_growth": iterators.measure_growth,
    "sparse": sparse.measure,
    "sparse_growth": sparse.measure_growth,
    **torch_backend.SUITES,
    "windows": windows.measure,
    "training": training.measure,
    "recovery": recovery.measure,
}
