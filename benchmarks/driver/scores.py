"""The table and the verdicts of a suite of named cases."""

import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from driver.contenders import BASELINE, CONTENDERS
from driver.report import Result, Verdict, figure, times
from driver.rounds import Samples
from driver.targets import ratio


@dataclass(frozen=True)
class Scores:
    """`subject` is `each` times as fast as the fastest peer in every case, and `mean` overall."""

    cases: Collection[str]
    peers: Sequence[str]
    each: float | None
    mean: float | None = None
    subject: str = "coterie"

    def report(self, result: Result, rows: Mapping[str, Samples], unit: str) -> None:
        result.table = self._table(rows, unit)
        result.verdicts = self.judge(rows)
        result.data = {"seconds": rows}

    def judge(self, rows: Mapping[str, Samples]) -> list[Verdict]:
        """A case can miss its target in any run, but only a full run can meet the targets."""
        if self.each is None:
            return []
        known, needed = self._ratios(rows, self.peers), {self.subject, *self.peers}
        complete = all(needed <= rows.get(case, {}).keys() for case in self.cases)
        left_out = "" if complete else "; some cases or contenders left out"
        short = [case for case in known if known[case] < self.each]
        measured = "no ratio"
        if known:
            worst = min(known, key=known.__getitem__)
            measured = f"{len(short)} of {len(known)} below; {times(known[worst])} in {worst}"
        verdicts = [
            Verdict(
                f"{times(self.each)} {self._against} in each case",
                measured + left_out,
                "missed" if short else "met" if complete else "not judged",
            )
        ]
        if self.mean is not None:
            mean = statistics.geometric_mean(known.values()) if known else 0
            verdicts.append(
                Verdict(
                    f"geometric mean {times(self.mean)}",
                    (times(mean) if known else "no ratio") + left_out,
                    "not judged" if not complete else "met" if mean >= self.mean else "missed",
                )
            )
        return verdicts

    @property
    def _against(self) -> str:
        return "the fastest MPI" if len(self.peers) > 1 else CONTENDERS[self.peers[0]].label

    def _table(self, rows: Mapping[str, Samples], unit: str) -> list[list[str]]:
        scale = {"ms": 1e3, "\N{MICRO SIGN}s": 1e6}[unit]
        columns = [[unit, *rows, "geometric mean"]]
        for name in dict.fromkeys(name for row in rows.values() for name in row):
            cells = [
                figure(statistics.median(row[name]) * scale) if name in row else "-"
                for row in rows.values()
            ]
            columns.append([CONTENDERS[name].label, *cells, ""])
        for label, peers in ((self._against, self.peers), ("the baseline", [BASELINE])):
            if ratios := self._ratios(rows, peers):
                cells = [times(ratios[case]) if case in ratios else "-" for case in rows]
                mean = statistics.geometric_mean(ratios.values())
                columns.append([f"against {label}", *cells, times(mean)])
        return [list(line) for line in zip(*columns, strict=True)]

    def _ratios(self, rows: Mapping[str, Samples], peers: Sequence[str]) -> dict[str, float]:
        ratios = {case: ratio(row, self.subject, peers) for case, row in rows.items()}
        return {case: value for case, value in ratios.items() if value is not None}
