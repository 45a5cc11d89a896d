"""Recipes: everything about a call but its memory."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from coterie import _native
from coterie._arrays.inputs import NDArray, Shape
from coterie._calls.ops import Reduction
from coterie._plans import cost
from coterie._plans.all_reduce import everyone_reduces
from coterie._plans.steps import Plan
from coterie._plans.topology import Topology

Part = tuple[_native.Recipe, NDArray | list[NDArray] | None, NDArray | None]
"""A recipe with its input and output. Those are contiguous, aligned and in native byte order."""

Request = tuple[Sequence[Part], Callable[..., Any] | None]
"""The parts of a call, and a function that makes its result from theirs, unless one is it."""

Blocks = list[tuple[int, int]]
"""The offset and length of each block that arrived."""

CALLS = (
    *("all_reduce", "all_reduce_many", "reduce", "reduce_scatter", "scan", "all_gather", "gather"),
    *("scatter", "broadcast", "all_to_all", "shift", "exchange", "barrier", "split"),
    *("broadcast_object", "all_gather_object", "gather_object", "scatter_object"),
    *("send", "recv", "probe", "send_object", "recv_object", "gather_rows"),
)

# A result is made ahead of the call only if it is small, since its length is then a guess.
LARGEST_GUESS = 256 * 1024
_LONGEST_TEXT = 300

cached = functools.lru_cache(maxsize=2048)


class Action(IntEnum):
    COLLECTIVE = 0
    SEND = 1
    RECEIVE = 2
    PROBE = 3


class Aliasing(IntEnum):
    """What a plan does when its output is its input."""

    NEEDS_COPY = 0
    OVERWRITES = 1  # but no chunk before it has been read
    LEAVES_ALONE = 2


class Planner:
    """One rank's place in a topology, and its compiled plans. Groups that are alike share one."""

    def __init__(self, topology: Topology, rank: int) -> None:
        self.topology = topology
        self.rank = rank
        self.size = topology.size
        self.capacity = cost.capacity(topology)
        self.plan = functools.lru_cache(maxsize=256)(self._compile)

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def of(topology: Topology, rank: int) -> Planner:
        return Planner(topology, rank)

    def _compile(self, algorithm: cost.Algorithm, *args: Hashable) -> _native.Plan:
        plan = Plan(self.topology, self.rank)
        algorithm(plan, *args)
        is_swap = algorithm is everyone_reduces and self.size > 1
        return _native.Plan(plan.steps, self.capacity.stride, is_swap)


@dataclass(slots=True)
class Draft:
    """A recipe as it is written. `build` gives the native one."""

    planner: Planner
    call: str
    arguments: str = ""
    agreed: str | None = None  # What all ranks must pass alike, if that is less than `arguments`.
    known: str | None = None  # What must be alike on those ranks that know it.
    action: Action = Action.COLLECTIVE

    plan: _native.Plan | None = None
    shared_plan: _native.Plan | None = None
    reduction: Reduction | None = None
    aliasing: Aliasing = Aliasing.NEEDS_COPY
    number_flags: int = 0  # For Python's numbers: see numbers.py.
    balanced: bool = False  # A result other than zero means that the ranks disagree.

    in_sizes: Sequence[int] = ()  # The bytes in each block.
    out_sizes: Sequence[int] = ()
    shared_sizes: Sequence[int] = ()  # `out_sizes` for `shared_plan`.
    learned: int = 0  # Instead of `out_sizes`: the number of blocks, whose lengths will arrive.
    spacing: int = 1  # Each of those starts at a multiple of this.
    loose: bool = False  # `out` may be larger than they need.
    described: bool = False  # Each comes with a form.
    sent_forms: Sequence[bytes] = ()
    expected_form: bytes = b""  # What may be written to `out`, less its first byte.

    peer: int = -1
    tag: int | None = 0

    result: tuple[Shape, np.dtype[Any]] | None = None  # The array to make if there is no `out`.
    # settle(out, data, blocks, forms, source, tag, group) makes the result when the data didn't
    # simply fill the output. `data` has the bytes, or is None if they are in `out`.
    settle: Callable[..., Any] | None = None
    always_settles: bool = False

    def build(self) -> _native.Recipe:
        longest = _native.LONGEST_FORM
        if self.action is Action.COLLECTIVE:
            longest = min(longest, self.planner.capacity.chunking.most)
        if any(len(form) > longest for form in self.sent_forms):
            raise ValueError(
                f"this dtype takes over {longest} bytes to describe, which is too many"
            )
        return _native.Recipe(self)

    # The rest is for the native side to read.

    @property
    def text(self) -> str:
        cut = "..." if len(self.arguments) > _LONGEST_TEXT else ""
        return f"{self.call}({self.arguments[:_LONGEST_TEXT]}{cut})"

    @property
    def tally(self) -> int:
        return CALLS.index(self.call)

    @property
    def signature(self) -> int:
        return digest(f"{self.call}({self.arguments if self.agreed is None else self.agreed})")

    @property
    def form(self) -> int:
        """It leaves three bits for `number_flags`."""
        return 0 if self.known is None else (digest(self.known) % (2**29 - 1) + 1) << 3

    @property
    def chunking(self) -> cost.Chunking:
        least, most, pieces = self.planner.capacity.chunking
        if self.reduction is not None and self.reduction.widens:
            return cost.Chunking(least // 2, most // 2, pieces)
        return cost.Chunking(least, most, pieces)

    @property
    def forms(self) -> bytes:
        return b"".join(self.sent_forms)

    @property
    def block_sizes(self) -> list[Sequence[int]]:
        unknown = [0] * self.learned
        form_sizes = [len(form) for form in self.sent_forms]
        return [self.in_sizes, self.out_sizes or unknown, form_sizes, unknown * self.described]


def digest(text: str) -> int:
    """A hash of 64 bits that is the same in every process, and never zero."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) or 1
