"""Calls that are broken off at any moment, by Ctrl-C, a cancellation or a timeout, and made again.

Every message is numbered, so one that is lost, doubled or out of order shows.
"""

import asyncio
import contextlib
import operator
import random
import signal
from functools import partial

import numpy as np

import coterie

_LENGTHS = [1, 1, 30, 2_000, 5_000, 40_000, 300_000]
_MESSAGES = 12
_LAST = -1
_armed = []


def handle_interrupts():
    """From now on SIGINT raises, but only in `attempt`."""

    def handle(*_):
        if _armed:
            _armed.clear()
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, handle)


def attempt(c, call):
    """A list with what `call()` returned, or an empty one if Ctrl-C broke it off.

    No bytecode runs between the call and the keeping of its result, so no signal comes between.
    """
    steps = []
    try:
        try:
            steps.extend(map(operator.call, [partial(_armed.append, True), call, _armed.clear]))
        finally:
            _armed.clear()
    except KeyboardInterrupt:
        c.faults["Ctrl-C"] += len(steps) < 2
    return steps[1:2]


def _insist(c, call):
    while not (result := attempt(c, call)):
        pass
    return result[0]


def _cancel(c, work):
    if work.cancel():
        c.faults["cancellation"] += 1
        return []
    return [_insist(c, work.wait)]


def _cancel_await(c, work, seconds):
    async def wait():
        try:
            async with asyncio.timeout(seconds):
                return [await work]
        except TimeoutError as error:
            if isinstance(error, coterie.DeadlineError):
                raise
            c.faults["cancellation"] += 1
            return []

    return asyncio.run(wait())


def _time_out(c, call, seconds):
    try:
        return attempt(c, partial(call, timeout=seconds))
    except coterie.DeadlineError:
        c.faults["timeout"] += 1
        return []


def _carry_out(c, call, is_receive):
    """Each rank has its own whims, and tries one way to break the call off before it insists."""
    way, seconds = random.randrange(8), random.random() ** 3 / 500
    if way == 0:
        result = _time_out(c, call, seconds)
    elif way == 1 and is_receive:
        result = _cancel(c, call(async_op=True))
    elif way == 2 and is_receive:
        result = _cancel_await(c, call(async_op=True), seconds)
    elif way == 3:
        result = [_insist(c, call(async_op=True).wait)]
    else:
        result = []
    return result[0] if result else _insist(c, call)


def numbered_messages(c):
    """All ranks follow one list of messages, so blocking calls can't wait for each other."""
    if c.size == 1:
        return
    others = [rank for rank in range(c.size) if rank != c.rank]
    with c.group.subgroup(range(c.size)) as group:
        for number in range(_MESSAGES):
            source, target = c.draw.sample(range(c.size), 2)
            x = c.input(source, c.draw.choice(_LENGTHS)) + number
            from_anyone, synchronous = c.draw.random() < 0.3, c.draw.random() < 0.2
            options = {"tag": number + 1 if from_anyone else 0, **c.limit}
            if c.rank == source:
                send = partial(group.send, x, target, synchronous=synchronous, **options)
                _carry_out(c, send, False)
            elif c.rank == target:
                receive = partial(group.recv, None if from_anyone else source, **options)
                c.check(_carry_out(c, receive, True), x)
        for rank in others:
            group.send(_LAST, rank, tag=_MESSAGES + 1, **c.limit)
        for rank in others:
            c.check(group.recv(rank, tag=None, **c.limit), _LAST)


def interrupted_collectives(c):
    """Ctrl-C breaks their group and no other. Whatever returns before that is right."""
    inputs, shared = c.inputs(), c.group.empty(c.length, c.dtype)
    shared[:] = inputs[c.rank]
    with c.group.subgroup(range(c.size)) as group, contextlib.suppress(coterie.PeerLostError):
        for call, expected in [
            (partial(group.all_reduce, inputs[c.rank]), sum(inputs)),
            (partial(group.all_gather, inputs[c.rank]), np.concatenate(inputs)),
            (partial(group.all_reduce, shared, out=shared), sum(inputs)),
        ]:
            if not (result := attempt(c, call)):
                break
            c.check(result[0], expected)
        else:
            return
    c.give_up(shared)
