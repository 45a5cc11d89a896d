"""The command line's choices, as suites see them."""

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from driver.contenders import BASELINE, CONTENDERS
from driver.install import UnavailableError


@dataclass(frozen=True)
class Settings:
    contenders: tuple[str, ...]
    sizes: tuple[int, ...] | None
    """None leaves each suite its own."""
    rounds: int
    seconds: float
    """How long one contender is timed in one round."""
    cases: tuple[str, ...] = ("*",)
    """Shell patterns for the names of cases."""
    ranks: int = 2
    """For whole programs."""

    @property
    def builds(self) -> list[str]:
        """The contenders that are builds of Coterie: ours, and the baseline if there is one."""
        return [name for name in ("coterie", BASELINE) if name in self.contenders]

    def choose(self, cases: Collection[str]) -> list[str]:
        chosen = [case for case in cases if any(fnmatchcase(case, each) for each in self.cases)]
        if not chosen:
            raise UnavailableError("--cases names none of its cases")
        return chosen

    def available(self, names: Iterable[str], notes: list[str]) -> list[str]:
        """Install the chosen contenders among these. Note those that can't run, return the rest.

        The baseline competes wherever Coterie does.
        """
        ready = []
        entries = (self.builds if name == "coterie" else [name] for name in names)
        for name in itertools.chain.from_iterable(entries):
            if name in self.contenders:
                try:
                    CONTENDERS[name].install()
                    ready.append(name)
                except UnavailableError as reason:
                    notes.append(f"{CONTENDERS[name].label} is skipped: {reason}.")
        return ready

    def need_coterie(self) -> None:
        if "coterie" not in self.contenders:
            raise UnavailableError("it measures Coterie, which is not among the contenders")
        CONTENDERS["coterie"].install()
