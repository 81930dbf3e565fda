"""Two stand-ins for Isaac Lab, with one task. It observes a clock 4 steps late, the last 3 clocks, and a command.

The command is the number of the episode, and the times that it has been computed in it.
"""

import os
import sys
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from stock_tasks import needs


def clock(env):
    return env.episode_length_buf[:, None].float()


def command(env):
    return env.command_manager.get_command("goal")


class Goal:
    """As Isaac Lab's goals in the robot's frame, it shows a new draw only once it is computed."""

    def __init__(self, cfg, env):
        super().__init__(cfg, env)
        self.drawn, self.shown = torch.zeros(2, env.num_envs, 2)

    @property
    def command(self):
        return self.shown

    def _update_metrics(self):
        pass

    def _resample_command(self, env_ids):
        self.drawn[env_ids] = self.drawn[env_ids] * torch.tensor([1, 0]) + torch.tensor([1, 0])

    def _update_command(self, env_ids=None):
        self.drawn[:, 1] += 1
        self.shown = self.drawn.clone()


def on_mjlab(n, term=clock, mode=None, **event):
    """mjlab's physics and buffers, with a reset that does what Isaac Lab's does."""
    needs("mjlab")
    from mjlab import envs, managers
    from mjlab.tasks.registry import load_env_cfg

    class Env(envs.ManagerBasedRlEnv):
        def reset(self, seed=None, env_ids=None):
            self.extras["log"] = {}
            self._reset_idx(torch.arange(n) if env_ids is None else env_ids)
            self.sim.forward()
            self.obs_buf = self.observation_manager.compute(update_history=True)
            return self.obs_buf, self.extras

    class GoalCfg(managers.CommandTermCfg):
        def build(self, env):
            return type("Term", (Goal, managers.CommandTerm), {})(self, env)

    cfg, Term = load_env_cfg("Mjlab-Cartpole-Balance"), managers.ObservationTermCfg
    terms = Term(func=clock, delay_min_lag=4, delay_max_lag=4), Term(func=term, history_length=3), Term(func=command)
    cfg.observations = {"policy": managers.ObservationGroupCfg(dict(zip("abc", terms, strict=True)))}
    cfg.scene.num_envs, cfg.commands = n, {"goal": GoalCfg(resampling_time_range=(1e6, 1e6))}
    if mode:
        cfg.events["draw"] = managers.EventTermCfg(func=lambda env, env_ids: None, mode=mode, **event)
    return Env(cfg, "cpu")


class _Named(MagicMock):
    __name__ = "mock"


class _IsaacSim:
    """Imports a mock in place of each module that needs Isaac Sim."""

    def find_spec(self, name, *_):
        ours = (
            "isaaclab.sim",
            "isaaclab.scene",
            "isaaclab.ui",
            "isaaclab.envs.ui",
            "isaaclab.envs.mdp",
            "isaaclab.assets",
        )
        theirs = "omni", "isaacsim", "carb", "pxr", "toml", "isaaclab.devices"
        if any(f"{name}.".startswith(f"{root}.") for root in ours + theirs):
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return _Named(__spec__=spec, __path__=[])

    def exec_module(self, module):
        pass


@cache
def _import_from(source):
    sys.path.insert(0, source)
    sys.meta_path.insert(0, _IsaacSim())
    # First, or its imports go round in a circle.
    import_module("isaaclab.envs")


def without_physics(n, term=clock, mode=None, **event):
    """Isaac Lab's own `step`, `reset`, managers and buffers, with a mock for the simulation and the scene."""
    _import_from(os.environ.get("SAFETY_SB3_ISAAC_LAB") or pytest.skip("set SAFETY_SB3_ISAAC_LAB to source/isaaclab"))
    from isaaclab import managers
    from isaaclab.envs import ManagerBasedRLEnv
    from isaaclab.utils import configclass, modifiers

    class Push(managers.ActionTerm):
        action_dim, raw_actions, processed_actions = 1, None, None

        def process_actions(self, actions):
            pass

        def apply_actions(self):
            pass

    Term = managers.ObservationTermCfg

    @configclass
    class Policy(managers.ObservationGroupCfg):
        late = Term(func=clock, modifiers=[modifiers.DigitalFilterCfg(A=[0.0], B=[0.0, 0.0, 0.0, 0.0, 1.0])])
        recent = Term(func=term, history_length=3)
        goal = Term(func=command)

    goal = type("Term", (Goal, managers.CommandTerm), {})
    env = object.__new__(ManagerBasedRLEnv)
    env.cfg = MagicMock(
        observations={"policy": Policy()},
        commands=SimpleNamespace(goal=managers.CommandTermCfg(class_type=goal, resampling_time_range=(1e6, 1e6))),
        actions=SimpleNamespace(push=managers.ActionTermCfg(class_type=Push, asset_name="cart")),
        **dict.fromkeys(["terminations", "rewards", "curriculum", "recorders"], {}),  # noqa: RUF024
        **{"decimation": 1, "episode_length_s": 10, "sim.dt": 0.1, "sim.render_interval": 1},
        scene=SimpleNamespace(),
    )
    env.sim = MagicMock(device="cpu", **{"has_gui.return_value": False, "has_rtx_sensors.return_value": False})
    env.scene, env.episode_length_buf = (
        MagicMock(num_envs=n, **{"cfg.replicate_physics": False}),
        torch.zeros(n, dtype=torch.long),
    )
    vars(env).update(_is_closed=True, _sim_step_counter=0, common_step_counter=0, extras={})
    events = {"draw": managers.EventTermCfg(func=lambda env, env_ids: None, mode=mode, **event)} if mode else {}
    env.event_manager = managers.EventManager(events, env)
    env.load_managers()
    return env
