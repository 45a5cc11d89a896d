"""Dynamic loss scaling that all ranks agree on."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

from coterie._arrays import checks
from coterie._group import Group
from coterie.train import _checks, _consistency
from coterie.train._gradients import Gradient, collect, require_disjoint
from coterie.train._interrupts import as_one_collective

_VERSION = 1
_LARGEST_SCALE = float(np.finfo(np.float32).max)

Groups = Group | Iterable[Group] | Mapping[Any, Group]


class _State(msgspec.Struct, frozen=True):
    scale: Annotated[float, msgspec.Meta(ge=1, le=_LARGEST_SCALE)]
    finite_in_a_row: Annotated[int, msgspec.Meta(ge=0)]
    skipped_in_a_row: Annotated[int, msgspec.Meta(ge=0)]


class LossScaler:
    """Keeps small float16 gradients from vanishing, by multiplying the loss.

    `groups` is a group, several, or a mesh, in the same order on every rank. The scale is
    multiplied by `growth` after `growth_interval` finite steps in a row, and by `backoff` at each
    skipped step from the `patience`-th in a row. It stays between 1 and the largest float32.
    """

    __module__ = "coterie.train"

    def __init__(
        self,
        groups: Groups,
        init_scale: float = 2**16,
        growth: float = 2,
        backoff: float = 0.5,
        growth_interval: int = 2000,
        patience: int = 1,
    ) -> None:
        self.groups = groups
        self._optimizer: weakref.ref[Any] | None = None
        self._state = _State(_checks.real(init_scale, "init_scale"), 0, 0)
        self._growth = _checks.real(growth, "growth")
        self._backoff = _checks.real(backoff, "backoff")
        self._growth_interval = checks.count(growth_interval, "growth_interval")
        self._patience = checks.count(patience, "patience")
        if not 1 <= self._state.scale <= _LARGEST_SCALE:
            raise ValueError(f"init_scale must be from 1 to {_LARGEST_SCALE:.1e}, not {init_scale}")
        if not 1 <= self._growth < math.inf:
            raise ValueError(f"growth must be finite and at least 1, not {growth}")
        if not 0 < self._backoff <= 1:
            raise ValueError(f"backoff must be above 0 and at most 1, not {backoff}")

    @property
    def groups(self) -> tuple[Group, ...]:
        """The groups whose ranks skip a step together. Assign to it when they change."""
        return self._groups

    @groups.setter
    def groups(self, groups: Groups) -> None:
        several = groups.values() if isinstance(groups, Mapping) else groups
        each = several if isinstance(several, Iterable) else [several]
        self._groups = tuple(_checks.group(group, "each of groups") for group in each)

    @property
    def loss_scale(self) -> float:
        """What `scale` multiplies by now."""
        return self._state.scale

    def scale(self, loss: Any) -> Any:
        """`loss` times the scale, to be differentiated in its place."""
        return loss * self._state.scale

    def unscale(self, gradients: Any) -> bool:
        """Divide `gradients` by the scale in place, and return whether to take the step.

        That is False on all ranks if any has an infinity or a NaN. It also updates the scale, so
        every rank calls it once a step, with all of its gradients or with none. A torch parameter
        stands for its `grad`. Float16 gradients are refused, and ranks whose scalers differ get a
        MismatchError.
        """
        self._require_user(None)
        found = collect(gradients).values()
        require_disjoint(found)
        for gradient in found:
            if gradient.dtype == "float16":
                raise ValueError(
                    f"{gradient.what} is float16, in which small gradients would vanish when they "
                    "are unscaled. Keep the parameters in float32 and compute under autocast, or "
                    "give the scaler to a ShardedOptimizer, which unscales float32 copies."
                )
        with as_one_collective("LossScaler.unscale", self._groups):
            finite = self._unscale(found)
            self._update(finite)
            return finite

    def state_dict(self) -> dict[str, Any]:
        """The scale and its counters, as plain numbers. The settings are not included."""
        return _checks.header("LossScaler", _VERSION) | msgspec.structs.asdict(self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned. Every rank loads it."""
        self._state = _checks.stored(state, "LossScaler", _VERSION, _State)

    def __repr__(self) -> str:
        return f"<coterie.train.LossScaler: scale {self._state.scale:g}>"

    def _serve(self, optimizer: object) -> None:
        self._optimizer = weakref.ref(optimizer)

    def _require_user(self, optimizer: object) -> None:
        """Raise if two callers use one scaler: the second would unscale twice, or by a changed
        scale.
        """
        if self._optimizer is not None and self._optimizer() not in (None, optimizer):
            raise ValueError(
                "this LossScaler serves the ShardedOptimizer that it was last given to, whose step "
                "unscales the gradients itself. Use parameter groups in one optimizer, or make "
                "another scaler for another loss."
            )

    def _unscale(self, gradients: Iterable[Gradient], *also: Group) -> bool:
        found = 0
        for gradient in gradients:
            found |= not gradient.multiply(1 / self._state.scale)
        groups = list(dict.fromkeys((*self._groups, *also)))
        advice = "Every rank must make it with the same settings, and load the same state."
        totals = _consistency.checked_sum(groups, [found], self._in_words(), "LossScaler", advice)
        return not totals[0]

    def _in_words(self) -> list[str]:
        state = self._state
        return [
            f"the scale is {state.scale}",
            f"growth={self._growth}, backoff={self._backoff}, "
            f"growth_interval={self._growth_interval}, patience={self._patience}",
            f"{state.finite_in_a_row} finite and {state.skipped_in_a_row} skipped steps in a row",
        ]

    def _update(self, finite: bool) -> None:
        scale = self._state.scale
        if not finite:
            skipped = self._state.skipped_in_a_row + 1
            if skipped >= self._patience:
                scale = max(1.0, scale * self._backoff)
            self._state = _State(scale, 0, skipped)
        elif self._state.finite_in_a_row + 1 < self._growth_interval:
            self._state = _State(scale, self._state.finite_in_a_row + 1, 0)
        else:
            grown = scale * self._growth
            self._state = _State(grown if grown <= _LARGEST_SCALE else scale, 0, 0)
