"""Gradients that are reduced while the rest are computed."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable
from typing import Any, Self

import numpy as np

from coterie._arrays import checks, tensors
from coterie._arrays.inputs import NDArray
from coterie._errors import ClosedError, CoterieError
from coterie._group import Group
from coterie._sparse.rows import SparseRows
from coterie.train import _arrays, _checks, _consistency
from coterie.train._buckets import Bucket, joined_rows, pack
from coterie.train._parameters import Parameters, entries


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
        from coterie.train._module_sync import ModuleSync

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
