"""send, recv and probe."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from coterie import _native
from coterie._arrays import checks, descriptors, pickles
from coterie._arrays.inputs import Input, NDArray, Output, Spec
from coterie._calls.recipe import Action, Blocks, Draft, Planner, Request, cached

Take = Callable[[Any, bytes, NDArray, int, NDArray | None], Any]
"""Makes a receive's result from the group, the form, the bytes, the sender and any `out`."""


class Receipt(NamedTuple):
    """What a receive wants: an object, any array, or one like `spec`."""

    call: str
    spec: Spec | None
    with_source: bool
    take: Take

    @property
    def expected_form(self) -> bytes:
        if self.call == "recv_object":
            return descriptors.OBJECT[1:]
        return descriptors.ANY_ARRAY if self.spec is None else descriptors.encode(self.spec)[1:]

    def settle(
        self,
        out: NDArray | None,
        data: NDArray | None,
        blocks: Blocks,
        arrived: list[bytes],
        source: int,
        tag: int,
        group: object,
    ) -> Any:
        form = arrived[0]
        if not form[1:].startswith(self.expected_form):
            wants = "an object" if self.call == "recv_object" else self.spec or "an array"
            raise ValueError(
                f"{self.call} expects {wants}, but the next message from rank {source} with tag "
                f"{tag} is {descriptors.in_words(form)}. It is still there to be received."
            )
        value = out if data is None else self.take(group, form, data, source, out)
        return (value, source) if self.with_source else value


def send(planner: Planner, x: object, dst: object, tag: object) -> Request:
    source = Input.of(x)
    peer = checks.rank(dst, "dst", planner.size)
    recipe = send_recipe(
        planner, descriptors.encode(source.spec, source.kind), peer, checks.tag(tag)
    )
    return [(recipe, source.dense(), None)], None


def send_object(planner: Planner, obj: object, dst: object, tag: object) -> Request:
    recipe = send_recipe(
        planner, descriptors.OBJECT, checks.rank(dst, "dst", planner.size), checks.tag(tag)
    )
    return [(recipe, pickles.pack(obj), None)], None


def recv(
    planner: Planner, src: object, tag: object, out: object, sourced: object, take: Take
) -> Request:
    target = None if out is None else Output(out)
    spec = None if target is None else target.spec
    receipt = Receipt("recv", spec, checks.flag(sourced, "return_source"), take)
    recipe = _recv(planner, receipt, _sender(planner, src), checks.tag(tag))
    if target is None:
        return [(recipe, None, None)], None
    finish: Callable[[Any], Any] | None = target.finisher()
    if finish is not None and receipt.with_source:
        finish = lambda pair: (target.take(pair[0]), pair[1])  # noqa: E731
    return [(recipe, None, target.dense())], finish


def recv_object(planner: Planner, src: object, tag: object, sourced: object) -> Request:
    receipt = Receipt("recv_object", None, checks.flag(sourced, "return_source"), _take_object)
    return [(_recv(planner, receipt, _sender(planner, src), checks.tag(tag)), None, None)], None


def recv_raw(planner: Planner, src: object, tag: object, spec: Spec) -> Request:
    """The result is the form, the bytes and the sender of an array like `spec`."""
    receipt = Receipt("recv", spec, False, _take_raw)
    return [(_recv(planner, receipt, _sender(planner, src), checks.tag(tag)), None, None)], None


def probe(planner: Planner, src: object, tag: object) -> Request:
    recipe = _probe(planner, _sender(planner, src), None if tag is None else checks.tag(tag))
    return [(recipe, None, None)], None


def _take_object(group: object, form: bytes, data: NDArray, *_: object) -> Any:
    return pickles.unpack(data)


def _take_raw(group: object, form: bytes, data: NDArray, source: int, out: object) -> Any:
    return form, data, source


def _envelope(*arrival: Any) -> tuple[int, int]:
    *_, source, tag, _group = arrival
    return source, tag


def _sender(planner: Planner, src: object) -> int | None:
    return None if src is None else checks.rank(src, "src", planner.size)


@cached
def send_recipe(planner: Planner, form: bytes, dst: int, tag: int) -> _native.Recipe:
    call, words = "send", f"{descriptors.in_words(form)}, "
    if form == descriptors.OBJECT:
        call, words = "send_object", ""
    draft = Draft(planner, call, f"{words}{dst=}, {tag=}", action=Action.SEND, peer=dst, tag=tag)
    draft.sent_forms = [form]
    return draft.build()


@cached
def _recv(planner: Planner, receipt: Receipt, src: int | None, tag: int) -> _native.Recipe:
    draft = _listening(planner, receipt.call, Action.RECEIVE, src, tag)
    draft.expected_form = receipt.expected_form
    draft.settle, draft.always_settles = receipt.settle, receipt.with_source
    return draft.build()


@cached
def _probe(planner: Planner, src: int | None, tag: int | None) -> _native.Recipe:
    draft = _listening(planner, "probe", Action.PROBE, src, tag)
    draft.settle, draft.always_settles = _envelope, True
    return draft.build()


def _listening(
    planner: Planner, call: str, action: Action, src: int | None, tag: int | None
) -> Draft:
    peer = -1 if src is None else src
    return Draft(planner, call, f"{src=}, {tag=}", action=action, peer=peer, tag=tag)
