"""A GradientSync that takes a torch module's gradients from autograd hooks."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from coterie._arrays.inputs import NDArray
from coterie._group import Group
from coterie._sparse.rows import SparseRows
from coterie.train import _consistency
from coterie.train._parameters import Parameters, entries
from coterie.train._sync import GradientSync

_by_module: weakref.WeakKeyDictionary[Any, weakref.ref[ModuleSync]] = weakref.WeakKeyDictionary()

_ADVICE = (
    "After GradientSync.attach, every rank must load, replace or add the same parameters. "
    "Or attach again, which copies rank 0's."
)


class _Stamp(NamedTuple):
    """Where a parameter's values are, and how often torch has written to them."""

    address: int
    version: int

    @classmethod
    def of(cls, param: Any) -> _Stamp:
        return cls(param.data_ptr(), 0 if param.is_inference() else param._version)


class ModuleSync(GradientSync):
    """Until the last pass of a step, torch itself accumulates in each parameter's `grad`.

    torch tells nobody when a parameter is unfrozen, replaced or loaded, so each step looks.
    """

    def __init__(self, group: Group, module: Any, **options: Any) -> None:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(module, torch.nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
        self._module, every = module, dict(module.named_parameters())
        params = {name: param for name, param in every.items() if param.requires_grad}
        options.setdefault("sparse", _sparse_names(module, params))
        super().__init__(group, params, **options)
        for tensor in (*every.values(), *module.buffers()):
            values = tensor.detach()
            self._group.broadcast(values, out=values)
        if module in _by_module and (earlier := _by_module[module]()) is not None:
            earlier.close()
        _by_module[module] = weakref.ref(self)
        self._stamps = {name: _Stamp.of(param) for name, param in every.items()}
        self._is_first_step = True
        self._has_changed = self._is_suspect = False
        self._leftovers = weakref.WeakValueDictionary(
            {id(param): param.grad for param in every.values() if param.grad is not None}
        )
        self._hooks: dict[int, Any] = {}
        self._hook_parameters()

    def add(self, key: Hashable, gradient: Any) -> None:
        raise TypeError("an attached GradientSync takes gradients from the parameters' grad")

    def close(self) -> None:
        for hook in self._hooks.values():
            hook.remove()
        super().close()

    def _hook_parameters(self) -> None:
        self._index_of = {id(param): i for i, param in enumerate(self._parameters.arrays)}
        for gone in self._hooks.keys() - self._index_of.keys():
            self._hooks.pop(gone).remove()
        for param in self._parameters.arrays:
            if param.requires_grad and id(param) not in self._hooks:
                self._hooks[id(param)] = param.register_post_accumulate_grad_hook(self._on_gradient)

    def _on_gradient(self, param: Any) -> None:
        index = self._index_of[id(param)]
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
        self._reduce_grads(range(len(self._parameters)))
        if self._is_suspect:
            self._compare([], self._stamps)
        if self._has_changed:
            self._reduce_grads(self._adopt())
        return [param.grad for param in self._parameters.arrays]

    def _reduce_grads(self, indices: Iterable[int]) -> None:
        params = {index: self._parameters.arrays[index] for index in indices}
        for index, param in params.items():
            if not self._filled[index]:
                self._move(index, param)
        gradients = super()._finish_step()
        for index, param in params.items():
            gradient = gradients[index]
            if isinstance(gradient, SparseRows):
                gradient = gradient.to_torch()
            elif gradient is not None and not param.is_contiguous():
                # Optimizers expect the parameter's strides.
                gradient = sys.modules["torch"].empty_like(param).copy_(gradient)
            param.grad = gradient

    def _used_anywhere(self) -> NDArray:
        """Which parameters have a gradient on some rank.

        Also checks that the modules still agree.
        """
        every = dict(self._module.named_parameters())
        flags = [*self._filled.tolist(), bool(self._unsynced(every))]
        totals, is_same = _consistency.sum_and_compare([self._group], flags, self._writes(every))
        self._has_changed, self._is_suspect = bool(totals[-1]), not is_same
        return totals[:-1]

    def _unsynced(self, every: dict[str, Any]) -> list[str]:
        """The parameters that got a gradient, and have no place in the buckets."""
        return [
            name
            for name, param in every.items()
            if id(param) not in self._index_of
            and param.grad is not None
            and (param.requires_grad or param.grad is not self._leftovers.get(id(param)))
        ]

    def _writes(self, every: dict[str, Any]) -> list[str]:
        """What became of each parameter since the last step.

        An optimizer writes equally often on all ranks, so a count will do for that. Values are read
        only if they have moved, or changed before any optimizer could step.
        """
        lines = []
        for name, before in self._stamps.items():
            if name in every:
                now = self._stamps[name] = _Stamp.of(every[name])
                if now.address != before.address or (self._is_first_step and now != before):
                    lines.append(_consistency.checksum(every[name]))
                else:
                    lines.append(str(now.version - before.version))
        self._is_first_step = False
        return lines

    def _compare(self, description: list[str], names: Iterable[str]) -> None:
        every = dict(self._module.named_parameters())
        values = [
            f"the values of parameter {name!r} have checksum {_consistency.checksum(every[name])}"
            for name in names
            if name in every
        ]
        found = self._group.all_gather_object([*description, *values])
        _consistency.alike(self._group, found, "module", _ADVICE)

    def _adopt(self) -> list[int]:
        """Lay the buckets out for the module as it is now. Returns the new parameters' indices."""
        every = dict(self._module.named_parameters())
        wanted = set().union(*self._group.all_gather_object(self._unsynced(every)))
        params = {n: p for n, p in every.items() if n in wanted or id(p) in self._index_of}
        new = {name: param for name, param in params.items() if id(param) not in self._index_of}
        sparse = _sparse_names(self._module, new)
        sparse += [n for n, param in params.items() if self._index_of.get(id(param)) in self._rows]
        parameters = Parameters(entries(params))
        self._compare([f"new parameters {list(new)}, {sparse=}", *parameters.in_words()], new)
        self._lay_out(parameters, sparse)
        self._hook_parameters()
        self._stamps |= {name: _Stamp.of(param) for name, param in new.items()}
        return [parameters.index(name) for name in new]


def _sparse_names(module: Any, params: dict[str, Any]) -> list[str]:
    """The weights of sparse embeddings, unless they are tied to a layer that makes them dense."""
    nn = sys.modules["torch"].nn
    dense = {
        id(param)
        for layer in module.modules()
        if not (isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse)
        for param in layer.parameters(recurse=False)
    }
    return [name for name, param in params.items() if id(param) not in dense]
