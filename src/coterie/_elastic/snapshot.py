"""A copy of a program's state that can be put back in place, here or in another process.

Saving gives two trees. The content has the values, and can travel. The places have this process's
own objects, into which a content is filled so that every other reference to them stays right.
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
class _Place:
    """An object that is to be filled again, and the places of what it held."""

    original: Any
    items: dict[Any, _Place] = field(default_factory=dict)
    attributes: dict[Any, _Place] = field(default_factory=dict)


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
        self.content, self._place = saver.container(state, containers.outline(state))
        self.tensors, self._saver = saver.tensors, saver
        self._outside: list[tuple[Any, Any, _Place | None]] = []

    def keep_grads(self, tensors: Iterable[Any]) -> None:
        """Also restore the `grad` of tensors outside the state. They are no part of `content`."""
        self._outside += [(tensor, *self._saver.save(tensor.grad)) for tensor in tensors]

    def restore(self) -> None:
        filler = _Filler()
        filler.container(self.content, self._place, self._place.original)
        for tensor, saved, place in self._outside:
            tensor.grad = filler.fill(saved, place)


class _Saver:
    """An object that is met twice is saved once."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self._saved: dict[int, tuple[Any, _Place]] = {}
        self._memo: dict[int, Any] = {}

    def save(self, value: Any) -> tuple[Any, _Place | None]:
        if type(value) in _ATOMS:
            return value, None
        if id(value) in self._saved:
            return self._saved[id(value)]
        place = _Place(value)
        saved: Any
        if is_tensor(value):
            grads = self._parts({_GRAD: gradients.of(value)}, place.attributes)
            saved = _Tensor(value.detach().clone(), gradients.can_have(value), grads[_GRAD])
        elif _has_state_dict(value):
            grads = {key: param.grad for key, param in gradients.parameters_of(value).items()}
            saved = _StateDict(copy.deepcopy(value.state_dict()), self._parts(grads, place.items))
        elif outline := containers.outline(value):
            return self.container(value, outline)
        else:
            saved = _Leaf(copy.deepcopy(value, self._memo))
        self._saved[id(value)] = saved, place
        return saved, place

    def container(self, value: Any, outline: Any) -> tuple[_Container, _Place]:
        saved, place = self._saved[id(value)] = _Container(outline), _Place(value)
        items = saved.items = containers.items_of(value, outline)
        values = items.values() if type(items) is dict else items
        saved.is_flat = _ATOMS.issuperset(map(type, values))
        attributes = containers.attributes_of(value)
        self.tensors += filter(
            is_tensor, [*(() if saved.is_flat else values), *attributes.values()]
        )
        if not saved.is_flat and type(items) is dict:
            saved.items = self._parts(items, place.items)
        elif not saved.is_flat:
            saved.items = list(self._parts(dict(enumerate(items)), place.items).values())
        saved.attributes = self._parts(attributes, place.attributes)
        return saved, place

    def _parts(self, parts: dict[Any, Any], places: dict[Any, _Place]) -> dict[Any, Any]:
        saved = {}
        for key, part in parts.items():
            saved[key], place = self.save(part)
            if place is not None:
                places[key] = place
        return saved


class _Filler:
    def __init__(self) -> None:
        self._results: dict[tuple[int, int], Any] = {}  # By what was saved, and by its target.
        self._filled: set[int] = set()
        self._first: dict[int, Any] = {}
        self._memo: dict[int, Any] = {}

    def fill(self, saved: Any, place: _Place | None) -> Any:
        """A value that equals what was saved, and is the place's own object where that can be."""
        if type(saved) in _ATOMS:
            return saved
        place = place or _NOWHERE
        target = place.original
        if (key := (id(saved), id(target))) in self._results:
            return self._results[key]
        # Two entries that are one object here may differ in another rank's state.
        if id(target) in self._filled and not isinstance(saved, _StateDict):
            target = None
        if target is None and id(saved) in self._first:
            return self._first[id(saved)]
        self._filled.add(id(target))
        if isinstance(saved, _Container):
            fits = containers.fits(target, saved.outline)
            result = self.container(saved, place, target if fits else None)
        elif isinstance(saved, _StateDict):
            result = self._load(saved, place)
        elif isinstance(saved, _Tensor):
            result = leaves.fill_tensor(target, saved.values, saved.requires_grad)
            if result.is_leaf:
                result.grad = self.fill(saved.grad, place.attributes.get(_GRAD))
        else:
            is_filled = leaves.fill(target, saved.value)
            result = target if is_filled else copy.deepcopy(saved.value, self._memo)
        self._record(saved, place, result)
        return result

    def container(self, saved: _Container, place: _Place, target: Any) -> Any:
        outline = saved.outline
        if not outline.is_frozen:
            target = containers.blank(outline) if target is None else target
            self._record(saved, place, target)  # First, since its parts may refer to it.
        items = saved.items
        if not saved.is_flat and type(items) is dict:
            items = {key: self.fill(part, place.items.get(key)) for key, part in items.items()}
        elif not saved.is_flat:
            items = [self.fill(part, place.items.get(i)) for i, part in enumerate(items)]
        attributes = {
            name: self.fill(part, place.attributes.get(name))
            for name, part in saved.attributes.items()
        }
        if outline.is_frozen:
            return containers.frozen(target, outline, items, attributes)
        containers.refill(target, outline, items, attributes)
        return target

    def _load(self, saved: _StateDict, place: _Place) -> Any:
        target = place.original
        if not _has_state_dict(target):
            raise TypeError(
                "the job's state has an object with a state_dict where this rank's has "
                f"{type(target).__name__}. Every rank must build the same state before elastic."
            )
        target.load_state_dict(copy.deepcopy(saved.content))
        for key, param in gradients.parameters_of(target).items():
            param.grad = self.fill(saved.grads.get(key), place.items.get(key))
        return target

    def _record(self, saved: Any, place: _Place, result: Any) -> None:
        self._results[id(saved), id(place.original)] = result
        self._first.setdefault(id(saved), result)


_NOWHERE = _Place(None)


def _has_state_dict(value: Any) -> bool:
    # A dict that offers its keys as attributes may answer to any name.
    asked = type(value) if isinstance(value, dict) else value
    has_both = hasattr(asked, "state_dict") and hasattr(asked, "load_state_dict")
    return has_both and not isinstance(value, type)
