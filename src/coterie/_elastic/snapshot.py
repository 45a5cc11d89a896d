"""A copy of a program's state that can be put back in place, here or in another process.

Saving gives two trees. The content has the values, and can be pickled. The targets have this
process's own objects, which a restore overwrites so that other references to them stay valid.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from coterie._arrays.tensors import is_tensor
from coterie._elastic import containers, gradients, leaves

_ATOMS = frozenset({bool, bytes, complex, float, int, str, type(None)})
_GRAD = "grad"


@dataclass(slots=True)
class _Target:
    """An object that a restore overwrites, and the targets of its items and attributes."""

    original: Any
    items: dict[Any, _Target] = field(default_factory=dict)
    attributes: dict[Any, _Target] = field(default_factory=dict)


@dataclass(slots=True)
class _Container:
    outline: containers.Outline
    items: Any = None  # A dict or a list.
    attributes: dict[str, Any] = field(default_factory=dict)
    is_flat: bool = False  # All items are atoms.


class _Tensor(NamedTuple):
    values: Any
    requires_grad: bool
    grad: Any


class _StateDict(NamedTuple):
    content: Any
    grads: dict[Any, Any]  # Of its parameters, which a state_dict leaves out.


class _Leaf(NamedTuple):
    value: Any


class Snapshot:
    """`content` can be pickled, and be replaced by that of another rank's snapshot.

    `tensors` are those that the state holds itself.
    """

    def __init__(self, state: dict[Any, Any]) -> None:
        saver = _Saver()
        self.content, self._target = saver.container(state, containers.outline(state))
        self.tensors, self._saver = saver.tensors, saver
        self._outside: list[tuple[Any, Any, _Target | None]] = []

    def keep_grads(self, tensors: Iterable[Any]) -> None:
        """Also restore the `grad` of tensors outside the state. They are no part of `content`."""
        self._outside += [(tensor, *self._saver.save(tensor.grad)) for tensor in tensors]

    def restore(self) -> None:
        filler = _Filler()
        filler.container(self.content, self._target, self._target.original)
        for tensor, saved, target in self._outside:
            tensor.grad = filler.fill(saved, target)


class _Saver:
    """An object that is met twice is saved once."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self._saved: dict[int, tuple[Any, _Target]] = {}
        self._memo: dict[int, Any] = {}

    def save(self, value: Any) -> tuple[Any, _Target | None]:
        if type(value) in _ATOMS:
            return value, None
        if id(value) in self._saved:
            return self._saved[id(value)]
        target = _Target(value)
        saved: Any
        if is_tensor(value):
            grads = self._parts({_GRAD: gradients.of(value)}, target.attributes)
            saved = _Tensor(value.detach().clone(), gradients.can_have(value), grads[_GRAD])
        elif _has_state_dict(value):
            grads = {key: param.grad for key, param in gradients.parameters_of(value).items()}
            saved = _StateDict(copy.deepcopy(value.state_dict()), self._parts(grads, target.items))
        elif outline := containers.outline(value):
            return self.container(value, outline)
        else:
            saved = _Leaf(copy.deepcopy(value, self._memo))
        self._saved[id(value)] = saved, target
        return saved, target

    def container(self, value: Any, outline: Any) -> tuple[_Container, _Target]:
        saved, target = self._saved[id(value)] = _Container(outline), _Target(value)
        items = saved.items = containers.items_of(value, outline)
        values = items.values() if type(items) is dict else items
        saved.is_flat = _ATOMS.issuperset(map(type, values))
        attributes = containers.attributes_of(value)
        self.tensors += filter(
            is_tensor, [*(() if saved.is_flat else values), *attributes.values()]
        )
        if not saved.is_flat and type(items) is dict:
            saved.items = self._parts(items, target.items)
        elif not saved.is_flat:
            saved.items = list(self._parts(dict(enumerate(items)), target.items).values())
        saved.attributes = self._parts(attributes, target.attributes)
        return saved, target

    def _parts(self, parts: dict[Any, Any], targets: dict[Any, _Target]) -> dict[Any, Any]:
        saved = {}
        for key, part in parts.items():
            saved[key], target = self.save(part)
            if target is not None:
                targets[key] = target
        return saved


class _Filler:
    def __init__(self) -> None:
        self._results: dict[tuple[int, int], Any] = {}  # By what was saved, and by its target.
        self._filled: set[int] = set()
        self._first: dict[int, Any] = {}
        self._memo: dict[int, Any] = {}

    def fill(self, saved: Any, target: _Target | None) -> Any:
        """A value equal to `saved`: the target's own object, overwritten, if possible."""
        if type(saved) in _ATOMS:
            return saved
        target = target or _NOWHERE
        into = target.original
        if (key := (id(saved), id(into))) in self._results:
            return self._results[key]
        # Two entries that are one object here may differ in another rank's state.
        if id(into) in self._filled and not isinstance(saved, _StateDict):
            into = None
        if into is None and id(saved) in self._first:
            return self._first[id(saved)]
        self._filled.add(id(into))
        if isinstance(saved, _Container):
            fits = containers.fits(into, saved.outline)
            result = self.container(saved, target, into if fits else None)
        elif isinstance(saved, _StateDict):
            result = self._load(saved, target)
        elif isinstance(saved, _Tensor):
            result = leaves.fill_tensor(into, saved.values, saved.requires_grad)
            if result.is_leaf:
                result.grad = self.fill(saved.grad, target.attributes.get(_GRAD))
        else:
            is_filled = leaves.fill(into, saved.value)
            result = into if is_filled else copy.deepcopy(saved.value, self._memo)
        self._record(saved, target, result)
        return result

    def container(self, saved: _Container, target: _Target, into: Any) -> Any:
        outline = saved.outline
        if not outline.is_frozen:
            into = containers.blank(outline) if into is None else into
            self._record(saved, target, into)  # First, since its parts may refer to it.
        items = saved.items
        if not saved.is_flat and type(items) is dict:
            items = {key: self.fill(part, target.items.get(key)) for key, part in items.items()}
        elif not saved.is_flat:
            items = [self.fill(part, target.items.get(i)) for i, part in enumerate(items)]
        attributes = {
            name: self.fill(part, target.attributes.get(name))
            for name, part in saved.attributes.items()
        }
        if outline.is_frozen:
            return containers.frozen(into, outline, items, attributes)
        containers.refill(into, outline, items, attributes)
        return into

    def _load(self, saved: _StateDict, target: _Target) -> Any:
        into = target.original
        if not _has_state_dict(into):
            raise TypeError(
                "the job's state has an object with a state_dict where this rank's has "
                f"{type(into).__name__}. Every rank must build the same state before elastic."
            )
        into.load_state_dict(copy.deepcopy(saved.content))
        for key, param in gradients.parameters_of(into).items():
            param.grad = self.fill(saved.grads.get(key), target.items.get(key))
        return into

    def _record(self, saved: Any, target: _Target, result: Any) -> None:
        self._results[id(saved), id(target.original)] = result
        self._first.setdefault(id(saved), result)


_NOWHERE = _Target(None)


def _has_state_dict(value: Any) -> bool:
    # A dict that offers its keys as attributes may answer to any name.
    asked = type(value) if isinstance(value, dict) else value
    has_both = hasattr(asked, "state_dict") and hasattr(asked, "load_state_dict")
    return has_both and not isinstance(value, type)
