"""Pieces that the margin learners' defaults share."""

from dataclasses import dataclass
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from safety_sb3._observations import parts
from safety_sb3.stepping.batching import BatchedEnv
from safety_sb3.updates.soap import Soap


@dataclass(frozen=True)
class LateDecay:
    """A learning rate that holds for half of training, and then falls linearly to `floor` times itself."""

    rate: float
    floor: float = 0.02

    def __call__(self, progress_remaining: float) -> float:
        return self.rate * min(1.0, max(self.floor, 2 * progress_remaining))


def common(env: BatchedEnv, given: dict[str, Any], rate: float, **policy_kwargs: Any) -> dict[str, Any]:
    """The learning rate and the networks. `rate` is what a small MLP takes."""
    convolutional = any(is_image_space(part, normalized_image=True) for part in parts(env.observation_space).values())
    policy_kwargs["activation_fn"] = nn.ReLU
    if not convolutional:
        policy_kwargs["net_arch"] = [64, 64, 64]
    if not given["policy_kwargs"].keys() & {"optimizer_class", "optimizer_kwargs"}:
        policy_kwargs["optimizer_kwargs"] = {"fused": True}
    return {
        "learning_rate": LateDecay(rate / 10 if convolutional else rate),
        "policy_kwargs": policy_kwargs,
    }


def preconditioned(settings: dict[str, Any], given: dict[str, Any], rate: float) -> dict[str, Any]:
    """`settings` with SOAP at `rate`, if the user asks for it, or leaves both the networks and the optimiser to us."""
    chosen = given["policy_kwargs"]
    is_ours = isinstance(given.get("policy", ""), str) and "net_arch" in settings["policy_kwargs"]
    is_open = not chosen.keys() & {"net_arch", "features_extractor_class", "optimizer_class", "optimizer_kwargs"}
    if not ((is_ours and is_open) or chosen.get("optimizer_class") is Soap):
        return settings
    policy_kwargs = settings["policy_kwargs"] | {"optimizer_class": Soap, "optimizer_kwargs": {}}
    return settings | {"learning_rate": LateDecay(rate), "policy_kwargs": policy_kwargs}


def actor_critic(env: BatchedEnv, given: dict[str, Any]) -> dict[str, Any]:
    """`common` for PPO and A2C."""
    if not isinstance(env.action_space, spaces.Box):
        return common(env, given, 3e-3)
    # gSDE adds up noise from every hidden unit.
    return common(env, given, 3e-3, log_std_init=-2.0 if given.get("use_sde") else -0.5)


def replay(env: BatchedEnv, most_steps_per_update: int) -> dict[str, Any]:
    """How often SAC and DQN update. Few envs mean a slow simulator, whose steps are worth replaying more often."""
    n_envs = env.num_envs
    steps_per_update = min(most_steps_per_update, 4 * n_envs ** (2 / 3))
    return {
        "train_freq": max(1, round(steps_per_update / n_envs)),
        "gradient_steps": max(1, round(n_envs / steps_per_update)),
        "batch_size": 256,
        "learning_starts": max(1000, 4 * n_envs),
    }


def in_rounds(settings: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The same updates, at least four at a time, so that they share the cost of drawing their batches."""
    if given.keys() & {"train_freq", "gradient_steps"}:
        return settings
    factor = -(-4 // settings["gradient_steps"])
    return settings | {name: factor * settings[name] for name in ("train_freq", "gradient_steps")}


def q_learning(env: BatchedEnv, given: dict[str, Any], tau: float = 0.05) -> dict[str, Any]:
    """For DQN and its kin. `tau` is how far the target network moves for each update."""
    rounds = in_rounds(replay(env, most_steps_per_update=32), given)
    # SB3 moves the target network by env steps. Move it once for each round of updates, by what they add up to.
    target = {
        "target_update_interval": rounds["train_freq"] * env.num_envs,
        "tau": 1 - (1 - tau) ** rounds["gradient_steps"],
    }
    return {
        **rounds,
        **({} if "target_update_interval" in given else target),
        **common(env, given, 2e-3),
        "exploration_fraction": 0.3,
        "exploration_final_eps": 0.1,
    }
