"""Pieces that the margin learners' defaults share."""

from dataclasses import dataclass
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from safety_sb3._observations import parts
from safety_sb3.engine.batching import Batch


@dataclass(frozen=True)
class LateDecay:
    """A learning rate that holds for half of training, and then falls linearly to `floor` times itself."""

    rate: float
    floor: float = 0.02

    def __call__(self, progress_remaining: float) -> float:
        return self.rate * min(1.0, max(self.floor, 2 * progress_remaining))


def has_images(space: spaces.Space) -> bool:
    """Whether observations go through a convolutional network."""
    return any(is_image_space(part, normalized_image=True) for part in parts(space).values())


def learning_rate(rate: float, space: spaces.Space) -> LateDecay:
    """A decaying rate; convolutional networks get a tenth of what a small MLP takes."""
    return LateDecay(rate / 10 if has_images(space) else rate)


def policy_defaults(given: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """The `policy_kwargs` that the user's are laid over."""
    fused = {} if given.keys() & {"optimizer_class", "optimizer_kwargs"} else {"optimizer_kwargs": {"fused": True}}
    return {"activation_fn": nn.ReLU, **fused, **defaults}


def actor_critic(given: dict[str, Any]) -> dict[str, Any]:
    """`policy_defaults` for PPO and A2C, from all the keywords given."""
    # gSDE adds up noise from every hidden unit.
    return policy_defaults(given["policy_kwargs"], log_std_init=-2.0 if given.get("use_sde") else -0.5)


def replay(env: Batch) -> dict[str, Any]:
    """How often SAC and DQN update. Few envs mean a slow simulator, whose steps are worth replaying more often."""
    n_envs = env.num_envs
    steps_per_update = min(32.0, 4 * n_envs**0.5)
    return {
        "train_freq": max(1, round(steps_per_update / n_envs)),
        "gradient_steps": max(1, round(n_envs / steps_per_update)),
        "batch_size": 256,
        "learning_starts": max(1000, 4 * n_envs),
        "n_steps": 3,
    }
