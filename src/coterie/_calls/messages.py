"""send, recv and probe."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from coterie import _cuda, _native
from coterie._calls import checks, forms, pickles
from coterie._calls.arrays import Input, Kind, NDArray, Output, Spec
from coterie._calls.recipe import Action, Blocks, Draft, Planner, Request, cached


class Receipt(NamedTuple):
    """What a receive wants: an object, any array, or one like `spec`."""

    call: str
    spec: Spec | None
    with_source: bool
    group: weakref.ref[Any] | None  # It takes what is offered from a GPU. None leaves that raw.

    @property
    def expected_form(self) -> bytes:
        if self.call == "recv_object":
            return forms.OBJECT[1:]
        return forms.ANY_ARRAY if self.spec is None else forms.encode(self.spec)[1:]

    def settle(
        self,
        out: NDArray | None,
        data: NDArray | None,
        blocks: Blocks,
        arrived: list[bytes],
        source: int,
        tag: int,
    ) -> Any:
        form = arrived[0]
        if not form[1:].startswith(self.expected_form):
            wants = "an object" if self.call == "recv_object" else self.spec or "an array"
            raise ValueError(
                f"{self.call} expects {wants}, but the next message from rank {source} with tag "
                f"{tag} is {forms.in_words(form)}. It is still there to be received."
            )
        if self.group is None:
            return form, data, source
        if data is None:
            value = out
        elif forms.is_offer(form):
            value = _cuda.messages.take_offer(self.group(), form, data, source, out)
        else:
            value = pickles.unpack(data) if form == forms.OBJECT else forms.unpack(form, data)
        return (value, source) if self.with_source else value


def send(planner: Planner, x: object, dst: object, tag: object) -> Request:
    source = Input.of(x)
    peer = checks.rank(dst, "dst", planner.size)
    recipe = send_recipe(planner, source.spec, source.kind, peer, checks.tag(tag))
    return [(recipe, source.dense(), None)], None


def send_object(planner: Planner, obj: object, dst: object, tag: object) -> Request:
    recipe = send_recipe(
        planner, None, Kind.NUMPY, checks.rank(dst, "dst", planner.size), checks.tag(tag)
    )
    return [(recipe, pickles.pack(obj), None)], None


def recv(group: Any, call: str, src: object, tag: object, out: object, sourced: object) -> Request:
    planner, target = group._planner, None if out is None else Output(out)
    spec = None if target is None else target.spec
    receipt = Receipt(call, spec, checks.flag(sourced, "return_source"), weakref.ref(group))
    recipe = _recv_of(group)(planner, receipt, _sender(planner, src), checks.tag(tag))
    if target is None:
        return [(recipe, None, None)], None
    finish: Callable[[Any], Any] | None = target.finisher()
    if finish is not None and receipt.with_source:
        finish = lambda pair: (target.take(pair[0]), pair[1])  # noqa: E731
    return [(recipe, None, target.dense())], finish


def recv_raw(planner: Planner, src: object, tag: object, spec: Spec) -> Request:
    """The result is the form, the bytes and the sender of an array like `spec`."""
    recipe = _recv_raw(
        planner, Receipt("recv", spec, True, None), _sender(planner, src), checks.tag(tag)
    )
    return [(recipe, None, None)], None


def probe(planner: Planner, src: object, tag: object) -> Request:
    recipe = _probe(planner, _sender(planner, src), None if tag is None else checks.tag(tag))
    return [(recipe, None, None)], None


def _sender(planner: Planner, src: object) -> int | None:
    return None if src is None else checks.rank(src, "src", planner.size)


@cached
def send_recipe(
    planner: Planner, spec: Spec | None, kind: int, dst: int, tag: int
) -> _native.Recipe:
    call, words = ("send_object", "") if spec is None else ("send", f"{spec}, ")
    draft = Draft(planner, call, f"{words}{dst=}, {tag=}", action=Action.SEND, peer=dst, tag=tag)
    draft.sent_forms = [forms.OBJECT if spec is None else forms.encode(spec, kind)]
    return draft.build()


def _recv(planner: Planner, receipt: Receipt, src: int | None, tag: int) -> _native.Recipe:
    draft = _listening(planner, receipt.call, Action.RECEIVE, src, tag)
    draft.expected_form = receipt.expected_form
    draft.settle, draft.always_settles = receipt.settle, receipt.with_source
    return draft.build()


_recv_raw = cached(_recv)
_by_group: weakref.WeakKeyDictionary[Any, Callable[..., _native.Recipe]]
_by_group = weakref.WeakKeyDictionary()


def _recv_of(group: Any) -> Callable[..., _native.Recipe]:
    """A recipe that names its group is cached with that group, and goes when it does."""
    return _by_group.get(group) or _by_group.setdefault(group, cached(_recv))


@cached
def _probe(planner: Planner, src: int | None, tag: int | None) -> _native.Recipe:
    draft = _listening(planner, "probe", Action.PROBE, src, tag)
    draft.settle, draft.always_settles = lambda *arrival: arrival[-2:], True
    return draft.build()


def _listening(
    planner: Planner, call: str, action: Action, src: int | None, tag: int | None
) -> Draft:
    peer = -1 if src is None else src
    return Draft(planner, call, f"{src=}, {tag=}", action=action, peer=peer, tag=tag)
