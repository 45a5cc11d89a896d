"""What makes a ShardedOptimizer one that torch's learning-rate schedulers accept."""

from __future__ import annotations

import functools
from typing import Any

import torch

from coterie.train._rules import TorchRule


@functools.cache
def subclass_of(base: Any) -> Any:
    class TorchShardedOptimizer(base, torch.optim.Optimizer):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options)
            assert isinstance(self._rule, TorchRule)
            torch.optim.Optimizer.__init__(self, self.param_groups, self._rule.inner.defaults)
            self._complete = True

        def add_param_group(self, param_group: dict[str, Any]) -> None:
            if hasattr(self, "_complete"):
                raise TypeError(
                    "a ShardedOptimizer's parameters are fixed. Give it all of them at the start: "
                    "it leaves alone those that have no gradient."
                )
            super().add_param_group(param_group)

    return TorchShardedOptimizer
