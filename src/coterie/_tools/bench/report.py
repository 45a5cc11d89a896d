"""The results as nccl-tests' table and as JSON."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

from coterie._tools.bench.measure import DeviceRow, Row
from coterie._tools.bench.options import BenchOptions, Collective

_LINE = "{:>13} {:>12} {:>10} {:>5} {:>11} {:>8} {:>8} {:>7}"
_DEVICE_LINE = " {:>7} {:>11} {:>11}"


@dataclass(frozen=True)
class Report:
    options: BenchOptions
    ranks: int
    transport: str
    rows: list[Row]

    @property
    def wrong(self) -> int:
        return sum(row.wrong for row in self.rows)

    @property
    def dtype(self) -> str | None:
        return None if self.options.collective is Collective.barrier else self.options.dtype

    @property
    def op(self) -> str | None:
        return self.options.op if self.options.collective.reduces else None

    @property
    def title(self) -> str:
        ranks = f"{self.ranks} rank{'s' * (self.ranks > 1)}"
        arrays = ", shared arrays" * self.options.shared
        arrays += f", on {self.options.device}" * (self.options.device != "cpu")
        return f"{self.options.collective} on {ranks}, transport {self.transport}{arrays}"

    def table(self) -> str:
        headings = [
            ("size", "count", "type", "op", "time", "algbw", "busbw", "#wrong"),
            ("(B)", "(elements)", "", "", "(us)", "(GB/s)", "(GB/s)", ""),
        ]
        lines = [f"# {self.title}", "#"]
        lines += ["#" + _LINE.format(*heading) for heading in headings]
        if self.options.device != "cpu":
            lines[-2] += _DEVICE_LINE.format("route", "torch NCCL", "torch Gloo")
            lines[-1] += _DEVICE_LINE.format("", "(us)", "(us)")
        lines[-1] = lines[-1].rstrip()
        for row in self.rows:
            figures = (f"{x:.2f}" for x in (row.time_us, row.algbw_gb_s, row.busbw_gb_s))
            cells = row.size, row.count, self.dtype or "none", self.op or "none"
            lines.append(" " + _LINE.format(*cells, *figures, row.wrong))
            if isinstance(row, DeviceRow):
                times = ("-" if t is None else f"{t:.2f}" for t in (row.nccl_us, row.gloo_us))
                lines[-1] += _DEVICE_LINE.format(row.route or "-", *times)
        average = sum(row.busbw_gb_s for row in self.rows) / len(self.rows)
        lines.append(f"# Wrong values      : {self.wrong} {'FAILED' if self.wrong else 'OK'}")
        lines.append(f"# Avg bus bandwidth : {average:.2f}")
        return "\n".join(lines)

    def json(self) -> str:
        fields = {
            "collective": self.options.collective,
            "ranks": self.ranks,
            "transport": self.transport,
            "shared": self.options.shared,
            "dtype": self.dtype,
            "op": self.op,
            "wrong": self.wrong,
            "rows": [asdict(row) for row in self.rows],
        }
        return json.dumps(fields)
