"""Gradients that are reduced while the rest are computed."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from coterie._arrays import checks, tensors
from coterie._arrays.inputs import NDArray
from coterie._errors import ClosedError, CoterieError
from coterie._group import Group
from coterie._sparse.rows import SparseRows
from coterie.train import _arrays, _checks, _consistency
from coterie.train._buckets import Bucket, joined_rows, pack
from coterie.train._parameters import Parameters, entries

_by_module: weakref.WeakKeyDictionary[Any, weakref.ref[ModuleSync]] = weakref.WeakKeyDictionary()

_ADVICE = (
    "After GradientSync.attach, every rank must load, replace or add the same parameters. "
    "Or attach again, which copies rank 0's."
)


class GradientSync:
    """Averages the gradients of `params`, a sequence or a dict of arrays, over `group`.

    Every rank makes one. In each backward pass, `add` the gradients as they become ready, in any
    order, and then `wait`. Those of `accumulation_steps` passes are summed before they travel.
    `sparse` lists the parameters whose gradients are sparse. With `wire_dtype="bfloat16"`, dense
    float32 and float64 gradients are rounded to that on the way.
    """

    __module__ = "coterie.train"

    def __init__(
        self,
        group: Group,
        params: Any,
        *,
        op: str = "avg",
        bucket_bytes: int = 4 << 20,
        accumulation_steps: int = 1,
        wire_dtype: Any = None,
        sparse: Iterable[Hashable] = (),
    ) -> None:
        _checks.group(group)
        parameters = Parameters(entries(params))
        if op not in ("avg", "sum"):
            raise ValueError(f"op must be 'avg' or 'sum', not {op!r}")
        self._op = op
        self._cap = checks.count(bucket_bytes, "bucket_bytes")
        self._passes = checks.count(accumulation_steps, "accumulation_steps")
        self._wire = _wire_name(wire_dtype)
        keys = checks.items(sparse, "sparse")
        indices = sorted(parameters.index(key) for key in keys)
        if any(not parameters.specs[index].shape for index in indices):
            raise ValueError("a parameter without dimensions has no rows, and can't be sparse")

        settings = f"op={op}, bucket_bytes={self._cap}, accumulation_steps={self._passes}"
        settings += f", wire_dtype={self._wire}, sparse={indices}"
        found = group.all_gather_object([settings, *parameters.in_words()])
        advice = "Every rank must pass the same parameters, in the same order, and settings."
        _consistency.alike(group, found, "GradientSync", advice)
        # Ranks launch a bucket at different times, so its call has no fixed order among those that
        # the backward pass itself may make in `group`.
        self._group = group.subgroup(range(group.size))

        self._pass = self._launched = 0
        self._added: set[int] = set()  # In this pass.
        self._ended: str | None = None
        self._lay_out(parameters, keys)

    @classmethod
    def attach(cls, group: Group, module: Any, **options: Any) -> GradientSync:
        """One that takes a torch module's gradients from autograd. The options are the class's.

        It copies rank 0's parameters and buffers to the others, and replaces any that was attached
        to the module before. Call `wait` after each backward pass: it sets each parameter's `grad`.
        Parameters that are unfrozen, replaced or added later are taken up, if all ranks' are equal.
        """
        return ModuleSync(group, module, **options)

    @property
    def group(self) -> Group:
        """Its own group of the same ranks, for `stats` and `abort`. Make no collective in it."""
        return self._group

    def add(self, key: Hashable, gradient: Any) -> None:
        """Hand in the gradient of the parameter with this name or position. It is copied."""
        index = self._parameters.index(key)
        self._require_new(index)
        self._take(index, gradient)

    def wait(self, *, last: bool = False) -> Any:
        """End a backward pass, and return the reduced gradients, in a list or dict like `params`.

        It returns None instead if the step has more passes to come, which `last=True` cuts short.
        A gradient that only some ranks added is zero on the others, and one that none added is
        None. The arrays are the caller's to keep.
        """
        self._require_open()
        if not (checks.flag(last, "last") or self._is_last_pass()):
            self._pass += 1
            self._added.clear()
            return None
        self._pass = self._passes - 1
        try:
            gradients = self._finish_step()
        except BaseException as error:
            self._ended = f"its last step failed with {type(error).__name__}"
            for bucket in self._buckets if isinstance(error, CoterieError) else ():
                with contextlib.suppress(CoterieError):  # Or each would log the same error.
                    bucket.finish()
            raise
        if self._parameters.named:
            return dict(zip(self._parameters.keys, gradients, strict=True))
        return gradients

    def close(self) -> None:
        """Leave its group, and the module if it is attached. This is local and repeatable."""
        self._ended = "it was closed"
        self._group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        counts = f"{len(self._parameters)} parameters, {len(self._buckets)} buckets"
        return f"<coterie.train.GradientSync: {counts}, {self._group.size} ranks>"

    def _lay_out(self, parameters: Parameters, sparse: Iterable[Hashable]) -> None:
        self._parameters = parameters
        self._rows: dict[int, list[SparseRows]] = {parameters.index(key): [] for key in sparse}
        packs = pack(parameters, set(range(len(parameters))) - self._rows.keys(), self._cap)
        self._buckets = [Bucket(self._group, parameters, some, self._wire) for some in packs]
        self._bucket_of = {index: bucket for bucket in self._buckets for index in bucket.members}
        self._filled = np.zeros(len(parameters), bool)  # In any pass of this step.

    def _is_last_pass(self) -> bool:
        return self._pass == self._passes - 1

    def _require_open(self) -> None:
        if self._ended:
            raise ClosedError(f"this GradientSync can't be used, as {self._ended}; make a new one")

    def _require_new(self, index: int) -> None:
        self._require_open()
        if index in self._added:
            raise ValueError(
                f"parameter {self._parameters.keys[index]!r} has a gradient from this pass already."
                " Call wait() after every backward pass; accumulation_steps= sums several."
            )

    def _take(self, index: int, value: Any) -> None:
        gradient = self._parameters.gradient(index, value)
        if isinstance(gradient, SparseRows) != (index in self._rows):
            found, listed = ("dense", "is") if index in self._rows else ("sparse", "is not")
            raise TypeError(
                f"the gradient of parameter {self._parameters.keys[index]!r} is {found}, "
                f"but the parameter {listed} listed in sparse="
            )
        try:
            self._accumulate(index, gradient)
        except BaseException as error:  # A second try might count the gradient twice.
            self._ended = f"taking a gradient failed with {type(error).__name__}"
            raise

    def _accumulate(self, index: int, gradient: Any) -> None:
        if index in self._rows:
            rows, values = _arrays.copy(gradient.rows), _arrays.copy(gradient.values)
            self._rows[index].append(SparseRows(rows, values, gradient.height))
        elif self._filled[index]:
            with np.errstate(all="ignore"):  # Overflow is the loss scaler's to find.
                self._bucket_of[index].slots[index] += gradient
        else:
            self._bucket_of[index].slots[index][...] = gradient
        self._filled[index] = True
        self._added.add(index)
        if index not in self._rows and self._is_last_pass():
            self._bucket_of[index].awaited -= 1
            while self._launched < len(self._buckets) and not self._buckets[self._launched].awaited:
                self._launch_next()

    def _launch_next(self) -> None:
        self._buckets[self._launched].launch(self._op, self._filled)
        self._launched += 1

    def _used_anywhere(self) -> NDArray:
        """For each parameter, whether some rank has a gradient."""
        used: NDArray = self._group.all_reduce(self._filled, "any")
        return used

    def _finish_step(self) -> list[Any]:
        while self._launched < len(self._buckets):
            self._launch_next()
        used = self._used_anywhere()
        dense: dict[int, Any] = {}
        for bucket in self._buckets:
            bucket.finish()
            dense |= bucket.results()
        gradients: list[Any] = [None] * len(used)
        for index in np.flatnonzero(used).tolist():
            if index in self._rows:
                rows = joined_rows(self._parameters, index, self._rows[index])
                gradients[index] = self._group.all_reduce(rows, self._op)
                self._rows[index].clear()
            else:
                gradients[index] = dense[index]
        self._pass = self._launched = 0
        self._added.clear()
        self._filled[:] = False
        return gradients


def _wire_name(dtype: Any) -> str | None:
    if dtype is None:
        return None
    name = tensors.describe_dtype(dtype)[0] if tensors.is_dtype(dtype) else dtype
    if str(getattr(name, "__name__", name)) != "bfloat16":
        raise ValueError(f"wire_dtype must be 'bfloat16' or None, not {dtype!r}")
    return "bfloat16"


class _Stamp(NamedTuple):
    """Where a parameter's values are, and how often torch has written to them."""

    address: int
    version: int

    @classmethod
    def of(cls, param: Any) -> _Stamp:
        return cls(param.data_ptr(), 0 if param.is_inference() else param._version)


class ModuleSync(GradientSync):
    """Takes a torch module's gradients from autograd hooks.

    Until the last pass of a step, torch itself accumulates in each parameter's `grad`.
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
