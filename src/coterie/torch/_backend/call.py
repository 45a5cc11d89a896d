"""One call of torch.distributed, as calls of a Group and what is left to do after them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from coterie._arrays.tensors import require_room

Tensor = Any

_NO_STREAM = nullcontext()


class TorchCall:
    """The Group calls behind one torch call.

    Tensors travel flat, since torch asks only that their numbers of elements agree.
    """

    __slots__ = ("_steps", "endings", "outputs")

    def __init__(self, outputs: list[Tensor]) -> None:
        self.outputs = outputs  # What the call's future gives.
        self._steps: list[tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]] = []
        self.endings: list[Callable[[list[Any]], object]] = []  # Each gets the steps' results.

    def target(self, tensor: Tensor) -> Tensor:
        """A flat output tensor. What is written to it reaches `tensor` when the call ends."""
        elements = source(tensor)
        if not tensor.is_contiguous():
            self.endings.append(lambda _: fill([tensor], [elements]))
        return elements

    def add(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        """Add a step: a Group call that still lacks its `timeout` and `async_op`."""
        self._steps.append((method, arguments, options))

    def after_last(self, ending: Callable[[Any], object]) -> None:
        """Have `ending` called with the result of the latest step."""
        index = len(self._steps) - 1
        self.endings.append(lambda results: ending(results[index]))

    def take_steps(self, timeout: float, async_op: bool) -> list[Any]:
        results = []
        for method, arguments, options in self._steps:
            options["timeout"], options["async_op"] = timeout, async_op
            results.append(method(*arguments, **options))
        return results

    def run(self, timeout: float) -> None:
        results = self.take_steps(timeout, async_op=False)
        if self.endings:
            self.finish(results)

    def finish(self, results: list[Any]) -> None:
        # torch would write to a storage that has been freed since the call began.
        for each in self.outputs:
            if each.layout is torch.strided:
                require_room(_alias(each), "an output of this call")
        # Whichever thread this is, it may then write to inference tensors too.
        with torch.inference_mode():
            for ending in self.endings:
                ending(results)


def stream_of(call: TorchCall) -> Any:
    """The calling thread's CUDA stream, if there is any, for what other threads do for `call`."""
    if not torch.cuda.is_initialized():
        return None
    return torch.cuda.current_stream(next((t.device for t in call.outputs if t.is_cuda), None))


def on(stream: Any) -> AbstractContextManager[object]:
    return _NO_STREAM if stream is None else _on_gpu(stream)


@contextmanager
def _on_gpu(stream: Any) -> Iterator[None]:
    """Select the stream's GPU too, or on exit a new thread would select GPU 0 and open it."""
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def source(tensor: Tensor) -> Tensor:
    """The elements, flat and contiguous."""
    data = _alias(tensor)
    return data if data.ndim == 1 and data.is_contiguous() else data.ravel()


def fill(tensors: Sequence[Tensor], pieces: Sequence[Tensor]) -> None:
    """Copy what each rank sent to the tensor that was given for it."""
    for rank, (tensor, piece) in enumerate(zip(tensors, pieces, strict=True)):
        if (piece.dtype, piece.numel()) != (tensor.dtype, tensor.numel()):
            raise ValueError(
                f"rank {rank} sent {piece.numel()} elements of {piece.dtype}, but the tensor for "
                f"them has {tensor.numel()} of {tensor.dtype}"
            )
    for tensor, piece in zip(tensors, pieces, strict=True):
        _alias(tensor).copy_(piece.view(tensor.shape))


def require_device(tensor: Tensor) -> None:
    if not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(
            f'the backend "coterie" takes CPU tensors and CUDA ones, and this one is on '
            f"{tensor.device}. Move it with .cpu()"
        )


def _alias(tensor: Tensor) -> Tensor:
    """The same memory, unknown to autograd: torch's own backends write behind its back too."""
    if type(tensor) is not torch.Tensor:
        if hasattr(tensor, "trigger_wait"):  # The result of a functional collective.
            return _alias(tensor.trigger_wait())
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(
                f"a {type(tensor).__name__} has no memory of its own; pass a plain tensor, such as "
                "a DTensor's .to_local()"
            )
    require_device(tensor)
    if tensor.layout is not torch.strided:
        raise TypeError(
            f"this call takes dense tensors, not {tensor.layout}; all_reduce takes sparse COO ones"
        )
    return tensor.data
