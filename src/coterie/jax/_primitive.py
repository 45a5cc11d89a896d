"""The one primitive behind all of coterie.jax. Its parameter says which call it is."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import core, dispatch
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from coterie._group import Group
from coterie.jax import _runtime

Array = Any


class Call(NamedTuple):
    """The fields are those of the core's C interface. Only an all_reduce has several operands.

    That of a recv is an array like its result.
    """

    group: Group
    kind: str
    timeout: float | None
    op: str = "sum"
    peer: int = 0
    tag: int = 0
    by: int = 0
    axis: int = 0
    concat_axis: int = 0
    exclusive: bool = False
    periodic: bool = False
    counts: tuple[int, ...] = ()
    out_counts: tuple[int, ...] = ()
    is_derivative: bool = False

    def of(self, *operands: Array) -> list[Array]:
        return list(primitive.bind(*operands, call=self))

    @property
    def gets_zeros(self) -> bool:
        """Whether this rank is one to which the Group's method would give None."""
        rank = self.group.rank
        if self.kind == "shift":
            return not (self.periodic or 0 <= rank - self.by < self.group.size)
        return rank != self.peer if self.kind == "reduce" else self.exclusive and rank == 0

    def __repr__(self) -> str:
        given = [(name, getattr(self, name)) for name in self._field_defaults]
        options = [
            f"{name}={value!r}" for name, value in given if value != self._field_defaults[name]
        ]
        return f"{self.kind}({', '.join([repr(self.group._name), *options])})"


primitive = Primitive("coterie")
primitive.multiple_results = True


@primitive.def_effectful_abstract_eval  # type: ignore[untyped-decorator]
def _results(*operands: Any, call: Call) -> tuple[list[Any], set[Any]]:
    results = [] if call.kind == "send" else list(operands)
    if call.counts or call.out_counts:
        shape = list(operands[0].shape)
        if call.counts:
            shape[call.axis] = call.counts[call.group.rank]
        if call.out_counts:
            shape[call.concat_axis] = sum(call.out_counts)
        results = [operands[0].update(shape=tuple(shape))]
    return results, set(_runtime.EFFECTS)


@primitive.def_impl  # type: ignore[untyped-decorator]
def _run_now(*operands: Array, call: Call) -> list[Array]:
    _runtime.finish_calls()
    results: list[Array] = dispatch.apply_primitive(primitive, *operands, call=call)
    _runtime.finish_calls(raises=True)
    return results


def _lower(context: Any, *operands: Any, call: Call) -> list[Any]:
    context.module_context.add_keepalive(call.group)
    numbers = [_runtime.number_of(call.group), call.peer, call.tag, call.by, call.axis]
    numbers += [
        call.concat_axis,
        call.exclusive,
        call.periodic,
        call.is_derivative,
        call.gets_zeros,
    ]
    numbers += [bool(call.counts), bool(call.out_counts), *call.counts, *call.out_counts]
    read = 0 if call.kind == "recv" else len(operands)
    token = core.abstract_token
    inner = context.replace(
        avals_in=[token, *context.avals_in[:read]], avals_out=[token, *context.avals_out]
    )
    # In place is quicker, and saves a loop the copy of what it carries.
    aliases = {i + 1: i + 1 for i in range(read) if call.kind == "all_reduce"}
    lowering = jax.ffi.ffi_lowering(
        _runtime.TARGET, has_side_effect=True, operand_output_aliases=aliases
    )
    done, *results = lowering(
        inner,
        context.tokens_in.get(_runtime.EFFECT),
        *operands[:read],
        kind="all_reduce_many" if len(operands) > 1 else call.kind,
        op=call.op,
        numbers=np.array(numbers, np.int64),
        timeout=np.float64(-1 if call.timeout is None else call.timeout),
    )
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({_runtime.EFFECT: done})))
    return list(results)


def _refuse_platform(context: Any, *operands: Any, call: Call) -> None:
    raise NotImplementedError(
        f"coterie.jax.{call.kind} takes arrays on the CPU, and this function is compiled for "
        f"{' and '.join(context.module_context.platforms)}. Move them with jax.device_put(x, "
        "jax.devices('cpu')[0]), or pass them to the Group's own call, outside jit."
    )


mlir.register_lowering(primitive, _lower, platform="cpu")
mlir.register_lowering(primitive, _refuse_platform)


def _batched(operands: list[Array], axes: list[int | None], *, call: Call) -> tuple[Any, Any]:
    """The batch is the last axis, which leaves the numbers of the others as they are."""
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    results = call.of(
        *(
            jnp.broadcast_to(x[..., None], (*x.shape, size))
            if axis is None
            else jnp.moveaxis(x, axis, -1)
            for x, axis in pairs
        )
    )
    return results, [each.ndim - 1 for each in results]


batching.primitive_batchers[primitive] = _batched
