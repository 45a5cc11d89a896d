"""One collective on a GPU, from the caller's stream to Coterie's and back.

1. On the caller's thread, inputs are made contiguous and an event is recorded behind them.
2. In the group's order, the ranks meet on the host, and then launch NCCL's work or stage the data.
3. The host waits until the GPU has finished. So no result is returned that an abort could still
   spoil, and it may be used on any stream.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from coterie._arrays.inputs import Spec, check_fit
from coterie._calls import prepared
from coterie._calls.rounds import END_OF_TURN, Call, Pause, Rounds, Start, reason_for
from coterie._cuda import is_device, pipeline
from coterie._cuda.interface import Event, Operation
from coterie._cuda.location import Array, GpuLocation, MemorySpan
from coterie._cuda.pending import hold_until
from coterie._errors import CoterieError
from coterie._gpu import routes
from coterie._gpu.routes import Header, Route
from coterie._native import health
from coterie._system.signals import is_interruption

if TYPE_CHECKING:
    from coterie._gpu.group import OnGpus

Finish = Callable[[], Any]
"""Makes a call's result once its data has arrived. It may return an error for the call to raise."""

# A rank whose own stream is late times out this much sooner, so that the error names it alone.
_HEAD_START = 0.5
_CLOCK_MARGIN = 0.9  # Hosts' clocks run at slightly different rates.


class Target(NamedTuple):
    """An `out` argument."""

    given: Any
    array: Array
    what: str

    def expect(self, spec: Spec) -> Target:
        check_fit(self.what, self.array.spec, spec)
        return self


class GpuCallText(NamedTuple):
    call: str
    arguments: str
    agreed: str | None = None  # As in prepared.Words.

    def __str__(self) -> str:
        return f"{self.call}({self.arguments}, on a GPU)"[:400]

    def on_a_gpu(self) -> prepared.Words:
        """A signature that no call on host arrays has, so that mixing the two is a mismatch."""
        agreed = self.arguments if self.agreed is None else self.agreed
        return prepared.Words(self.call, f"{self.arguments}, on a GPU", f"{agreed} GPU")


