"""An optimizer whose state is divided among the ranks."""

from __future__ import annotations

import copy
import enum
import math
from collections.abc import Mapping
from typing import Any, Self

from coterie._arrays import checks
from coterie._arrays.inputs import Input, Output
from coterie._errors import CoterieError
from coterie._group import Group
from coterie.train import _arrays, _checks, _clipping, _consistency, _rules
from coterie.train._checkpoint import Checkpoints
from coterie.train._element_wise import ElementWiseCheck, name_of
from coterie.train._gradients import listed
from coterie.train._parameters import Parameters, grouped
from coterie.train._pieces import ElementRange, Piece
from coterie.train._regrouping import HeldState, loaded_in_words, reshard
from coterie.train._rules import FunctionRule, Options, TorchRule, options_of
from coterie.train._scaler import LossScaler
from coterie.train._shards import Shards

_WHAT = "ShardedOptimizer"
_ADVICE = (
    "Every rank must have the same parameters, options and state: seed them alike, load the same "
    "files and change them alike. Before the first step, regroup(group) copies rank 0's."
)


class _Stage(enum.Enum):
    NEW = enum.auto()  # It has no state yet.
    READY = enum.auto()
    TORN = enum.auto()  # The shards are being changed.
    AHEAD = enum.auto()  # The shards are whole, but the parameters are still the older ones.


