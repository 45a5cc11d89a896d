"""One collective on a GPU, from the caller's stream to Coterie's and back.

1. On the caller's thread, inputs are made contiguous and an event is recorded behind them.
2. In the group's order, the ranks meet on the host, and then launch NCCL's work or stage the data.
3. The caller's stream is made to wait for that. If the stream isn't known, or the call is in the
   background and its result may be used on any stream, the host waits instead.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from coterie._arrays.inputs import Spec, check_fit
from coterie._calls import prepared
from coterie._cuda import is_device, pipeline
from coterie._cuda.flights import Flight
from coterie._cuda.interface import Event, Operation
from coterie._cuda.places import Array, Place, Span
from coterie._errors import CoterieError
from coterie._gpu import routes
from coterie._gpu.routes import Note, Route
from coterie._gpu.station import NcclFlight
from coterie._native import health
from coterie._rounds import END_OF_TURN, Call, Pause, Rounds, Start

if TYPE_CHECKING:
    from coterie._gpu.group import OnGpus

Finish = Callable[[], Any]
"""Makes a call's result once its data has arrived. An error may stand for it."""

# A rank whose own stream is behind says so first, and then the error names it alone.
_HEAD_START = 0.5


class Target(NamedTuple):
    """An `out` argument."""

    given: Any
    array: Array
    what: str

    def expect(self, spec: Spec) -> Target:
        check_fit(self.what, self.array.spec, spec)
        return self


class Words(NamedTuple):
    call: str
    arguments: str
    agreed: str | None = None  # As in prepared.Words.

    def __str__(self) -> str:
        return f"{self.call}({self.arguments}, on a GPU)"[:400]

    def on_a_gpu(self) -> prepared.Words:
        """Its signature is that of no call on host arrays, whose rounds would be others."""
        agreed = self.arguments if self.agreed is None else self.agreed
        return prepared.Words(self.call, f"{self.arguments}, on a GPU", f"{agreed} GPU")