class StreamScope:
    """Orders one call's work with the caller's stream, and keeps its arrays alive."""

    def __init__(self, group: OnGpus, place: GpuLocation) -> None:
        self.group, self.planner, self.place = group, group._planner, place
        self._gpu = place.device.gpu
        self._sources: list[Array] = []
        self._held: list[object] = [self._sources]
        self._ready: Event | None = None  # The arrays so far may be used after it.
        self._ends: list[Event] = []
        self._met_at = 0.0  # No rank launches this call's work before then.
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

    def result_buffer(
        self,
        spec: Spec,
        target: Target | None,
        axis: int = 0,
        shares: tuple[MemorySpan, int] | None = None,
    ) -> tuple[Array, Finish]:
        """The array to write a result into, with `axis` in front, and the function that returns it.

        `target` may be longer than the result.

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

    def call(self, words: GpuCallText, rounds: Rounds[Finish]) -> Start:
        """Wrap `rounds` as the `Start` that a native method runs."""
        self.ready()
        return lambda _, nanos, in_background: self.take_turn(words, rounds, nanos, in_background)

    def move_to(self, pair: OnGpus) -> None:
        self.group, self.planner = pair, pair._planner

    def start_clock(self, words: GpuCallText, nanos: int) -> None:
        self._number, self._during = health.next_call(self.group), str(words)
        self._nanos, self._deadline = nanos, time.monotonic() + nanos / 1e9

    def take_turn(
        self, words: GpuCallText, rounds: Rounds[Finish], nanos: int, in_background: bool
    ) -> Any:
        self.start_clock(words, nanos)
        state, size = self.group._gpu_state, sum(array.spec.nbytes for array in self._sources)

        def whole() -> Rounds[Any]:
            try:
                with self.place.fenced(self._ends):
                    finish = yield from rounds
                    yield END_OF_TURN
                    return (yield from self.conclude(finish))
            except BaseException as error:
                if is_interruption(error):  # If it were made again, it would be out of step.
                    self._give_up(error)
                hold_until(self._ends, self._held)
                raise
            finally:
                state.calls.pop(self, None)

        state.calls[self] = self._number, self._during
        try:
            if state.is_closing:
                raise self.group._closed_error(forked=False)
            return Call(words.on_a_gpu(), size, whole())(self.group, nanos, in_background)
        except BaseException:
            state.calls.pop(self, None)
            raise

    def ready(self) -> Event:
        if self._ready is None:
            self._ready = self._gpu.record(self.place.stream)
        return self._ready

    def agree_on_route(self) -> Rounds[Route]:
        """The round on the host of a call whose sizes all ranks know."""
        self._met_at = time.monotonic()
        identities = yield from routes.exchange_identities(self.planner, self._gpu)
        return (yield from self.group._gpu_state.route(self.group, self._gpu, identities))

    def exchange_headers(
        self, largest: int, edges: int, descriptors: bytes | Sequence[bytes]
    ) -> Rounds[tuple[Route, list[Header]]]:
        """That of any other call."""
        self._met_at, gpu = time.monotonic(), self._gpu
        headers = yield from routes.exchange_headers(self.planner, gpu, largest, edges, descriptors)
        identities = b"".join(header.identity for header in headers)
        return (yield from self.group._gpu_state.route(self.group, gpu, identities)), headers

    def copy(self, target: MemorySpan, source: MemorySpan) -> None:
        """Within this GPU."""
        if source.size and target != source:
            stream = self.place.device.up
            self._gpu.wait(stream, self.ready())
            self._gpu.copy(target.address, source.address, source.size, stream)
            self._ends.append(self._gpu.record(stream))

    def stage(self, steps: Sequence[pipeline.StagingStep]) -> Rounds[None]:
        self.group._gpu_state.counts["staged"] += 1
        yield from pipeline.run(self.place.device, steps, self.ready(), self._check, self._held)

    def launch(self, route: Route, operations: Sequence[Operation]) -> Rounds[None]:
        """Launch on NCCL, and wait until that has ended well. No round may follow."""
        self.group._gpu_state.counts["nccl"] += 1
        try:
            route.launch([each for each in operations if each.length], self.ready())
            yield Pause(lambda: self._is_ready(route) or self._check())
            end = route.mark()
            yield END_OF_TURN
            yield Pause(lambda: self._has_ended(route, end))
            if time.monotonic() - self._met_at > routes.ABORT_DELAY * _CLOCK_MARGIN:
                yield from self._call_roll()
        except BaseException as error:
            try:
                if route.aborted:
                    self._check()  # It raises the reason for that.
                self._give_up(error)
            finally:
                route.abort()
                if route.last is not None:
                    self._ends.append(route.last)
                    hold_until([route], self._held)
            raise

    def conclude(self, finish: Finish) -> Rounds[Any]:
        """Wait for the copies within this GPU, and return the result."""
        yield from self._wait_for(self._ends)
        result = finish()
        if self._has_endings and self.place.is_callers:
            yield from self._wait_for([self._gpu.record(self.place.stream)])
        return result

    def _is_ready(self, route: Route) -> bool:
        """Raises NCCL's errors, or the group's failure if that came first."""
        try:
            return route.is_ready()
        except CoterieError:
            health.check(self.group, self._number, self._during)
            raise

    def _has_ended(self, route: Route, end: Event) -> bool:
        has_ended = end.done()
        self._is_ready(route)
        if has_ended:
            return True
        health.check(self.group, self._number, self._during)
        if (late := time.monotonic() - self._deadline) > 0:
            rank = self.planner.rank
            if not self.ready().done():
                self._time_out([rank])
            if late > _HEAD_START:
                self._time_out([r for r in range(self.planner.size) if r != rank] or [rank])
        return False

    def _call_roll(self) -> Rounds[None]:
        """Raise if a rank has aborted. That may be what ended work which took this long."""
        since, deadline = time.monotonic_ns(), max(self._deadline, time.monotonic() + _HEAD_START)

        def have_all_answered() -> bool:
            silent = health.call_roll(self.group, since)
            health.check(self.group, self._number, self._during)
            if silent and time.monotonic() > deadline:
                self._time_out(silent)
            return not silent

        yield Pause(have_all_answered)

    def _wait_for(self, events: Sequence[Event]) -> Rounds[None]:
        """For work that needs no other rank."""
        if events:
            yield Pause(lambda: all(event.done() for event in events) or self._check_time())

    def _check(self) -> bool:
        health.check(self.group, self._number, self._during)
        return self._check_time()

    def _check_time(self) -> bool:
        if time.monotonic() > self._deadline:
            self._time_out([self.planner.rank])
        return False

    def _give_up(self, error: BaseException) -> None:
        with contextlib.suppress(CoterieError):
            health.give_up(self.group, self._number, self._during, reason_for(error))

    def _time_out(self, slow: list[int]) -> None:
        health.time_out(self.group, self._number, self._during, slow, self._nanos)


def _start_of(target: Target, length: tuple[int, ...], axis: int) -> Any:
    """`out`, or as much of it as a result of this length fills."""
    if target.array.spec.shape[axis : axis + 1] == length:
        return target.given
    return target.given[(slice(None),) * axis + (slice(length[0]),)]


def begin(group: OnGpus, **arrays: object) -> StreamScope:
    """A scope on the GPU and stream of the first of `arrays` that is on a GPU."""
    what, value = next((what, value) for what, value in arrays.items() if is_device(value))
    return StreamScope(group, GpuLocation.of(value, what))
