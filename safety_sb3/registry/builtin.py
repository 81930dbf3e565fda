"""The library's own learners, offered as any plugin's are."""

from safety_sb3.modes import BUILT_IN
from safety_sb3.registry.hookspecs import LearnerSpec, hookimpl

_MODULES = {"PPO1P": "ppo_1p", "SAC1P": "sac_1p", "A2C1P": "a2c", "DQN1P": "dqn", "PPO2P": "ppo_2p", "SAC2P": "sac_2p"}


@hookimpl
def safety_sb3_learners() -> list[LearnerSpec]:
    """Every built-in mode with every built-in algorithm."""
    return [
        LearnerSpec(mode.prefix + suffix, f"safety_sb3.{module}:{mode.prefix}{suffix}")
        for mode in BUILT_IN.values()
        for suffix, module in _MODULES.items()
    ]
