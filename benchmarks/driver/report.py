"""What a suite hands back, and its Markdown."""

import sys
from dataclasses import dataclass, field
from typing import Any, Literal

Outcome = Literal["met", "met by the bare-loop allowance", "missed", "not judged"]


@dataclass
class Verdict:
    target: str
    measured: str
    outcome: Outcome


@dataclass
class Result:
    title: str
    table: list[list[str]] = field(default_factory=list)
    """The header, then the rows."""
    notes: list[str] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)
    """The measurements behind the table, in seconds and bytes."""

    def markdown(self) -> str:
        verdicts = [f"- {v.target}: **{v.outcome}** ({v.measured})" for v in self.verdicts]
        parts = [f"## {self.title}", table(self.table), *self.notes, "\n".join(verdicts)]
        return "\n\n".join(filter(None, parts)) + "\n"


def table(rows: list[list[str]], text_columns: int = 1) -> str:
    """Lay out a header and rows, with the leading text columns on the left."""
    if not rows:
        return ""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * (w - 1) + ("-" if i < text_columns else ":") for i, w in enumerate(widths)]
    lines = (
        (
            cell.ljust(width) if i < text_columns else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in [rows[0], rule, *rows[1:]]
    )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def figure(value: float) -> str:
    """Three significant digits, with no exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.{0 if rounded >= 100 else 1 if rounded >= 10 else 2}f}"


def times(ratio: float) -> str:
    return f"{figure(ratio)}\N{MULTIPLICATION SIGN}"


def size_label(nbytes: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes % scale == 0:
            return f"{nbytes // scale} {unit}"
    return f"{nbytes} B"


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
