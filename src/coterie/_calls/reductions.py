"""all_reduce, all_reduce_many, reduce, reduce_scatter and scan."""

from __future__ import annotations

from typing import Any

from coterie._arrays import checks
from coterie._arrays.inputs import Input, Output
from coterie._calls import exact, lists, ops
from coterie._calls.numbers import Numbers
from coterie._calls.prepared import Prepared, prepare
from coterie._errors import MismatchError
from coterie._plans.planner import Planner


def reduction(
    planner: Planner, call: str, x: object, op: object, out: object, **options: Any
) -> Prepared:
    """Any of those on one array."""
    name = ops.op_name(op)
    given = exact.read(x, name)
    if isinstance(given, Input):
        return prepare(planner, call, x=given, op=name, out=out, **options)
    sent, flags = exact.carried(given, name, planner.size)
    spec, own, last = exact.result_spec(given, sent, name), slice(None), planner.rank
    if call == "reduce_scatter":
        rows = options["counts"] = checks.blocks(call, options["counts"], planner.size, spec.shape)
        own = slice(sum(rows[: planner.rank]), sum(rows[: planner.rank + 1]))
        spec = spec.shaped(rows[planner.rank], *spec.shape[1:])
    elif call == "scan":
        last -= checks.flag(options["exclusive"], "exclusive")
    elif call == "reduce" and checks.rank(options["root"], "root", planner.size) != planner.rank:
        last = -1
    target = None if out is None else Output(out)
    if target is not None:
        target.expect(given.spec_in(target, spec))

    def finish(total: Any, everyone: list[exact.Values] | None) -> Any:
        if everyone is not None and call == "scan":
            total = [exact.shaped(each, given, everyone) for each in exact.scan(name, everyone)][
                last
            ]
        elif everyone is not None:
            total = exact.shaped(exact.reduce(name, planner.topology, everyone), given, everyone)
            total = total[own].copy() if call == "reduce_scatter" else total
        return exact.deliver(total, given, name, target) if last >= 0 else None

    numbers = flags, given.values
    return prepare(planner, call, x=sent.view, op=name, numbers=numbers, finish=finish, **options)


def all_reduce_many(planner: Planner, xs: Any, op: object, out: Any) -> Prepared:
    """Any of `xs` may be Python's numbers."""
    lists.check_lists(xs, out)
    name, all_flags = ops.op_name(op), 0
    inputs: list[Any] = [exact.read(x, name, f"xs[{i}]") for i, x in enumerate(xs)]
    numbers = {i: given for i, given in enumerate(inputs) if isinstance(given, Numbers)}
    if not numbers:
        return prepare(planner, "all_reduce_many", xs=inputs, op=name, out=out)
    outs = None if out is None else list(out)
    targets: dict[int, Output] = {}
    carriers = [None if i in numbers else given.spec.name for i, given in enumerate(inputs)]
    for i, given in numbers.items():
        sent, flags = exact.carried(given, name, planner.size)
        inputs[i], all_flags = sent.view, all_flags | flags
        carriers[i] = exact.name_of_carrier(sent, flags)
        if outs is not None:
            targets[i], outs[i] = Output(outs[i], f"out[{i}]"), None
            targets[i].expect(given.spec_in(targets[i], exact.result_spec(given, sent, name)))

    def finish(results: list[Any], shares: list[Any] | None) -> list[Any]:
        if shares is not None:
            _correct(planner, name, numbers, results, shares)
        for i, given in numbers.items():
            results[i] = exact.deliver(results[i], given, name, targets.get(i))
        return results

    share = {i: given.values for i, given in numbers.items()}, carriers
    return prepare(
        planner,
        "all_reduce_many",
        xs=inputs,
        op=name,
        out=outs,
        numbers=(all_flags, share),
        finish=finish,
    )


def _correct(
    planner: Planner, op: str, numbers: dict[int, Numbers], results: list[Any], shares: list[Any]
) -> None:
    """Replace the kernels' result wherever all ranks have passed Python's numbers."""
    values, carriers = zip(*shares, strict=True)
    for i, names in enumerate(zip(*carriers, strict=True)):
        if all(i in each for each in values):
            everyone = [each[i] for each in values]
            total = exact.reduce(op, planner.topology, everyone)
            results[i] = exact.shaped(total, numbers[i], everyone)
        elif len(set(names)) > 1:
            raise MismatchError(
                f"xs[{i}] of all_reduce_many is an array on some ranks, and its dtype doesn't "
                "suit what others have. Pass one dtype, or Python's numbers on all ranks.",
                {r: f"all_reduce_many(xs[{i}] of {name or 'int'})" for r, name in enumerate(names)},
            )
