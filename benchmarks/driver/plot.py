"""One picture: a sweep's speeds against the fastest peer, and beside it the everyday calls'."""

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from driver.contenders import CONTENDERS, MPIS
from driver.report import Result, figure, size_label
from driver.rounds import Samples
from driver.targets import ratio

COLOURS = {
    "coterie": "#1f6feb",
    "shared": "#0b2f6b",
    "intel": "#6e7781",
    "openmpi": "#a0a8b1",
    "mpich": "#ccd2d8",
    "gloo": "#e0a458",
}


def draw(results: Mapping[str, Result], path: Path) -> None:
    """Draw the first sweep, and the everyday calls if they ran."""
    from matplotlib.figure import Figure

    if calls := results["everyday"].data.get("seconds") if "everyday" in results else None:
        picture = Figure(figsize=(13, 5), layout="constrained")
        left, right = picture.subfigures(1, 2, width_ratios=(3, 2))
        _draw_sweep(results, left)
        _draw_calls(calls, right.subplots())
    else:
        _draw_sweep(results, picture := Figure(figsize=(9.5, 4.2), layout="constrained"))
    picture.savefig(path, dpi=150)


def _draw_calls(rows: Mapping[str, Samples], axes: Any) -> None:
    speeds = sorted((speed, n) for n, row in rows.items() if (speed := ratio(row, "coterie", MPIS)))
    widths = [speed for speed, _ in speeds]
    bars = axes.barh([name for _, name in speeds], widths, color=COLOURS["coterie"])
    axes.bar_label(bars, [f"{speed:.1f}" for speed in widths], fontsize=8, padding=2)
    axes.axvline(1, color="black", linewidth=0.7, linestyle=":")
    axes.tick_params(axis="y", labelsize=8)
    axes.margins(x=0.08, y=0.01)
    axes.set_xlabel("speed against the fastest MPI")
    axes.set_title("everyday calls, 2 ranks", loc="left")
    axes.spines[["top", "right"]].set_visible(False)


def _draw_sweep(results: Mapping[str, Result], picture: Any) -> None:
    """For all_reduce, Coterie on shared arrays joins it if that ran."""
    suite, result = next((name, r) for name, r in results.items() if "peers" in r.data)
    rows, peers = result.data["seconds"], result.data["peers"]
    shared = (
        results["shared"].data["seconds"] if suite == "all_reduce" and "shared" in results else {}
    )

    axes = picture.subplots()
    width, labelled = 0.86 / len(COLOURS), {}
    for position, (size, row) in enumerate(rows.items()):
        speeds = {name: ratio(row, name, peers) for name in COLOURS}
        speeds["shared"] = ratio(shared.get(size, {}), "coterie", peers)
        bars = {name: speed for name, speed in speeds.items() if speed is not None}
        for index, (name, speed) in enumerate(bars.items()):
            x = position + (index - (len(bars) - 1) / 2) * width
            bar = axes.bar(x, speed, width * 0.94, color=COLOURS[name])
            if name in ("coterie", "shared"):
                axes.bar_label(bar, [f"{speed:.1f}"], fontsize=9, padding=2)
            labelled[name] = bar[0]

    axes.axhline(1, color="black", linewidth=0.7, linestyle=":")
    axes.set_xticks(range(len(rows)), [_tick(size, row) for size, row in rows.items()])
    against = "the fastest MPI" if len(peers) > 1 else CONTENDERS[peers[0]].label
    axes.set_ylabel(f"speed against {against}")
    axes.set_xlabel("size (Coterie's time per call)")
    axes.margins(y=0.08)
    axes.set_title(result.title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    names = [name for name in COLOURS if name in labelled]
    picture.legend(
        [labelled[name] for name in names],
        [CONTENDERS[n].label if n in CONTENDERS else "Coterie, shared arrays" for n in names],
        loc="outside lower center",
        ncols=len(COLOURS),
        frameon=False,
        fontsize=9,
        columnspacing=1,
    )


def _tick(size: int, row: Samples) -> str:
    if "coterie" not in row:
        return size_label(size)
    microseconds = figure(statistics.median(row["coterie"]) * 1e6)
    return f"{size_label(size)}\n({microseconds} \N{MICRO SIGN}s)"
