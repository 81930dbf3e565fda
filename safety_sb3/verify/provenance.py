"""What can be read off an env and a controller, for a certificate to say what it covers."""

import re
from typing import Any

import gymnasium as gym

from safety_sb3.engine.learner import Learner
from safety_sb3.envs.system import System
from safety_sb3.shield.certificate import weights_hash
from safety_sb3.stepping.batching import BatchedEnv, has_attribute, layers
from safety_sb3.tensor_env import TensorVecEnv


def attribute(env: BatchedEnv, name: str) -> Any:
    """An attribute of the first env or its wrappers, or None."""
    if isinstance(env, TensorVecEnv):
        return getattr(env, name, None)
    return next(iter(env.get_attr(name, 0) or ()), None) if env.has_attr(name) else None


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
    single = singles[0] if isinstance(singles, list) and isinstance(singles[0], gym.Env) else None
    names = (
        [type(layer).__name__ for layer in layers(env)] if single is None else re.findall(r"<([\w/.-]+)", str(single))
    )
    names = [name for name in names if name not in ("PlainReward", "OrderEnforcing", "PassiveEnvChecker")]
    system = attribute(env, "system")
    parameters = system if isinstance(system, System) else getattr(attribute(env, "spec"), "kwargs", None)
    return f"the resets of {' / '.join(names)}" + (f", with {parameters!r:.500}" if parameters else "")


def describe_player(player: Any) -> str:
    """A model by its class and weights, a function by its name, and a constant by its value."""
    if isinstance(player, Learner):
        return f"{type(player).__name__} (sha256 {weights_hash(player)[:16]})"
    if callable(player) or hasattr(player, "predict"):
        return getattr(player, "__qualname__", type(player).__name__).rpartition("<locals>.")[2]
    return player if isinstance(player, str) else "none" if player is None else f"the constant {player}"
