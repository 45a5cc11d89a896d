"""send and recv of arrays on GPUs.

A small array is copied to the host and sent as any other, so that `send` needn't wait for its
receiver. A large one is offered, and then travels in a pair.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from coterie import _native
from coterie._arrays import checks, descriptors
from coterie._arrays.inputs import NDArray, Spec
from coterie._calls.prepared import Prepared, prepare
from coterie._calls.rounds import Call, Pause, Rounds, Start, run_alone
from coterie._cuda import host_copies
from coterie._cuda.location import Array, GpuLocation
from coterie._errors import ClosedError
from coterie._gpu import transfer
from coterie._gpu.group import OnGpus
from coterie._gpu.pairs import SENDER, Pair
from coterie._gpu.stream_scope import Finish, GpuCallText, StreamScope
from coterie._native import health
from coterie._system.signals import is_interruption
from coterie._work import Work

LARGEST_EAGER = 64 * 1024
_ANSWERED = -1
_NEVER = 2**62 - 1  # In nanoseconds, as the core has it.


def _as_prepared(group: OnGpus, call: Prepared, *, timeout: float, async_op: bool) -> Prepared:
    return call


_make = _native.method(_as_prepared, None, False)


def send(group: OnGpus, x: object, dst: object, tag: object, synchronous: object) -> Start:
    planner, place = group._planner, GpuLocation.of(x, "x")
    array = place.dense(place.read(x, "x"))
    peer, number = checks.rank(dst, "dst", group.size), checks.tag(tag)

    options: dict[str, Any] = {
        "dst": peer,
        "tag": number,
        "synchronous": checks.flag(synchronous, "synchronous"),
    }

    def request(kind: int, data: NDArray) -> Prepared:
        descriptor = descriptors.encode(array.spec, kind)
        return prepare(planner, "send", x=data, descriptor=descriptor, **options)

    def eagerly(_: object, nanos: int, in_background: bool) -> Any:
        # Even in the background it is copied now, or a later message could overtake it.
        data = host_copies.download(place, array, nanos / 1e9)
        group._gpu_state.counts["staged"] += 1
        return _make(group, request(int(place), data), timeout=nanos / 1e9, async_op=in_background)

    def by_offer(_: object, nanos: int, in_background: bool) -> Any:
        generations, seconds = group._gpu_state.generations, nanos / 1e9
        pair = Pair.between(group, group.rank, peer, generations[peer])
        scope, deadline = StreamScope(group, place), time.monotonic() + seconds
        scope.move_to(pair.group)
        scope.source(array)
        scope.ready()
        ticket = next(pair.tickets)
        offer = request(
            int(place) | descriptors.OFFER, np.array([pair.generation, ticket], np.int64)
        )
        posted = _make(group, offer, timeout=seconds, async_op=True)
        answer = pair.acceptance(ticket, seconds)

        def rounds() -> Rounds[None]:
            try:
                yield from _outcome(group, posted)
                turn = int((yield from _outcome(group, answer)))
                yield Pause(lambda: pair.started == turn or _check_open(pair.group))
                work = _broadcast(scope, array, deadline)
                pair.started += 1
                yield from _outcome(group, work)
            except BaseException as error:
                generations[peer] = max(generations[peer], pair.generation + 1)
                pair.abort(error)
                raise

        return Call(None, 0, rounds(), withdraw=lambda: _withdraw(posted))(
            group, nanos, in_background
        )

    return eagerly if array.spec.nbytes <= LARGEST_EAGER or peer == group.rank else by_offer


def recv(
    group: OnGpus, src: object, tag: object, out: object, sourced: object, tagged: object
) -> Start:
    """Into an `out` on a GPU, from any kind of array."""
    place = GpuLocation.of(out, "out")
    scope = StreamScope(group, place)
    target = scope.target(out)
    assert target is not None
    spec = target.array.spec
    wanted = checks.flag(sourced, "return_source"), checks.flag(tagged, "return_tag")
    options: dict[str, Any] = {"return_source": True, "return_tag": True, "raw": True}
    request = prepare(
        group._planner, "recv", src=src, tag=tag, descriptor=descriptors.encode(spec), **options
    )
    array, deliver = scope.result_buffer(spec, target)
    scope.ready()

    def start(_: object, nanos: int, in_background: bool) -> Any:
        arrival = _make(group, request, timeout=nanos / 1e9, async_op=True)

        def rounds() -> Rounds[Any]:
            try:
                # Peek rather than wait, so that an interrupt can put the message back.
                yield Pause(lambda: arrival._poll() or _check_open(group), arrival)
                return (yield from take(*arrival._peek()))
            except BaseException as error:
                if is_interruption(error) or not arrival._poll():
                    arrival._withdraw()
                raise

        def take(message: tuple[bytes, NDArray], source: int, found_tag: int) -> Rounds[Any]:
            descriptor, data = message
            # What is left of a short timeout must not lose a message that has matched.
            deadline = time.monotonic() + max(group._timeout, nanos / 1e9)
            if descriptors.is_offer(descriptor):
                yield from _accept(group, source, data, deadline, scope, array)
            else:
                pairs, left = [(array.span, data)], _left(deadline)
                yield from host_copies.copying(place, array, pairs, False, left, scope.ready())
                group._gpu_state.counts["staged"] += 1
                scope.start_clock(GpuCallText("recv", str(spec)), _nanos(deadline))
            extras = list(itertools.compress((source, found_tag), wanted))
            finish: Finish = (lambda: (deliver(), *extras)) if extras else deliver
            return (yield from scope.conclude(finish))

        return Call(None, 0, rounds(), arrival.cancel, arrival.cancel)(group, nanos, in_background)

    return start


def take_offer(group: Any, descriptor: bytes, offer: NDArray, source: int) -> Any:
    """Receive an offered array, for a `recv` with no `out` on a GPU. Blocks until all has come."""
    spec, deadline = descriptors.spec_of(descriptor), time.monotonic() + group._timeout
    place = GpuLocation.for_descriptor(descriptor)
    if place is not None:
        scope = StreamScope(group, place)
        array, deliver = scope.result_buffer(spec, None)
        scope.ready()
        run_alone(_accept(group, source, offer, deadline, scope, array))
        return run_alone(scope.conclude(deliver))
    data = take_offer_to_host(group, descriptor, offer, source)
    return descriptors.unpack(descriptors.for_host(descriptor), data)


def take_offer_to_host(group: Any, descriptor: bytes, offer: NDArray, source: int) -> NDArray:
    spec, deadline = descriptors.spec_of(descriptor), time.monotonic() + group._timeout
    data = np.empty(spec.nbytes, np.uint8)

    def begin(pair: Pair) -> Work:
        planner = pair.group._planner
        rounds = transfer.broadcast_to_host(planner, data, SENDER)
        call = Call(_words(spec).on_a_gpu(), 0, rounds)
        return cast(Work, call(pair.group, _nanos(deadline), True))

    run_alone(_answer(group, source, offer, deadline, begin))
    return data


def _accept(
    group: OnGpus, source: int, offer: NDArray, deadline: float, scope: StreamScope, array: Array
) -> Rounds[None]:
    def begin(pair: Pair) -> Work:
        scope.move_to(pair.group)
        return _broadcast(scope, array, deadline)

    return _answer(group, source, offer, deadline, begin)


def _answer(
    group: OnGpus, source: int, offer: NDArray, deadline: float, begin: Callable[[Pair], Work]
) -> Rounds[None]:
    generation, ticket = offer.view(np.int64).tolist()
    if generation == _ANSWERED:
        raise ClosedError(
            f"a receive was interrupted while it took an array from the GPU of rank {source}, "
            "and that array is lost",
            "it was interrupted",
        )
    # An interrupted receive puts the offer back, but it can be answered only once.
    offer.view(np.int64)[0] = _ANSWERED
    pair = Pair.between(group, source, group.rank, generation)
    try:
        with pair.lock:
            pair.accept(ticket, _left(deadline))
            work = begin(pair)
        yield from _outcome(group, work)
    except BaseException as error:
        pair.abort(error)
        raise


def _broadcast(scope: StreamScope, array: Array, deadline: float) -> Work:
    """The `Work` is done once the GPU is."""

    def rounds() -> Rounds[Finish]:
        route = yield from scope.agree_on_route()
        yield from transfer.broadcast(scope, route, array.span, SENDER)
        return lambda: None

    return cast(Work, scope.take_turn(_words(array.spec), rounds(), _nanos(deadline), True))


def _words(spec: Spec) -> GpuCallText:
    return GpuCallText("broadcast", str(spec))


def _outcome(group: OnGpus, work: Work) -> Rounds[Any]:
    yield Pause(lambda: work.done() or _check_open(group), work)
    return work.wait()


def _withdraw(work: Work) -> bool:
    return work._withdraw() and work._is_cancelled()


def _check_open(group: _native.Group) -> bool:
    health.check_open(group)
    return False


def _left(deadline: float) -> float:
    return max(0.0, deadline - time.monotonic())


def _nanos(deadline: float) -> int:
    return int(min(_left(deadline) * 1e9, _NEVER))
