"""A GradientSync that autograd feeds."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Hashable
from typing import Any

from coterie._group import Group
from coterie._sparse.rows import SparseRows
from coterie.train._sync import GradientSync

_by_module: weakref.WeakKeyDictionary[Any, weakref.ref[Attached]] = weakref.WeakKeyDictionary()


class Attached(GradientSync):
    """Until the last pass of a step, torch itself accumulates in each parameter's `grad`."""

    def __init__(self, group: Group, module: Any, **options: Any) -> None:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(module, torch.nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
        params = {name: param for name, param in module.named_parameters() if param.requires_grad}
        options.setdefault("sparse", _sparse_names(torch, module, params))
        super().__init__(group, params, **options)
        for tensor in (*module.parameters(), *module.buffers()):
            values = tensor.detach()
            self._group.broadcast(values, out=values)
        if module in _by_module and (earlier := _by_module[module]()) is not None:
            earlier.close()
        _by_module[module] = weakref.ref(self)
        self._hooks = [
            param.register_post_accumulate_grad_hook(functools.partial(self._on_gradient, index))
            for index, param in enumerate(params.values())
        ]

    def add(self, key: Hashable, gradient: Any) -> None:
        raise TypeError("an attached GradientSync takes gradients from the parameters' grad")

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        super().close()

    def _on_gradient(self, index: int, param: Any) -> None:
        self._require_new(index)
        if self._is_last_pass():
            self._move(index, param)
        self._added.add(index)

    def _move(self, index: int, param: Any) -> None:
        if param.grad is not None:
            self._take(index, param.grad)
            # The next layer's gradient can reuse its memory while that is still in the cache. And
            # a step taken without `wait` changes nothing, rather than each rank in its own way.
            param.grad = None

    def _finish_step(self) -> list[Any]:
        torch, params = sys.modules["torch"], self._parameters.arrays
        for index, param in enumerate(params):
            if not self._filled[index]:
                self._move(index, param)
        for param, gradient in zip(params, super()._finish_step(), strict=True):
            if isinstance(gradient, SparseRows):
                gradient = gradient.to_torch()
            elif gradient is not None and not param.is_contiguous():
                gradient = torch.empty_like(param).copy_(gradient)  # Optimizers expect its strides.
            param.grad = gradient
        return [param.grad for param in params]


def _sparse_names(torch: Any, module: Any, params: dict[str, Any]) -> list[str]:
    """The weights of sparse embeddings, unless they are tied to a layer that makes them dense."""
    dense = {
        id(param)
        for layer in module.modules()
        if not (isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag) and layer.sparse)
        for param in layer.parameters(recurse=False)
    }
    return [name for name, param in params.items() if id(param) not in dense]
