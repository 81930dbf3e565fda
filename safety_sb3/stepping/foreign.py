"""Batched simulators that look like envs, and would be misread without their adapter."""

from typing import Any

from safety_sb3.errors import ContractError

_ADAPTERS = {
    ("brax", "Env"): "from_brax",
    ("envpool", "EnvPoolMixin"): "from_envpool",
    ("isaaclab", "DirectRLEnv"): "from_isaac_lab",
    ("isaaclab", "ManagerBasedRLEnv"): "from_isaac_lab",
    ("isaaclab_rl", "RslRlVecEnvWrapper"): "from_isaac_lab",
    ("mani_skill", "BaseEnv"): "from_maniskill",
    ("mani_skill", "ManiSkillVectorEnv"): "from_maniskill",
    ("mjlab", "ManagerBasedRlEnv"): "from_mjlab",
    ("mjlab", "RslRlVecEnvWrapper"): "from_mjlab",
    ("mujoco_playground", "MjxEnv"): "from_playground",
    ("vmas", "Environment"): "from_vmas",
}
"""By the package and the name of a base class, so that none of them is imported."""
_ADDED_BY_MAKE = "gymnasium.wrappers.common", "mani_skill.utils.registration"
"""Any other wrapper may have made an ordinary env of the simulator."""


def refuse_bare_simulator(env: Any) -> None:
    """Name the adapter, if this is a simulator that needs one."""
    while type(env).__module__ in _ADDED_BY_MAKE:
        env = env.env
    for cls in type(env).__mro__:
        if adapter := _ADAPTERS.get((package := cls.__module__.partition(".")[0], cls.__name__)):
            raise ContractError(
                f"This {type(env).__name__} is a simulator of {package}, whose batches and resets need an adapter. "
                f"Install the plugin safety-sb3-sims, and pass safety_sb3_sims.{adapter}(env, g=...)."
            )
