"""Time and bandwidth against size."""

from __future__ import annotations

from pathlib import Path

from coterie._tools.bench.options import format_size
from coterie._tools.bench.report import Report

_SUFFIXES = (".png", ".svg", ".pdf")


def check(path: Path) -> None:
    """Raise `ValueError` now for what would keep `draw` from working after the measurements."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"the name of a plot must end in one of {', '.join(_SUFFIXES)}: {path}")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise ValueError("--plot needs matplotlib: pip install matplotlib") from None


def draw(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(report.title)
    time, bandwidth = figure.subplots(1, 2)
    rows = report.rows
    sizes = [row.size for row in rows]
    time.plot(sizes, [row.time_us for row in rows], marker="o")
    time.set(yscale="log", ylabel="time per call (\N{MICRO SIGN}s)")
    bandwidth.plot(sizes, [row.busbw_gb_s for row in rows], marker="o", label="busbw")
    bandwidth.plot(sizes, [row.algbw_gb_s for row in rows], marker="x", ls=":", label="algbw")
    bandwidth.set(ylabel="GB/s", ylim=(0, None))
    bandwidth.legend()
    ticks = sizes[:: -(-len(sizes) // 6)]
    for axes in (time, bandwidth):
        # A barrier's one size is 0, which a logarithmic axis can't show.
        if sizes[0]:
            axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [format_size(size) for size in ticks])
        axes.set_xlabel("size")
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=150)
