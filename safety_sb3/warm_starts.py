"""Start a learner from another's weights, and hold parts of it still."""

import os
from collections.abc import Iterable
from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from safety_sb3._observations import shapes_of
from safety_sb3.controller import statistics_behind
from safety_sb3.engine.learner import Learner
from safety_sb3.errors import ContractError, did_you_mean
from safety_sb3.loading import load
from safety_sb3.networks.scales import last_layer
from safety_sb3.questions import as_tensors

_PART_OF = {
    "obs_normalizer": "normalizer",
    "dstb_actor": "disturbance",
    **dict.fromkeys(("features_extractor", "pi_features_extractor", "vf_features_extractor"), "features"),
    **dict.fromkeys(("actor", "actor_target", "policy_net", "action_net", "log_std"), "actor"),
    **dict.fromkeys(("critic", "critic_target", "value_net", "q_net", "q_net_target"), "critic"),
    **dict.fromkeys(("quantile_net", "quantile_net_target"), "critic"),
}
_SEEN = "seen.bounds"
_FIRST_BATCH = 10_000
"""The steps that statistics without a count of their own weigh as."""


def _part_of(key: str) -> str | None:
    """The part that an entry of a policy's state belongs to. A disturbance is one part, extractor and all."""
    found = [_PART_OF[name] for name in key.split(".") if name in _PART_OF]
    return "features" if "features" in found and found[0] != "disturbance" else next(iter(found), None)


def _entries(policy: nn.Module) -> dict[str, dict[str, th.Tensor]]:
    """The policy's tensors, by part."""
    entries: dict[str, dict[str, th.Tensor]] = {}
    for key, tensor in policy.state_dict(keep_vars=True).items():
        if (part := _part_of(key)) is not None:
            entries.setdefault(part, {})[key] = tensor
    return entries


def _named(model: Any, parts: Iterable[str]) -> list[str]:
    if not isinstance(model, Learner):
        raise ContractError(f"This needs a safety_sb3 learner, not a {type(model).__name__}.")
    own, names = _entries(model.policy), [parts] if isinstance(parts, str) else list(parts)
    for name in names:
        if name not in own:
            raise ContractError(
                f"This {type(model).__name__} has no part {name!r}.{did_you_mean(str(name), own)} It has {sorted(own)}."
            )
    return names


def warm_start(model: Learner, source: Any, parts: Iterable[str] | None = None) -> list[str]:
    """Give a new learner the weights of another, and the normaliser that they go with. A refusal changes nothing.

    The parts are `"actor"`, `"critic"` (with its target; DQN's only network), `"disturbance"`, `"features"` (an
    extractor with weights) and `"normalizer"`. By default all that both models have are taken, except that a critic's
    last layer keeps its own start unless the mode, the number of players and the margins' names are the same: another
    problem's values would be claims of safety that nothing has tested. A one-player SAC's critic ignores the
    disturbance at first.

    Args:
        model: The learner to change. Its optimisers, step counts and schedules stay as they are.
        source: A learner of any mode, a stock SB3 model, or the path of a safety_sb3 checkpoint. It must have the same
            observations, control, layer sizes and activation. A stock model's `VecNormalize` statistics are taken too.
        parts: The parts to take, which both models must have. The normaliser and the features come with any of them.

    Returns:
        The names of the parts that were taken.
    """
    source = load(source, device=model.device) if isinstance(source, str | os.PathLike) else source
    wanted = _named(model, () if parts is None else parts)
    if not isinstance(source, BaseAlgorithm):
        raise ContractError(f"A {type(source).__name__} has no weights to start from. Pass a learner or an SB3 model.")
    _require_same_problem(model, source)
    own, theirs = _entries(model.policy), _entries(source.policy)
    for name in set(wanted) - theirs.keys() - {"normalizer"}:
        raise ContractError(f"The {type(source).__name__} has no {name}. It has {sorted(theirs)}.")
    chosen = own.keys() & theirs.keys() if parts is None else {*wanted, *{"features"} & own.keys()}
    state, taken = model.policy.state_dict(), sorted(chosen - {"normalizer"})
    units = _critic_units(model, source) if "critic" in taken else {}
    for name in taken:
        offered = theirs.get(name, {})
        if name == "critic" and _names(model) != _names(source):
            # Their last layers have other widths.
            offered = offered | {key: units[key] for key in units.keys() & offered.keys()}
        state |= _fitted(name, own[name], offered, _has_more_players(model, source))
    state |= units
    if "critic" in taken and hasattr(model.policy, "seen"):
        # The states that a critic knows go with it.
        state.pop(_SEEN, None)
        state |= {key: bounds for key, bounds in source.policy.state_dict().items() if key == _SEEN}
    if "actor" in taken:
        state |= _actor_units(model, source, state)
    state |= _normalizer(model, source, own.get("normalizer", {}), theirs.get("normalizer", {}))
    model.policy.load_state_dict(state)
    model.after_new_weights("A warm start")  # type: ignore[attr-defined]
    return taken + ["normalizer"] * ("normalizer" in own)


def _names(model: BaseAlgorithm) -> tuple[str, ...]:
    return getattr(model, "_margin_names", ())


def _has_more_players(model: Learner, source: BaseAlgorithm) -> bool:
    return model.n_players > getattr(source, "n_players", 1)