class ShardedOptimizer:
    """Averages gradients over `group`, and steps each rank's share of the parameters there.

    `optimizer` is an element-wise torch.optim class, or a function `update(param, grad, state,
    **options)` that changes the vector `param` and the dict `state` in place. `params` is a
    sequence or dict of arrays, or a list of parameter groups as in torch, and `defaults` are
    the options that a group doesn't set. `replicas` ranks hold each shard. Making one is local.
    It tries the optimizer on small arrays, and refuses one that takes other steps on shards.
    """

    __module__ = "coterie.train"

    param_groups: list[Options]
    """Each group's `params` and options. A changed option holds from the next step."""

    def __new__(cls, group: Group, params: Any, optimizer: Any, **_: Any) -> Self:
        if cls is ShardedOptimizer and _rules.is_torch_class(optimizer):
            from coterie.train._torch_optimizer import subclass_of

            cls = subclass_of(ShardedOptimizer)
        return object.__new__(cls)

    def __init__(
        self,
        group: Group,
        params: Any,
        optimizer: Any,
        *,
        scaler: LossScaler | None = None,
        replicas: int = 1,
        **defaults: Any,
    ) -> None:
        _checks.group(group)
        if scaler is not None and not isinstance(scaler, LossScaler):
            raise TypeError(f"scaler must be a LossScaler, not {type(scaler).__name__}")
        self._scaler, self._replicas = scaler, checks.count(replicas, "replicas")
        self._parameters, self._group_indices, groups = grouped(params)
        _require_distinct_and_writable(self._parameters)
        _rules.check(optimizer, self._parameters.of_torch)
        self._optimizer, self._defaults = optimizer, defaults
        self.param_groups = [defaults | options for options in groups]
        self._members = [[id(param) for param in group["params"]] for group in groups]
        self._shards = Shards(group, self._parameters, self._replicas)
        self._rule = self._new_rule(self._shards)
        if isinstance(self._rule, TorchRule):
            self._rule.fill_in(self.param_groups)
        self._element_wise_check = ElementWiseCheck(
            optimizer, defaults, self._parameters, self._group_indices
        )
        self._element_wise_check.require_element_wise(self.param_groups)
        self._checkpoints = Checkpoints(
            optimizer, self._element_wise_check, self._parameters, self._group_indices
        )
        self._steps, self._stage = 0, _Stage.NEW
        self._loaded: str | None = None  # The checksum of a loaded state, until the next step.
        self._is_same_model = self._is_same_code = False  # As far as is known of the other ranks.
        self._earlier: HeldState | None = None  # For regroup to fall back on.
        self._grad_norm: float | None = None
        if scaler is not None:
            scaler._serve(self)

    @property
    def steps(self) -> int:
        """How many steps the parameters have behind them, the skipped ones included."""
        return self._steps

    @property
    def grad_norm(self) -> float | None:
        """The gradient's norm before clipping, if the latest step clipped and did not overflow."""
        return self._grad_norm

    def step(
        self,
        gradients: Any = None,
        *,
        max_norm: float | None = None,
        sharded: Mapping[Group, Any] | None = None,
    ) -> bool:
        """Average, unscale and clip the gradients, and update the parameters on every rank.

        Returns False if the scaler or the norm found an infinity or a NaN, and nothing was updated.
        `gradients` is a sequence or dict like `params`, and by default each tensor's `grad`. They
        are left as they are. `max_norm` and `sharded` are those of clip_by_global_norm, but
        `sharded` lists parameters, and only for groups other than the optimizer's. Ranks whose
        parameters, options or state differ get a MismatchError, and nothing is updated.
        """
        self._require_whole()
        if self._scaler is not None:
            self._scaler._require_user(self)
        shards, group = self._shards, self._shards.group
        self._require_same_parameters()
        given = self._parameters.gradients(gradients)
        limit = None if max_norm is None else _clipping.norm_limit(max_norm)
        parts = self._parts(sharded)
        used = self._agree_on_step(given, limit, parts)
        self._element_wise_check.require_element_wise(self.param_groups)
        shards.reduce(given)
        finite = self._scaler is None or self._scaler._unscale(shards.gradients, group)
        norm = None
        if finite and limit is not None:
            norm = _clipping.clip(shards.own_gradients, shards.gradients, limit, parts)
            finite = math.isfinite(norm)

        # Nothing has changed so far. And as all ranks are in this step, none needs an older state.
        shards.read_parameters()
        self._earlier = None
        if self._replicas > 1:
            self._earlier = self._snapshot([piece.copy() for piece in self._pieces()])
        self._stage = _Stage.TORN
        if self._scaler is not None:
            self._scaler._update(finite)
        if finite:
            self._rule.step(self.param_groups, used)
        self._loaded = None
        self._steps, self._grad_norm, self._stage = self._steps + 1, norm, _Stage.AHEAD
        # Also after a skipped step: once any rank returns, every rank has counted the step.
        shards.write_parameters()
        self._stage = _Stage.READY
        return finite

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear each tensor's `grad`. Arrays have none."""
        for param in self._parameters.arrays if self._parameters.of_torch else ():
            if set_to_none:
                param.grad = None
            elif param.grad is not None:
                param.grad = param.grad.detach().zero_()

    def state_dict(self, *, root: int | None = None) -> Any:
        """The whole state as plain data, for any number of ranks to load. Every rank calls this.

        All get it, unless `root` names the one that does; the others then get None. It includes
        neither the parameters nor the scaler's state.
        """
        self._require_whole()
        self._require_same_parameters()
        group = self._shards.group
        _consistency.checked_sum(
            [group], [], self._description() + self._progress(), _WHAT, _ADVICE
        )
        self._shards.read_parameters()
        pairs = zip(self._shards.held, self._pieces(), strict=True)
        own = [piece.copy() for held, piece in pairs if held.own]
        found = (
            group.all_gather_object(own) if root is None else group.gather_object(own, root=root)
        )
        if found is None:
            return None
        pieces = (piece for some in found for piece in some)
        return self._checkpoints.write(self._steps, self._options(), pieces)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take this rank's share of what `state_dict` returned. Every rank loads the whole.

        A state that is damaged or another model's is a ValueError, and changes nothing.
        """
        shards, own = self._shards, [options_of(group) for group in self.param_groups]
        needed = (
            [self._rule.inner.defaults] * len(own) if isinstance(self._rule, TorchRule) else own
        )
        whole = self._checkpoints.read(state, own, needed)
        pieces = [whole.pieces[held.span.param].cut(held.span) for held in shards.held]
        self._install(shards, whole._replace(pieces=pieces))
        self._stage, self._earlier = _Stage.READY, None

    def regroup(self, group: Group, steps: int | None = None) -> None:
        """Move to `group`, all of whose ranks call this. Any of them may be new, with no state.

        All then have the same parameters, options and scaler state, as they were after
        `self.steps` steps. That is `steps` if given, which with replicas may undo the latest one.
        Otherwise it includes every step that returned on any of these ranks. If this call fails,
        it can be repeated on yet another group.
        """
        _checks.group(group)
        steps = None if steps is None else checks.count(steps, "steps", least=0)
        shards, is_new = Shards(group, self._parameters, self._replicas), self._stage is _Stage.NEW
        dealt, before = reshard(
            shards, self._parameters, self._description(), self._snapshots(), is_new, steps
        )
        # Until all ranks are known to have their new shards, the old ones may be the only copies.
        self._earlier = dealt._replace(pieces=before + [piece.copy() for piece in dealt.pieces])
        if self._scaler is not None:
            old = self._shards.group
            self._scaler.groups = [group if one is old else one for one in self._scaler.groups]
        self._install(shards, dealt)
        shards.write_parameters()
        self._stage, self._earlier = _Stage.READY, None
        self._is_same_model, self._is_same_code = True, False

    def __repr__(self) -> str:
        counts = f"{len(self._parameters)} parameters, {self._shards.group.size} ranks"
        return f"<coterie.train.ShardedOptimizer: {counts}, {self._steps} steps>"

    def __reduce__(self) -> Any:
        raise TypeError("a ShardedOptimizer can't be pickled or copied; save its state_dict()")

    def _new_rule(self, shards: Shards) -> FunctionRule | TorchRule:
        group_indices = [self._group_indices[held.span.param] for held in shards.held]
        if not _rules.is_torch_class(self._optimizer):
            return FunctionRule(self._optimizer, shards.held, group_indices, self.param_groups)
        return TorchRule(
            self._optimizer, shards.held, group_indices, self.param_groups, self._defaults
        )

    def _require_whole(self) -> None:
        if self._stage in (_Stage.TORN, _Stage.AHEAD):
            raise CoterieError(
                "this ShardedOptimizer was interrupted while it changed its state; "
                "call regroup or load_state_dict first"
            )

    def _require_same_parameters(self) -> None:
        """The shards were cut for the parameters as they were at the start."""
        parameters = self._parameters
        advice = "A ShardedOptimizer's parameters are fixed; make a new one"
        if [list(map(id, group["params"])) for group in self.param_groups] != self._members:
            raise ValueError(f"param_groups has other parameters than at the start. {advice}.")
        for key, array, spec in zip(
            parameters.keys, parameters.arrays, parameters.specs, strict=True
        ):
            if (now := Input.of(_arrays.plain(array)).spec) != spec:
                raise ValueError(f"parameter {key!r} was {spec} and is now {now}. {advice}.")

    def _parts(self, sharded: Any) -> dict[Group, Any]:
        """For each group, the indices of the parameters whose gradients are split over it."""
        own = self._shards.group
        parts: dict[Group, Any] = {own: range(len(self._parameters))}
        indices = {id(param): i for i, param in enumerate(self._parameters.arrays)}
        for group, some in _clipping.axes(sharded, own).items():
            parts[group] = set()
            for what, param in listed(some, "sharded[group]"):
                if id(param) not in indices:
                    raise ValueError(f"{what} is not one of this optimizer's parameters")
                parts[group].add(indices[id(param)])
        return parts

    def _description(self) -> list[str]:
        settings = f"replicas={self._replicas}, {'a' if self._scaler else 'no'} scaler"
        sizes = [len(group["params"]) for group in self.param_groups]
        rule = f"the optimizer is {name_of(self._optimizer)}"
        return [settings, rule, *self._parameters.in_words(), f"parameter groups of {sizes}"]

    def _progress(self) -> list[str]:
        """What a schedule or a loaded state changes."""
        lines = [f"it has taken {self._steps} steps", loaded_in_words(self._loaded)]
        for group_index, group in enumerate(self.param_groups):
            for name, value in sorted(options_of(group).items()):
                lines.append(
                    f"parameter group {group_index} has {name}={_consistency.in_words(value)}"
                )
        return lines

    def _agree_on_step(
        self, given: list[Any], limit: float | None, parts: dict[Group, Any]
    ) -> list[bool]:
        """For each parameter, whether some rank has a gradient.

        Each rank steps its shard from its own copy of everything, so ranks that differ would go on
        from a patchwork. The same call therefore compares them.
        """
        group, parameters = self._shards.group, self._parameters
        if not self._is_same_model:  # First, since the length of `flags` depends on the model.
            _consistency.checked_sum([group], [], self._description(), _WHAT, _ADVICE)
            self._is_same_model = True
        split = [sorted(indices) for axis, indices in parts.items() if axis is not group]
        lines = [*self._progress(), f"max_norm={_consistency.in_words(limit)}, sharded={split}"]
        for key, array in zip(parameters.keys, parameters.arrays, strict=True):
            checksum = _consistency.checksum(array)
            lines.append(f"the values of parameter {key!r} have checksum {checksum}")
        if not self._is_same_code:
            lines += self._element_wise_check.behaviour(self.param_groups)
        flags = [gradient is not None for gradient in given]
        counts = _consistency.checked_sum([group], flags, lines, _WHAT, _ADVICE)
        self._is_same_code = True
        return [count > 0 for count in counts.tolist()]

    def _options(self) -> list[Options]:
        return copy.deepcopy([options_of(group) for group in self.param_groups])

    def _pieces(self) -> list[Piece]:
        """The live state, not a copy."""
        pairs = zip(self._shards.held, self._rule.states, strict=True)
        return [Piece(held.span, held.values, state) for held, state in pairs]

    def _snapshot(self, pieces: list[Piece]) -> HeldState:
        scaler = None if self._scaler is None else self._scaler.state_dict()
        return HeldState(self._steps, self._options(), scaler, pieces, self._loaded)

    def _snapshots(self) -> list[HeldState]:
        """The whole states that this rank holds. Of two for one step, the later holds more."""
        if self._stage is _Stage.NEW:
            return [self._snapshot(_initial_pieces(self._parameters))]
        if self._stage is _Stage.READY:
            self._shards.read_parameters()
        live = [] if self._stage is _Stage.TORN else [self._snapshot(self._pieces())]
        return live if self._earlier is None else [*live, self._earlier]

    def _install(self, shards: Shards, snapshot: HeldState) -> None:
        rule = self._new_rule(shards)
        self._stage = _Stage.TORN
        self._shards, self._rule = shards, rule
        for held, state, piece in zip(shards.held, rule.states, snapshot.pieces, strict=True):
            held.values[...] = piece.values
            state.update(piece.state)
        for group, options in zip(self.param_groups, snapshot.options, strict=True):
            group.update(options_of(copy.deepcopy(options)))
        if self._scaler is not None and snapshot.scaler is not None:
            self._scaler.load_state_dict(snapshot.scaler)
        self._loaded = snapshot.loaded
        self._steps, self._grad_norm, self._stage = snapshot.steps, None, _Stage.AHEAD


def _initial_pieces(parameters: Parameters) -> list[Piece]:
    sizes = enumerate(parameters.sizes)
    return [Piece(ElementRange(i, 0, size), parameters.flat(i), {}) for i, size in sizes if size]


def _require_distinct_and_writable(parameters: Parameters) -> None:
    views = [
        Output(param.data if parameters.of_torch else param, f"parameter {key!r}").view
        for key, param in zip(parameters.keys, parameters.arrays, strict=True)
    ]
    if pair := _arrays.overlapping(views):
        first, second = (parameters.keys[index] for index in pair)
        raise ValueError(
            f"parameters {first!r} and {second!r} are one and the same memory, in part or whole; "
            "list a tied weight once, with the sum of its gradients"
        )
