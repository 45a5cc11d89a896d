"""Calls that are under way, as torch sees them."""

from __future__ import annotations

import datetime
import inspect
import math
import threading
import time
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from coterie._calls.rounds import Pause
from coterie._errors import ClosedError, DeadlineError
from coterie._system.log import logger
from coterie._work import Failure, wait_any
from coterie._work import Work as Step
from coterie.torch._backend.call import Tensor, TorchCall, on, stream_of
from coterie.torch._backend.sequencer import QueuedTask, Sequencer

T = TypeVar("T")


def hide_from_compiler(cls: type[T]) -> type[T]:
    """Where torch.compile breaks its graph for a call, it would go on to compile these methods."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for method in filter(inspect.isfunction, vars(cls).values()):
            frames.set_code_exec_strategy(method.__code__, skip)
    return cls


@hide_from_compiler
class Work(dist.Work):  # type: ignore[misc]
    """torch's handle of a call.

    `sequencer` starts it if it has to queue, and completes its future.
    """

    def __init__(self, call: TorchCall, timeout: float, sequencer: Sequencer) -> None:
        super().__init__()
        self._call = call
        self._stream = stream_of(call)
        self._timeout = timeout
        self._sequencer = sequencer
        self._task: QueuedTask | None = None  # The last that the sequencer has for it.
        self._steps: list[Step] | None = None
        self._lock = threading.RLock()
        self._filled = self._finished = False
        self._failure: Failure | None = None
        self._future: Any = None

    def start(self) -> None:
        self._steps = self._call.take_steps(self._timeout, async_op=True)

    def start_in_turn(self) -> None:
        def start() -> None:
            try:
                with on(self._stream):
                    self.start()
            except Exception as error:
                self._failure, self._finished, self._steps = Failure(error), True, []

        self._task = self._sequencer.add(start)

    def finish_unasked(self) -> None:
        """Finish the calls that nobody waits for: programs expect a barrier to complete them."""
        self._task = self._sequencer.add(self._finish)

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """No timeout, or one of zero, leaves only the call's own deadline."""
        seconds = timeout.total_seconds() if timeout else 0
        deadline = time.monotonic() + seconds if seconds > 0 else math.inf
        if not (self._await_turn(deadline) and self._await_steps(deadline)):
            raise DeadlineError(f"the call is still under way after {seconds:g} s of waiting")
        self._finish()
        if (error := self._error()) is not None:
            raise error
        return True

    def get_future(self) -> Any:
        with self._lock:
            if self._future is not None:
                return self._future
            # Only a callback that raises gives a future an error that torch's C++ can see.
            trigger = torch.futures.Future()
            self._future = trigger.then(_outcome)

        # DDP's own wait ignores Ctrl-C and loses the errors' types, so wait before it does.
        awaited = self._belongs_to_backward()

        def resolve() -> None:
            self._finish()
            if not awaited:
                self._log_failure()
            with on(self._stream):  # The future's callbacks run now.
                trigger.set_result(self._error() or self._call.outputs)

        if self._sequencer.is_calling():
            # The caller is a callback, and may go on to wait for it.
            self._await_turn(math.inf)
            resolve()
        else:
            try:
                self._task = self._sequencer.add(resolve)
            except BaseException:
                self._future = None  # Nothing may ever complete it.
                raise
            if awaited:
                torch.autograd.Variable._execution_engine.queue_callback(self.wait)
        return self._future

    def is_completed(self) -> bool:
        if self._steps is None or not all(step.done() for step in self._steps):
            return False
        self._finish()
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._error() if self.is_completed() else None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._call.outputs

    def _await_turn(self, deadline: float) -> bool:
        if self._task is None:
            return True
        # A callback must not let later calls past, unless the one it needs is among them.
        if self._steps is not None and self._sequencer.is_calling():
            return True
        return self._sequencer.wait_for(self._task, deadline)

    def _await_steps(self, deadline: float) -> bool:
        if deadline == math.inf:
            return True  # Finishing waits for them, and more promptly.
        try:
            for step in self._steps or ():
                wait_any([step], max(0, deadline - time.monotonic()))
        except DeadlineError:
            return False
        return True

    def _finish(self) -> None:
        if self._finished:
            return
        assert self._steps is not None
        results, failure = [], None
        for step in self._steps:
            try:
                results.append(step.wait())
            except Exception as error:
                if not step.done():  # It came from a signal handler.
                    raise
                failure = failure or error
        with self._lock:
            if self._finished:
                return
            try:
                if failure is None and self._call.endings:
                    self._fill(results)
            except Exception as error:
                failure = error
            self._failure, self._finished = None if failure is None else Failure(failure), True

    def _fill(self, results: list[Any]) -> None:
        """Fill the outputs, and wait for the GPU: the caller may go on in another stream."""
        if not self._filled:  # Ctrl-C may have ended the wait below.
            with on(self._stream):
                self._call.finish(results)
            self._filled = True
        if self._stream is not None and any(each.is_cuda for each in self._call.outputs):
            event, deadline = self._stream.record_event(), time.monotonic() + self._timeout
            Pause(lambda: event.query() or time.monotonic() > deadline).sit_out()
            if not event.query():
                raise DeadlineError(
                    f"this rank's GPU has not filled the call's outputs after {self._timeout:g} s"
                )

    def _error(self) -> BaseException | None:
        """The call's error. It is logged if nobody asks for it."""
        if self._failure is None:
            return None
        self._failure.raised = True
        return self._failure.error

    def _log_failure(self) -> None:
        """Log an error that goes into a future, since torch doesn't tell whether that is read."""
        failure = self._failure
        if failure and not failure.raised and not isinstance(failure.error, ClosedError):
            logger().warning("a call failed, and its future has the error: %s", failure.error)

    def _belongs_to_backward(self) -> bool:
        """Whether this thread is in a backward pass, which is then to end with a wait for it."""
        return torch._C._current_graph_task_id() >= 0 and not self._sequencer.is_calling()


class MessageWork(Work):
    """A send or receive. Its future has a sequencer to itself, as it may stay open for long."""

    def __init__(self, call: TorchCall, timeout: float, source: int | None) -> None:
        super().__init__(call, timeout, Sequencer())
        self._source = source
        self.start()

    def _source_rank(self) -> int:
        self.wait()
        assert self._steps is not None
        return self._steps[0].wait()[1] if self._source is None else self._source

    source_rank = _source_rank

    def _belongs_to_backward(self) -> bool:
        """Never: a message's match may come only after the backward pass."""
        return False


class _Finished(dist.Work):  # type: ignore[misc]
    """What every blocking call returns. None would do, but crash a caller in C++."""

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


FINISHED = _Finished()


def _outcome(trigger: Any) -> Any:
    if isinstance(value := trigger.value(), Exception):
        raise value
    return value