def _require_same_problem(model: Any, source: Any) -> None:
    if (
        shapes_of(model.observation_space) != shapes_of(source.observation_space)
        or model.policy.action_space != source.policy.action_space
    ):
        raise ContractError(
            f"The source observes {source.observation_space} and controls {source.policy.action_space}, but the model "
            f"has {model.observation_space} and {model.policy.action_space}. Use a source from the same kind of env."
        )
    own, theirs = (getattr(one.policy, "activation_fn", None) for one in (model, source))
    if own is not theirs:
        raise ContractError(
            f"The source's activation is {getattr(theirs, '__name__', None)} and the model's "
            f"{getattr(own, '__name__', None)}. Build the model with that activation_fn in policy_kwargs."
        )


def _fitted(
    name: str, own: dict[str, th.Tensor], theirs: dict[str, th.Tensor], may_widen: bool
) -> dict[str, th.Tensor]:
    fitted = dict(theirs)
    for key in sorted(own.keys() | theirs.keys()):
        ours, given = (tuple(side[key].shape) if key in side else None for side in (own, theirs))
        is_first_layer = name == "critic" and key.endswith(".0.weight") and key.startswith("critic")
        if may_widen and is_first_layer and ours and given and ours[0] == given[0] and ours[1] > given[1]:
            # The disturbance's entries come last in a critic's input.
            fitted[key] = nn.functional.pad(theirs[key].detach(), (0, ours[1] - given[1]))
        elif ours != given:
            raise ContractError(
                f"The {name} differs: {key} has the shape {given} in the source and {ours} in the model. Build the "
                "model with the source's algorithm and net_arch, or leave that part out of parts=."
            )
    return fitted


def _critic_units(model: Learner, source: Any) -> dict[str, th.Tensor]:
    """The source's scale if its values mean the same, and otherwise the model's own last layers."""
    state, theirs = model.policy.state_dict(), source.policy.state_dict()
    meaning = getattr(source, "mode", "cumulative"), getattr(source, "n_players", 1), _names(source)
    if meaning == (model.mode, model.n_players, _names(model)):
        return {key: theirs[key] for key in state if key.startswith("margin_scale.")}
    last = [last_layer(head) for head in model.value_heads()]
    prefixes = tuple(f"{name}." for name, module in model.policy.named_modules() if module in last)
    return {key: tensor for key, tensor in state.items() if key.startswith(prefixes)}


def _actor_units(model: Learner, source: Any, state: dict[str, th.Tensor]) -> dict[str, th.Tensor]:
    """A stock Gaussian actor puts out the env's units, where ours puts out the unit box."""
    box = getattr(model.policy, "action_box", None)
    if box is None or hasattr(source.policy, "action_box") or not isinstance(source.policy, ActorCriticPolicy):
        return {}
    weight, bias = (state[f"action_net.{name}"].detach().to(box.centre) for name in ("weight", "bias"))
    return {
        "action_net.weight": weight / box.half_width[:, None],
        "action_net.bias": (bias - box.centre) / box.half_width,
    }


def _normalizer(model: Learner, source: Any, own: dict[str, th.Tensor], theirs: dict[str, th.Tensor]) -> dict[str, Any]:
    """The state in which the model's networks get the inputs that the source's got."""
    statistics = statistics_behind(source)
    if statistics_behind(model) is not None or (statistics and theirs):
        raise ContractError(
            "A warm start cannot set a normalising wrapper's statistics. Use normalize_obs in its place."
        )
    if not own:
        if theirs or statistics:
            raise ContractError(
                "The source learned from standardised observations. Build the model with normalize_obs=True."
            )
        return {}
    if theirs:
        return _fitted("normalizer", own, theirs, may_widen=False)
    normalizer: Any = model.policy.obs_normalizer
    state = normalizer.state_for(statistics, _FIRST_BATCH)
    return {f"obs_normalizer.{key}": tensor for key, tensor in state.items()}


def prime_normalizer(model: Learner, observations: Any) -> None:
    """Add observations to a learner's range and any normaliser, before its networks are fitted to them by other means.

    Args:
        model: A learner.
        observations: A batch, in the env's units.
    """
    batch = as_tensors(model.as_controller(), observations)[0]
    for name in ("obs_normalizer", "seen"):
        if (statistics := getattr(model.policy, name, None)) is not None:
            statistics.update(batch)


def freeze(model: Learner, *parts: str) -> None:
    """Keep parts of a learner as they are while it learns. Of this, a checkpoint records only a frozen normaliser.

    A frozen network still answers differently as the normaliser or shared features move, so freeze those with it.

    Args:
        model: A learner.
        parts: Any of the names that `warm_start` lists.
    """
    _set_trained(model, parts, False)


def unfreeze(model: Learner, *parts: str) -> None:
    """Undo `freeze`. It also lets go of the fixed normaliser that a warm start from raw observations leaves.

    Args:
        model: A learner.
        parts: The names; by default all parts but the normaliser.
    """
    _set_trained(model, parts or _entries(model.policy).keys() - {"normalizer"}, True)


def _set_trained(model: Any, parts: Iterable[str], is_trained: bool) -> None:
    if not (names := _named(model, parts)):
        raise ContractError(f"Name the parts to freeze, from {sorted(_entries(model.policy))}.")
    if "normalizer" in names:
        model.policy.obs_normalizer.hold(not is_trained)
    for key, parameter in model.policy.named_parameters():
        if _part_of(key) in names:
            parameter.requires_grad_(is_trained)
            parameter.grad = None
