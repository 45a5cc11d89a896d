"""The command line's choices, as suites see them."""

from collections.abc import Iterable
from dataclasses import dataclass

from driver.contenders import CONTENDERS
from driver.install import UnavailableError


@dataclass(frozen=True)
class Settings:
    contenders: tuple[str, ...]
    sizes: tuple[int, ...] | None
    """None leaves each suite its own."""
    rounds: int
    seconds: float
    """How long one contender is timed in one round."""

    def available(self, names: Iterable[str], notes: list[str]) -> list[str]:
        """Install the chosen contenders among these. Note those that can't run, return the rest."""
        ready = []
        for name in names:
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
