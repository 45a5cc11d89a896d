"""Staging: data goes through pinned host memory a chunk at a time.

While the host works on one chunk, the GPU copies the next ones down and the last ones up.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from coterie._arrays.inputs import NDArray
from coterie._calls.prepared import Prepared
from coterie._calls.rounds import Pause, Rounds
from coterie._cuda.devices import Device
from coterie._cuda.interface import Event
from coterie._cuda.location import MemorySpan
from coterie._cuda.pending import hold_until

CHUNK = 4 * 1024 * 1024
_DEPTH = 3


class StagingStep(NamedTuple):
    """`work(given, taken)` has the `downloads` end to end, and fills `taken` with the `uploads`.

    It returns the round that does so, or None if it has done so itself.
    """

    downloads: Sequence[MemorySpan]
    work: Callable[[NDArray, NDArray], Prepared | None]
    uploads: Sequence[MemorySpan]


def run(
    device: Device,
    steps: Sequence[StagingStep],
    after: Event,
    check: Callable[[], object],
    held: object,
) -> Rounds[None]:
    """Returns once all copies have ended. `check` raises to end a wait.

    A step's uploads may overwrite its own downloads and earlier ones, but no later ones.
    """
    gpu, depth = device.gpu, min(_DEPTH, len(steps))
    given_sizes = [_total(step.downloads) for step in steps]
    taken_sizes = [_total(step.uploads) for step in steps]
    given = [device.pinned(max(given_sizes)) for _ in range(depth)]
    taken = [device.pinned(max(taken_sizes)) for _ in range(depth)]
    arrivals: dict[int, Event] = {}
    departures: dict[int, Event] = {}

    def download(index: int) -> None:
        if index < len(steps) and given_sizes[index]:
            for address, span in _end_to_end(given[index % depth], steps[index].downloads):
                gpu.copy(address, span.address, span.size, device.down)
            arrivals[index] = gpu.record(device.down)

    def wait_for(event: Event | None) -> Rounds[None]:
        if event is not None and not event.done():
            yield Pause(lambda: event.done() or bool(check()))

    gpu.wait(device.down, after)
    gpu.wait(device.up, after)
    try:
        for index in range(depth):
            download(index)
        for index, step in enumerate(steps):
            slot = index % depth
            yield from wait_for(arrivals.pop(index, None))
            yield from wait_for(departures.pop(index - depth, None))
            request = step.work(
                given[slot][: given_sizes[index]], taken[slot][: taken_sizes[index]]
            )
            if request is not None:
                yield request
            if taken_sizes[index]:
                for address, span in _end_to_end(taken[slot], step.uploads):
                    gpu.copy(span.address, address, span.size, device.up)
                departures[index] = gpu.record(device.up)
            download(index + depth)
        for departure in departures.values():
            yield from wait_for(departure)
    except BaseException:
        hold_until([gpu.record(device.up), gpu.record(device.down)], (given, taken, held))
        raise


def chunks(spans: Iterable[Sequence[MemorySpan]]) -> Iterator[list[list[MemorySpan]]]:
    """Cuts rows of equally long spans into chunks, each with a list for every column."""
    chunk: list[list[MemorySpan]] = []
    room = CHUNK
    for row in spans:
        start = 0
        while start < row[0].size:
            parts = [span.part(start, room) for span in row]
            chunk.append(parts)
            start, room = start + parts[0].size, room - parts[0].size
            if not room:
                yield list(map(list, zip(*chunk, strict=True)))
                chunk, room = [], CHUNK
    if chunk:
        yield list(map(list, zip(*chunk, strict=True)))


def slices(spans: Sequence[MemorySpan], largest: int, count: int) -> Iterator[list[MemorySpan]]:
    """A part of every span at a time, so that those of `count` spans fit a chunk.

    `largest` is the size of any rank's largest span, so that all make as many rounds.
    """
    each = max(CHUNK // count // 64, 1) * 64  # No element is cut in two.
    for start in range(0, largest, each):
        yield [span.part(start, each) for span in spans]


def _total(spans: Iterable[MemorySpan]) -> int:
    return sum(span.size for span in spans)


def _end_to_end(buffer: NDArray, spans: Iterable[MemorySpan]) -> Iterator[tuple[int, MemorySpan]]:
    address = buffer.ctypes.data
    for span in spans:
        if span.size:
            yield address, span
            address += span.size
