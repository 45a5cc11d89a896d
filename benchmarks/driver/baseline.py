"""Setting a suite's own measurements beside those of the build that `--baseline` names."""

from collections.abc import Mapping, Sequence
from statistics import median

from driver.contenders import BASELINE, CONTENDERS
from driver.report import figure, table, times
from driver.rounds import speedup


def key(name: str, build: str) -> str:
    """Return the key of a measurement that is made on each build."""
    return f"{name}, {BASELINE}" if build == BASELINE else name


def comparison(samples: Mapping[str, Sequence[float]], heading: str = "ms") -> list[str]:
    """Return a table of the times that both builds have, as a note. Without any, return no note."""
    rows = [
        [name, figure(median(ours) * 1e3), figure(median(old) * 1e3), times(speedup(ours, old))]
        for name, ours in samples.items()
        if (old := samples.get(key(name, BASELINE)))
    ]
    if not rows:
        return []
    return [table([[heading, "Coterie", CONTENDERS[BASELINE].label, "faster by"], *rows])]
