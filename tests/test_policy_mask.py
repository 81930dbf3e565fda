"""Steps that another controller drove train the value and not the actor."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import safety_sb3 as s3
from safety_sb3.storage.rollout import Minibatch, with_final_advantages
from tests.toys import Noise, Tensorized, batch, quick, same_weights

BOX = spaces.Box(-1, 1, (2,))
DESCENT = {"policy_kwargs": {"optimizer_class": torch.optim.SGD}, "max_grad_norm": 1e9, "ent_coef": 0.1}


class Masked(gym.Wrapper):
    def __init__(self, pattern):
        super().__init__(Noise(BOX, BOX))
        self.pattern, self.count = pattern, 0

    def step(self, action):
        *result, info = self.env.step(action)
        self.count += 1
        self.mask = self.pattern and self.pattern[self.count % len(self.pattern)]
        return *result, info | ({"policy_mask": self.mask} if self.pattern else {})


class TensorMasked(Tensorized):
    def step_tensor(self, actions):
        result = super().step_tensor(actions)
        self.policy_mask = torch.tensor([env.mask for env in self.envs]) if self.envs[0].pattern else None
        return result


def learner(family, kind, pattern, **settings):
    envs = [Masked(pattern) for _ in range(2)]
    return quick("Safety", family, TensorMasked(envs) if kind == "tensor" else batch(kind, envs), **settings)


@pytest.mark.parametrize("family", ["PPO", "A2C", "PPO2P"])
def test_a_mask_of_ones_changes_nothing_and_one_of_zeros_holds_the_actors_still(family, kind):
    assert same_weights(*(learner(family, kind, pattern).learn(64) for pattern in (None, [True])))
    model = learner(family, kind, [0])
    before = {name: one.detach().clone() for name, one in model.policy.named_parameters()}
    moved = {name for name, one in model.learn(64).policy.named_parameters() if not torch.equal(one, before[name])}
    assert moved == {name for name in before if "value_net" in name and "dstb" not in name}


@pytest.mark.parametrize("is_plain", [True, False])
def test_the_actors_gradient_is_that_of_the_other_steps_alone(is_plain, monkeypatch):
    model = learner("PPO", "numpy", [1, 0, 1], focus_on_boundary=False, **DESCENT).learn(32)
    monkeypatch.setattr(model, "_has_plain_networks", lambda: is_plain)
    (whole,) = model.rollout_buffer.get()
    kept = whole.policy_mask > 0
    assert 15 < kept.sum() < 25
    gradients = []
    for rows in (whole, Minibatch(*(field[kept] for field in whole[:6]), None)):
        update, buffer = model._make_update(), SimpleNamespace(get=lambda _, rows=rows: [rows])
        update.differentiate(*update.minibatches(buffer, None, model.normalize_advantage))
        gradients.append({name: one.grad.clone() for name, one in model.policy.named_parameters()})
    for name, gradient in gradients[0].items():
        assert torch.allclose(gradient, gradients[1][name], atol=1e-6) == ("value_net" not in name), name


def test_advantages_are_standardised_over_the_steps_that_the_policy_drove():
    rows = Minibatch(None, None, None, None, torch.tensor([1.0, 100, 3, -50]), None, None, torch.tensor([2.0, 0, 2, 0]))
    np.testing.assert_allclose(with_final_advantages(rows, True).advantages, [-(2**0.5), 0, 2**0.5, 0], 1e-6)


def test_wrappers_pass_it_on_and_a_fraction_is_refused(kind):
    env = s3.repeat_actions(TensorMasked([Masked([1, 1, 0, 1])]) if kind == "tensor" else Masked([1, 1, 0, 1]), 1)
    model = quick("Safety", "PPO", env.as_numpy() if kind == "tensor" else env).learn(16)
    assert model.rollout_buffer.policy_mask[:, 0].tolist() == [True, False, True, True] * 4
    with pytest.raises(s3.ContractError, match=r"policy_mask is 0\.5"):
        learner("PPO", kind, [0.5]).learn(16)
