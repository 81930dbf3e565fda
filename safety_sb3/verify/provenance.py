"""What can be read off an env and a controller, for a certificate to say what it covers."""

from typing import Any

import gymnasium as gym

from safety_sb3.envs.system import System
from safety_sb3.stepping.batching import BatchedEnv, attribute, has_attribute, layers
from safety_sb3.stepping.reward_wrappers import gym_wrappers


def declared_time_limit(env: BatchedEnv) -> int | None:
    """The steps after which the env says that it cuts an episode."""
    if has_attribute(env, "repeats_actions"):
        # The limit then counts the steps underneath.
        return None
    limits = [attribute(env, name) for name in ("max_episode_steps", "_max_episode_steps")]
    limits.append(getattr(attribute(env, "spec"), "max_episode_steps", None))
    return min((int(limit) for limit in limits if limit), default=None)


def describe_env(env: BatchedEnv) -> str:
    """Its class or id, its wrappers, and its parameters as far as it tells them."""
    innermost: Any = layers(env)[-1]
    singles = vars(innermost).get("envs")
    names = [type(layer).__name__ for layer in layers(env)]
    if isinstance(singles, list) and isinstance(singles[0], gym.Env):
        base = singles[0].unwrapped
        names = [type(one).__name__ for one in (*gym_wrappers(singles[0]), base)] + (
            [base.spec.id] if base.spec else []
        )
    names = [name for name in names if name not in ("PlainReward", "OrderEnforcing", "PassiveEnvChecker")]
    system = attribute(env, "system")
    parameters = system if isinstance(system, System) else getattr(attribute(env, "spec"), "kwargs", None)
    return f"the resets of {' / '.join(names)}" + (f", with {parameters!r:.500}" if parameters else "")


def describe_player(player: Any) -> str:
    """A model by its class and weights, a function by its name, and a constant by its value."""
    if hasattr(player, "as_controller"):
        return f"{type(player).__name__} (sha256 {player.as_controller().fingerprint()[:16]})"
    if callable(player) or hasattr(player, "predict"):
        return getattr(player, "__qualname__", type(player).__name__).rpartition("<locals>.")[2]
    return player if isinstance(player, str) else "none" if player is None else f"the constant {player}"
