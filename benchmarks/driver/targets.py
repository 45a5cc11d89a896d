"""Speed targets, and whether a sweep's times meet them."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from driver.contenders import CONTENDERS
from driver.report import Outcome, Verdict, size_label, times
from driver.rounds import Samples, speedup

# Where a target lies this close to the bare loop, or beyond it, coming this close is enough.
ALLOWANCE_FACTOR = 1.3
ALLOWANCE_SECONDS = 0.25e-6


def ratio(row: Samples, name: str, peers: Sequence[str]) -> float | None:
    """Return how many times faster `name` is than the fastest peer, if both were timed."""
    if name not in row:
        return None
    return min((speedup(row[name], row[peer]) for peer in peers if peer in row), default=None)


def _against_allowance(row: Samples, peers: Sequence[str]) -> float | None:
    if "bare" not in row or "coterie" not in row:
        return None
    # Where a peer beats it, the bare loop is not the limit, and excuses no loss to that peer.
    if (ratio(row, "bare", peers) or 0) < 1:
        return ratio(row, "coterie", peers)
    return _within_bare_loop(row, ALLOWANCE_FACTOR, ALLOWANCE_SECONDS)


def _within_bare_loop(row: Samples, factor: float, seconds: float) -> float:
    """Return at least 1 if Coterie takes at most `factor` times as long, or `seconds` longer."""
    return speedup(row["coterie"], [max(t * factor, t + seconds) for t in row["bare"]])


@dataclass(frozen=True)
class Target:
    """Coterie is `factor` times as fast as the fastest peer: at each size, or on geometric mean."""

    factor: float
    sizes: Sequence[int]
    mean: bool = False
    peers: Sequence[str] = ()
    """Replaces the sweep's peers."""

    def judge(self, rows: Mapping[int, Samples], peers: Sequence[str]) -> Verdict:
        peers = self.peers or peers
        ratios = {size: ratio(rows.get(size, {}), "coterie", peers) for size in self.sizes}
        known = {size: value for size, value in ratios.items() if value is not None}
        complete = len(known) == len(self.sizes)
        if not known or (self.mean and not complete):
            return Verdict(self._name(), "needs sizes or contenders left out", "not judged")
        slack = {size: _against_allowance(rows[size], peers) or 0 for size in known}
        if self.mean:
            value = statistics.geometric_mean(known.values())
            allowed = all(slack.values()) and statistics.geometric_mean(slack.values()) >= 1
            return Verdict(self._name(), times(value), _outcome(value >= self.factor, allowed))
        short = [size for size in known if known[size] < self.factor]
        shown = short or [min(known, key=known.__getitem__)]
        measured = ", ".join(f"{times(known[size])} at {size_label(size)}" for size in shown)
        outcome = _outcome(not short, all(slack[size] >= 1 for size in short))
        if not complete and outcome != "missed":
            return Verdict(self._name(), f"{measured}; some sizes left out", "not judged")
        return Verdict(self._name(), measured, outcome)

    def _name(self) -> str:
        first, last = size_label(self.sizes[0]), size_label(self.sizes[-1])
        where = f"at {first}" if first == last else f"from {first} to {last}"
        whom = "".join(f" {CONTENDERS[name].label}" for name in self.peers)
        factor = f"{self.factor:g}\N{MULTIPLICATION SIGN}{whom}"
        return f"geometric mean {factor}" if self.mean else f"{factor} {where}"


@dataclass(frozen=True)
class NearBareLoop:
    """At each size, Coterie is within `factor` times or `seconds` of the bare loop."""

    factor: float
    seconds: float
    sizes: Sequence[int]

    def judge(self, rows: Mapping[int, Samples], peers: Sequence[str]) -> Verdict:
        margin = f"{self.seconds * 1e6:g} \N{MICRO SIGN}s"
        name = f"within {times(self.factor)} or {margin} of the bare loop"
        if not all({"coterie", "bare"} <= rows.get(size, {}).keys() for size in self.sizes):
            return Verdict(name, "needs sizes or contenders left out", "not judged")
        slack = {
            size: _within_bare_loop(rows[size], self.factor, self.seconds) for size in self.sizes
        }
        worst = min(slack, key=slack.__getitem__)
        measured = f"{1 / slack[worst]:.0%} of that limit at {size_label(worst)}"
        return Verdict(name, measured, _outcome(slack[worst] >= 1, allowed=False))


def _outcome(met: bool, allowed: bool) -> Outcome:
    return "met" if met else "met by the bare-loop allowance" if allowed else "missed"
