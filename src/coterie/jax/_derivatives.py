"""The derivatives of the calls. A gradient is that of the sum of all ranks' losses.

So a linear collective is its own forward derivative, and its transpose is its adjoint.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from coterie.jax._primitive import Array, Call, primitive

_LINEAR = ("sum", "avg")


def _jvp(operands: list[Array], tangents: list[Any], *, call: Call) -> tuple[Any, Any]:
    if call.kind == "send" or (call.kind == "scan" and call.op not in ("sum", "any", "all")):
        what = "send" if call.kind == "send" else f"scan with op={call.op!r}"
        raise NotImplementedError(
            f"coterie.jax.{what} has no derivative. Pass jax.lax.stop_gradient of its input"
            + ", or use shift" * (call.kind == "send")
        )
    results = call.of(*operands)
    changes = [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results]
    smooth = [i for i, x in enumerate(operands) if jnp.issubdtype(x.dtype, jnp.inexact)]
    if call.kind == "recv" or call.op not in (*_LINEAR, "prod", "min", "max") or not smooth:
        return results, changes
    # Every rank sends all of them, since ranks may differ in which are known to be zero.
    given = [ad.instantiate_zeros(tangents[i]) for i in smooth]
    call = call._replace(is_derivative=True)
    if call.op not in _LINEAR:
        given = [_weight(call, operands[i]) * each for i, each in zip(smooth, given, strict=True)]
        call = call._replace(op="sum")
    for i, change in zip(smooth, call.of(*given), strict=True):
        changes[i] = change
    return results, changes


def _weight(call: Call, x: Array) -> Array:
    """The derivative of a prod, min or max by this rank's `x`. Ranks that tie get equal parts."""
    group, plain = call.group, Call(call.group, "all_reduce", call.timeout, is_derivative=True)
    if call.op == "prod":
        # Dividing the result by x would fail at zeros, and where the product underflows.
        (factors,) = plain._replace(kind="all_gather", out_counts=(1,) * group.size).of(x[None])
        return jnp.concatenate([factors[: group.rank], factors[group.rank + 1 :]]).prod(0)
    chosen = x == plain._replace(op=call.op).of(jax.lax.stop_gradient(x))[0]
    return (chosen / plain.of(chosen.astype(jnp.int32))[0]).astype(x.dtype)


def _transpose(cotangents: list[Any], *operands: Any, call: Call) -> list[Array | None]:
    if call.op not in _LINEAR or call.kind in ("send", "recv"):
        raise NotImplementedError(f"{call} is no linear collective, and has no transpose")
    given = [ad.instantiate_zeros(each) for each in cotangents]
    results = _adjoint(call._replace(is_derivative=True), given)
    return [
        y if ad.is_undefined_primal(x) else None for x, y in zip(operands, results, strict=True)
    ]


def _adjoint(call: Call, given: list[Array]) -> list[Array]:
    swapped = call._replace(counts=call.out_counts, out_counts=call.counts)
    match call.kind:
        case "broadcast" | "reduce":
            return call._replace(kind="reduce" if call.kind == "broadcast" else "broadcast").of(
                *given
            )
        case "reduce_scatter":
            part = given[0] / call.group.size if call.op == "avg" else given[0]
            return swapped._replace(kind="all_gather", op="sum").of(part)
        case "all_gather":
            cutting = swapped._replace(kind="reduce_scatter", axis=0, concat_axis=0)
            return [jnp.moveaxis(cutting.of(jnp.moveaxis(given[0], call.axis, 0))[0], 0, call.axis)]
        case "all_to_all":
            return swapped._replace(axis=call.concat_axis, concat_axis=call.axis).of(*given)
        case "shift":
            return call._replace(by=-call.by).of(*given)
        case "scan":
            return [_sum_of_later_ranks(call, given[0])]
        case _:
            return call.of(*given)


def _sum_of_later_ranks(call: Call, x: Array) -> Array:
    """A scan from the other end, in steps that double."""

    def from_ahead(x: Array, distance: int) -> Array:
        return call._replace(kind="shift", by=-distance, exclusive=False).of(x)[0]

    total = from_ahead(x, 1) if call.exclusive else x
    for doubling in range((call.group.size - 1).bit_length()):
        total = total + from_ahead(total, 1 << doubling)
    return total


ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
