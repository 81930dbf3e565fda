"""Batched simulators as safety_sb3 envs. Importing this imports none of them."""

from safety_sb3_sims.costs import from_costs
from safety_sb3_sims.envpool import from_envpool
from safety_sb3_sims.isaac_lab import from_isaac_lab
from safety_sb3_sims.jax import from_brax, from_playground
from safety_sb3_sims.managers import from_mjlab
from safety_sb3_sims.maniskill import from_maniskill
from safety_sb3_sims.mujoco import mujoco_dynamics
from safety_sb3_sims.vmas import from_vmas

__all__ = [
    "from_brax",
    "from_costs",
    "from_envpool",
    "from_isaac_lab",
    "from_maniskill",
    "from_mjlab",
    "from_playground",
    "from_vmas",
    "mujoco_dynamics",
]
