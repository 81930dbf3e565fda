"""Learned signs on graphs whose answers are plain. These problems are small enough for any seed to solve."""

import numpy as np
import pytest
import torch

import safety_sb3 as s3
from tests.toys import Graph, action_space, batch, winning_states

STEPS = {"PPO": 16_000, "A2C": 16_000, "SAC": 6_000, "DQN": 6_000}
OFF_POLICY = {"batch_size": 64, "train_freq": 1, "tau": 0.2}
# On a graph, Q is flat on either side of 0, so SAC needs more entropy than by default to change sides.
# Folding several steps would count that exploration against it.
SETTINGS = {
    "PPO": {"n_steps": 32},
    "A2C": {},
    "SAC": OFF_POLICY | {"ent_coef": 0.05, "n_steps": 1},
    "DQN": OFF_POLICY | {"target_update_interval": 16},
}


def learned_values(prefix, algorithm, kind, edges, g, l=None, env=None, **kwargs):
    envs = [Graph(edges, g, l, actions=action_space(algorithm), **(env or {})) for _ in range(16)]
    cls = s3.get_learner(f"{prefix}{algorithm}1P")
    model = cls("MlpPolicy", batch(kind, envs), **{"seed": 0, "device": "cpu", **SETTINGS[algorithm], **kwargs})
    return model.learn(STEPS[algorithm]).value(envs[0].observations)


# States 0 to 4 slide into the failure 5, whatever is done. State 6 is safe for ever.
SLIDE = {"edges": [[s + 1] * 2 for s in range(5)] + [[5, 5], [6, 6]], "g": [1.0] * 5 + [-1.0, 1.0]}


def test_a_doomed_state_is_negative_though_time_runs_out_first(algorithm, kind):
    values = learned_values("Safety", algorithm, kind, **SLIDE, env={"limit": 2})
    assert (values[:5] < -0.5).all()
    assert values[6] > 0.5


def test_without_bootstrapping_the_same_state_reads_as_safe(algorithm):
    # Only the first state is a start, and no episode lasts long enough to fail.
    env = {"limit": 2, "starts": [0, 6]}
    assert learned_values("Safety", algorithm, "tensor", **SLIDE, env=env, bootstrap_on_timeout=False)[0] > 0.5


def test_an_unreachable_target_is_never_certified(algorithm):
    seen = []

    def critic(model):
        """Before the ceiling on reported values, which alone would keep them below 0."""
        with torch.no_grad():
            return model._value_units().to_env(model.network_value(torch.eye(3))).numpy()

    def watch(local, _globals):
        seen.append(critic(local["self"]).max())
        return True

    envs = [Graph([[1, 2], [2, 0], [0, 1]], [9.0] * 3, [-4.0] * 3, actions=action_space(algorithm)) for _ in range(16)]
    model = s3.get_learner(f"ReachAvoid{algorithm}1P")("MlpPolicy", batch("numpy", envs), seed=0, **SETTINGS[algorithm])
    model.learn(STEPS[algorithm], watch)
    assert seen[0] < -4
    assert max(seen) < 0
    assert critic(model).tolist() == pytest.approx([-4] * 3, abs=0.4)


# From 0, 1 and 2 the right choices lead to the target 3. The loop 5, 6 is safe and never arrives; 7 must fail in 4.
MAZE = {
    "edges": [[1, 5], [4, 2], [3, 7], [3, 3], [4, 4], [6, 5], [5, 4], [4, 4]],
    "g": [1.0, 0.8, 0.6, 1.0, -0.5, 1.0, 0.7, 0.9],
    "l": [-0.9, -0.6, -0.4, 0.8, -0.5, -0.5, -0.6, -0.4],
}


@pytest.mark.parametrize(("prefix", "stops"), [("Safety", True), ("Safety", False), ("ReachAvoid", True)])
def test_learned_signs_match_graph_search(prefix, algorithm, stops):
    values = learned_values(prefix, algorithm, "numpy", **MAZE, env={"stops": stops, "limit": 6})
    truth = winning_states(MAZE["edges"], MAZE["g"], MAZE["l"] if prefix == "ReachAvoid" else None)
    unfailed = np.array(MAZE["g"]) >= 0
    np.testing.assert_array_equal((values >= 0)[unfailed], truth[unfailed])