class Passage:
    def __init__(self, group: OnGpus, place: Place) -> None:
        self.group, self.planner, self.place = group, group._planner, place
        self._owner = group  # It fails if work that the call leaves behind does.
        self._gpu = place.device.gpu
        self._sources: list[Array] = []
        self._held: list[object] = [self._sources]
        self._ready: Event | None = None  # The arrays so far may be used after it.
        self._ends: list[Event] = []
        self._flights: list[NcclFlight] = []
        self._has_endings = False
        self._number, self._during, self._nanos, self._deadline = 0, "", 0, 0.0

    def source(self, array: Array, axis: int = 0) -> Array:
        """The contiguous input, with `axis` in front."""
        self._held.append(array)
        self._sources.append(self.place.dense(array, axis, 0))
        return self._sources[-1]

    def target(self, out: object, what: str = "out") -> Target | None:
        if out is None:
            self.place.library.functions(self.place)  # It refuses, if it can't make the result.
            return None
        self._held.append(array := self.place.read(out, what, writing=True))
        return Target(out, array, what)

    def room(
        self,
        spec: Spec,
        target: Target | None,
        axis: int = 0,
        shares: tuple[Span, int] | None = None,
    ) -> tuple[Array, Finish]:
        """Where a result is written, with its `axis` in front. `target` may be longer than it.

        It overlaps no input, except that the span in `shares` may lie at that offset in it.
        """
        if target is not None and axis == 0 and target.array.is_dense:
            whole = target.array
            array = whole if whole.spec == spec else whole.rows(spec.shape[:1])[0]
            span = array.span
            inputs = [each.span for each in self._sources if span.overlaps(each.span)]
            if not inputs or (
                shares and inputs == [shares[0]] and shares[0].address == span.address + shares[1]
            ):
                return array, lambda: _start_of(target, spec.shape[:1], 0)
        if self._ready is not None:  # A per-thread stream is another one on this thread.
            self._gpu.wait(self.place.stream, self._ready)
        array, self._ready = self.place.empty(spec), None
        self._held.append(array)
        return array, lambda: self.deliver(array, target, axis)

    def deliver(self, array: Array, target: Target | None, axis: int = 0) -> Any:
        """The result, from one that has its `axis` in front."""
        place, library = self.place, self.place.library
        self._has_endings |= target is not None or axis != 0
        if target is None:
            return place.dense(array, 0, axis).value
        with library.entered(place):
            value = library.moved(place, array.value, 0, axis) if axis else array.value
            plain = target._replace(given=target.array.value)
            library.assign(_start_of(plain, array.spec.shape[:1], axis), value)
        return _start_of(target, array.spec.shape[:1], axis)

    def join(self, arrays: Sequence[Array], axis: int) -> Array:
        place, self._has_endings = self.place, True
        with place.library.entered(place):
            value = place.library.joined(place, [array.value for array in arrays], axis)
        return place.read(value, "the result")

    def call(self, words: Words, rounds: Rounds[Finish]) -> Start:
        """What a native method's function returns."""
        self.ready()

        def start(_: object, nanos: int, in_background: bool) -> Any:
            def whole() -> Rounds[Any]:
                finish = yield from rounds
                yield END_OF_TURN
                return (yield from self.conclude(finish, in_background))

            return self.take_turn(words, whole(), nanos, in_background)

        return start

    def move_to(self, link: OnGpus, in_background: bool) -> None:
        self.group, self.planner = link, link._planner
        if in_background or not self.place.is_callers:
            self._owner = link  # The call waits for its work, and raises the error itself.

    def start_clock(self, words: Words, nanos: int) -> None:
        self._number, self._during = health.next_call(self.group), str(words)
        self._nanos, self._deadline = nanos, time.monotonic() + nanos / 1e9

    def take_turn(self, words: Words, rounds: Rounds[Any], nanos: int, in_background: bool) -> Any:
        self.start_clock(words, nanos)
        size = sum(array.spec.nbytes for array in self._sources)

        def fenced() -> Rounds[Any]:
            with self.place.fenced(self._ends):
                return (yield from rounds)

        return Call(words.on_a_gpu(), size, fenced())(self.group, nanos, in_background)

    def ready(self) -> Event:
        if self._ready is None:
            self._ready = self._gpu.record(self.place.stream)
        return self._ready

    def meet(
        self, largest: int = 0, forms: bytes | Sequence[bytes] = b""
    ) -> Rounds[tuple[Route, list[Note]]]:
        notes = yield from routes.meet(self.planner, self._gpu, largest, forms)
        return (yield from self.group._station.route(self.planner, self._gpu, notes)), notes

    def copy(self, target: Span, source: Span) -> None:
        """Within this GPU."""
        if source.size and target != source:
            stream = self.place.device.up
            self._gpu.wait(stream, self.ready())
            self._gpu.copy(target.address, source.address, source.size, stream)
            self._ends.append(self._gpu.record(stream))
            Flight(self._ends[-1:], self._held)

    def stage(self, steps: Sequence[pipeline.Step]) -> Rounds[None]:
        self.group._station.counts["staged"] += 1
        run = pipeline.run(self.place.device, steps, self.ready(), self._check, self._held)
        self._ends.append((yield from run))

    def launch(self, route: Route, operations: Sequence[Operation]) -> Rounds[None]:
        """No rank goes on until all have launched, so no stream waits for one that never will."""
        self.group._station.counts["nccl"] += 1
        try:
            route.launch([each for each in operations if each.length], self.ready())
            yield Pause(lambda: self._check() or route.is_ready())
            end = route.mark()
            yield prepared.prepare(self.planner, "barrier")
        except BaseException as error:
            try:
                if route.aborted:
                    self._check()  # It raises the reason for that.
                # The others must know first, as an abort may end their work with wrong values.
                with contextlib.suppress(CoterieError):
                    health.give_up(self.group, self._number, self._during, ascii(error)[:300])
            finally:
                route.abort()
                if route.last is not None:
                    self._ends.append(route.last)
                    Flight([route], self._held)
            raise
        self._ends.append(end)
        judge = functools.partial(self._judge, route)
        self._flights.append(NcclFlight(end, self._held, self._owner._station, route, judge))

    def conclude(self, finish: Finish, in_background: bool) -> Rounds[Any]:
        place = self.place
        if place.is_callers and not in_background:
            for end in self._ends:
                self._gpu.wait(place.stream, end)
            return finish()
        with place.fenced(self._ends):
            for flight in self._flights:
                yield Pause(flight.is_over)
                if flight.error is not None:
                    self.group._station.is_reported = True
                    place.follow_writes(self._ends)
                    return flight.error
            yield from self._wait_for(self._ends)
        result = finish()
        if self._has_endings and place.is_callers:
            yield from self._wait_for([self._gpu.record(place.stream)])
        return result

    def _wait_for(self, events: Sequence[Event]) -> Rounds[None]:
        """For work that needs no other rank."""
        yield Pause(lambda: all(event.done() for event in events) or self._check_time())

    def _check(self) -> bool:
        health.check(self.group, self._number, self._during)
        return self._check_time()

    def _check_time(self) -> bool:
        if time.monotonic() > self._deadline:
            self._time_out([self.planner.rank])
        return False

    def _judge(self, route: Route, finished: bool) -> None:
        try:
            self._check_work(route, finished)
        except CoterieError as error:
            if (owner := self._owner) is not self.group:
                with contextlib.suppress(CoterieError):
                    health.check(owner, health.next_call(owner), self._during)
                    health.give_up(owner, health.next_call(owner), self._during, str(error))
            raise

    def _check_work(self, route: Route, finished: bool) -> None:
        health.check(self.group, self._number, self._during)
        try:
            route.is_ready()
        except CoterieError as error:
            health.give_up(self.group, self._number, self._during, str(error))
        late = time.monotonic() - self._deadline
        if not finished and late > 0:
            rank = self.planner.rank
            if not self.ready().done():
                self._time_out([rank])
            if late > _HEAD_START:
                self._time_out([r for r in range(self.planner.size) if r != rank] or [rank])

    def _time_out(self, slow: list[int]) -> None:
        health.time_out(self.group, self._number, self._during, slow, self._nanos)


def _start_of(target: Target, length: tuple[int, ...], axis: int) -> Any:
    """`out`, or as much of it as a result of this length fills."""
    if target.array.spec.shape[axis : axis + 1] == length:
        return target.given
    return target.given[(slice(None),) * axis + (slice(length[0]),)]


def begin(group: OnGpus, **arrays: object) -> Passage:
    """A passage at the place of the first of `arrays` that is on a GPU."""
    what, value = next((what, value) for what, value in arrays.items() if is_device(value))
    return Passage(group, Place.of(value, what))
