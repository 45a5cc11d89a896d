"""Copies of device arrays in host memory, and back, for the calls that work there.

These wait for the GPU: a copy down for the work that makes the array, and a copy up until any
stream may use it.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from coterie._arrays import dtypes
from coterie._arrays.inputs import Input, Kind, NDArray, Spec
from coterie._calls.rounds import Pause, Rounds, run_alone
from coterie._cuda import pipeline
from coterie._cuda.interface import Event
from coterie._cuda.location import Array, GpuLocation, MemorySpan
from coterie._errors import DeadlineError

PATIENCE = 600.0


def staged(value: object, what: str) -> Input:
    """A copy in host memory. Its kind is the array's location, to which `wrap` copies results."""
    place = GpuLocation.of(value, what)
    array = place.dense(place.read(value, what))
    return Input(download(place, array), array.spec, cast(Kind, place))


def download(place: GpuLocation, array: Array, timeout: float = PATIENCE) -> NDArray:
    data = np.empty(array.spec.shape, array.spec.dtype)
    run_alone(copying(place, array, [(array.span, as_bytes(data))], True, timeout))
    return data


def upload(place: GpuLocation, data: NDArray, name: str) -> Any:
    """A new array, whose dtype has this name."""
    array = place.empty(Spec(name, dtypes.stand_in(name, data.itemsize), data.shape))
    run_alone(copying(place, array, [(array.span, as_bytes(data))], down=False))
    return array.value


def fill(place: GpuLocation, array: Array, data: NDArray) -> None:
    if array.is_dense:
        run_alone(copying(place, array, [(array.span, as_bytes(data))], down=False))
        return
    value = upload(place, data, array.spec.name)
    with place.library.entered(place):
        place.library.assign(array.value, value)
    settle(place)


def take(place: GpuLocation, table: Array, rows: NDArray, out: NDArray) -> None:
    """Copy `table[rows]`, and no other rows."""
    index = indices(place, rows, table.spec.shape[0])
    with place.library.entered(place):
        picked = table.value[index]
    out[...] = download(place, place.dense(place.read(picked, "the rows")))


def indices(place: GpuLocation, rows: NDArray, height: int) -> Any:
    name = "int32" if height < 2**31 else "int64"  # JAX may have no 64-bit integers.
    return upload(place, rows.astype(name), name)


def settle(place: GpuLocation) -> None:
    """Wait for the work that is in the location's stream."""
    event, deadline = place.device.gpu.record(place.stream), time.monotonic() + PATIENCE
    Pause(lambda: event.done() or _check(deadline)).sit_out()


def as_bytes(data: NDArray) -> NDArray:
    return data.reshape(-1).view(np.uint8) if data.flags.c_contiguous else as_bytes(data.copy())


def copying(
    place: GpuLocation,
    array: Array,
    pairs: Sequence[tuple[MemorySpan, NDArray]],
    down: bool,
    timeout: float = PATIENCE,
    after: Event | None = None,
) -> Rounds[None]:
    """Copy each span of `array` to its host buffer if `down`, or else from it."""
    deadline, steps = time.monotonic() + timeout, []
    pending = [data for _, data in pairs if len(data)][::-1]
    for (spans,) in pipeline.chunks((span,) for span, _ in pairs):
        parts = []
        for span in spans:
            data = pending.pop()
            parts.append(data[: span.size])
            if len(data) > span.size:
                pending.append(data[span.size :])
        work = functools.partial(_unpack if down else _pack, parts)
        steps.append(
            pipeline.StagingStep(spans, work, []) if down else pipeline.StagingStep([], work, spans)
        )
    after = after or place.device.gpu.record(place.stream)
    with place.fenced():
        yield from pipeline.run(place.device, steps, after, lambda: _check(deadline), array)


def _unpack(parts: list[NDArray], given: NDArray, _: NDArray) -> None:
    start = 0
    for part in parts:
        part[:] = given[start : start + len(part)]
        start += len(part)


def _pack(parts: list[NDArray], _: NDArray, taken: NDArray) -> None:
    np.concatenate(parts, out=taken)


def _check(deadline: float) -> bool:
    if time.monotonic() > deadline:
        raise DeadlineError("this rank's GPU has not finished the work before a copy in time")
    return False
