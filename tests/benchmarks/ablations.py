"""Each departure from the textbook method, taken back on its own."""

from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import torch

import safety_sb3 as s3
from safety_sb3.engine.defaults import LateDecay
from safety_sb3.storage import rollout
from tests.benchmarks.models import STEPS
from tests.benchmarks.safe_sets import variant
from tests.benchmarks.table import Table

SHARE = 4
"""Runs take this many times fewer steps than the other tables'."""


def summed_errors(mode, g, signals, terminal, v_next, trace, gamma, calibration, nested=rollout.nested_returns):
    """GAE as SB3 has it: the sum of one-step errors."""
    returns = nested(mode, g, signals, terminal, v_next, 0 * trace, gamma, calibration)
    returns, v_next = calibration.to_network(returns), calibration.to_network(v_next)
    for t in reversed(range(len(g) - 1)):
        returns[t] += gamma * trace[t] * (returns[t + 1] - v_next[t])
    return calibration.to_env(returns)


def lower_twin(model, next_obs):
    twins = model.critic_target(next_obs, model._sample_actions(next_obs, deterministic=True))
    return torch.minimum(*twins)


def from_zero(model, configured=s3.AbstractSAC._configured_mode):
    return replace(configured(model), initial_value=None)


ADAM = {"policy_kwargs": {"optimizer_kwargs": {"fused": True}}, "learning_rate": LateDecay(3e-3)}
# For each: the run that it is tried on, the keywords, and what to patch where no keyword goes back to the textbook.
PPO, SAC, GAME = ("Dubins", "PPO"), ("Dubins", "SAC"), ("cart, pushed", "SAC")
CHANGES = {
    (*PPO, "none"): ({}, None),
    (*PPO, "summed TD errors"): ({}, (rollout, "nested_returns", summed_errors)),
    (*PPO, "a time limit is an ending"): ({"bootstrap_on_timeout": False}, None),
    (*PPO, "linear units"): ({"sharpen_margins": False}, None),
    (*PPO, "Adam"): (ADAM, None),
    (*PPO, "one λ of 0.95"): ({"gae_lambda": 0.95}, None),
    (*PPO, "no prior"): ({"prior_coef": 0}, None),
    (*SAC, "none"): ({}, None),
    (*SAC, "Adam"): (ADAM, None),
    (*SAC, "one-step targets"): ({"n_steps": 1}, None),
    (*SAC, "SB3's temperature"): ({"ent_coef": "auto"}, None),
    (*SAC, "critics start at 0"): ({}, (s3.AbstractSAC, "_configured_mode", from_zero)),
    (*GAME, "none"): ({}, None),
    (*GAME, "no failure penalty"): ({"failure_penalty": 0, "sharpen_margins": True}, None),
    (*GAME, "γ stays 0.99"): ({"gamma": 0.99, "gamma_anneal": False, "sharpen_margins": True}, None),
    (*GAME, "the lower twin"): ({}, (s3.AbstractSAC, "next_value", lower_twin)),
    (*GAME, "SB3's τ of 0.005"): ({"tau": 0.005}, None),
}


def ablation(problem, algorithm, change, seed):
    settings, patch = CHANGES[problem, algorithm, change]
    with ExitStack() as stack:
        if patch:
            stack.enter_context(mock.patch.object(*patch))
        return variant(problem, algorithm, seed, steps=STEPS[algorithm] // SHARE, **settings)


TABLES = {
    "ablation": Table(ablation, [dict(zip(("problem", "algorithm", "change"), key, strict=True)) for key in CHANGES])
}
