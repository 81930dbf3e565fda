"""Fit a learner's actor to the actions in a log."""

import os
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

import safety_sb3 as s3
from safety_sb3_logs.files import read_log
from safety_sb3_logs.log import Log

_BATCH, _RATE = 256, 3e-3


def clone(model: Any, log: Log | str | os.PathLike[str], updates: int = 3000, seed: int = 0) -> float:
    """Behaviour cloning: make a new learner's most likely action the logged one, and its normaliser fit the log.

    The critic and a Gaussian actor's noise are not fitted. Until it has learned, the model's value means nothing.

    Args:
        model: A learner with an actor, which DQN lacks, and with Box or Discrete actions. With two players, the
            control is cloned from the log's first action columns.
        log: A log, or its file.
        updates: The steps of Adam.
        seed: Chooses the minibatches.

    Returns:
        The error that is left on the log: root mean square in half-widths of the action box, or for discrete actions
            the share that differs.
    """
    log = log if isinstance(log, Log) else read_log(log)
    policy, space = model.policy, model.policy.action_space
    if not (hasattr(policy, "actor") or hasattr(policy, "action_net")) or not isinstance(
        space, spaces.Box | spaces.Discrete
    ):
        raise s3.ContractError(
            f"Cloning needs an actor with Box or Discrete actions, which this {type(model).__name__} lacks."
        )
    if model.get_vec_normalize_env() is not None:
        raise s3.ContractError(
            "A log is in the env's own units. Use normalize_obs in place of the normalising wrapper."
        )
    if model.history or model.recurrent_width():
        raise s3.ContractError(
            "Cloning fits one observation to one action. Build a learner without history or an LSTM."
        )
    if updates < 1 or not log.n_transitions:
        raise s3.ContractError(f"Cloning needs updates and transitions, and got {updates} and {log.n_transitions}.")
    observations, wanted = _observations(log, model.observation_space), _actions(log, model).to(model.device)
    s3.prime_normalizer(model, observations)
    obs, rng = policy.obs_to_tensor(observations)[0], np.random.default_rng(seed)
    # Its own optimiser, so that the learner's starts afresh. Only what the loss reaches gets a gradient.
    optimizer = th.optim.Adam([p for p in policy.parameters() if p.requires_grad])
    for update in range(updates):
        rows = th.as_tensor(rng.integers(len(wanted), size=_BATCH), device=model.device)
        optimizer.param_groups[0]["lr"] = _RATE * (1 - update / updates)
        got = _outputs(policy, {key: part[rows] for key, part in obs.items()} if isinstance(obs, dict) else obs[rows])
        loss = (
            (got - wanted[rows]).square().mean() if space.shape else th.nn.functional.cross_entropy(got, wanted[rows])
        )
        if not loss.requires_grad:
            raise s3.ContractError("The actor is frozen. Clone first, and freeze it afterwards.")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    optimizer.zero_grad()
    with th.no_grad():
        got = _outputs(policy, obs)
    return float(
        (got.clamp(-1, 1) - wanted).square().mean().sqrt() if space.shape else (got.argmax(1) != wanted).float().mean()
    )


def _outputs(policy: Any, obs: Any) -> th.Tensor:
    """The logits of discrete actions, or the most likely action in the unit box."""
    if hasattr(policy, "actor"):
        return policy.actor.get_action_dist_params(obs)[0].tanh()
    distribution, space = policy.get_distribution(obs), policy.action_space
    if not space.shape:
        return distribution.distribution.logits
    if isinstance(policy, ActorCriticPolicy) and policy.squash_output:
        return distribution.mode()
    low, high = (th.as_tensor(bound.ravel(), device=policy.device) for bound in (space.low, space.high))
    return (2 * (distribution.mode() - low) / (high - low) - 1).float()


def _observations(log: Log, space: Any) -> Any:
    """The rows that have an action, in the form of the learner's observations."""
    subspaces: dict[str, Any] = space.spaces if isinstance(space, spaces.Dict) else {"": space}
    widths = [int(np.prod(part.shape)) for part in subspaces.values()]
    if sum(widths) != log.obs.shape[1]:
        raise s3.ContractError(f"The log has {log.obs.shape[1]} obs columns, but the learner observes {space}.")
    columns = np.split(log.obs[~log.is_last], np.cumsum(widths)[:-1], axis=1)
    parts = {
        key: part.reshape(-1, *one.shape).astype(one.dtype)
        for (key, one), part in zip(subspaces.items(), columns, strict=True)
    }
    return parts if isinstance(space, spaces.Dict) else parts[""]


def _actions(log: Log, model: Any) -> th.Tensor:
    space, actions = model.policy.action_space, log.action[~log.is_last]
    width = int(np.prod(space.shape))
    if actions.shape[1] not in (width, np.prod(model.action_space.shape)):
        raise s3.ContractError(f"The log has {actions.shape[1]} action columns, but the learner controls {space}.")
    unit = (
        2 * (actions[:, :width] - space.low.ravel()) / np.ravel(space.high - space.low) - 1 if space.shape else actions
    )
    if (outside := (np.abs(unit) > 1.001 if space.shape else ~np.isin(unit, range(space.n))).any(1)).any():
        raise s3.ContractError(
            f"The log has the action {actions[outside][0]}, which is outside {space}. Check its units."
        )
    return th.as_tensor(unit, dtype=th.float32) if space.shape else th.as_tensor(unit[:, 0], dtype=th.int64)
