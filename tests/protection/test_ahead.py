"""`protect` with dynamics that are at hand at run time."""

import numpy as np
import pytest
import torch

import safety_sb3 as s3
from tests.protection.test_protect import QUICK, Parking, eager, moved, played


def cart(obs, action):
    after = moved(torch.as_tensor(obs), torch.as_tensor(action)[:, 0]).numpy()
    return after, 1 - abs(after[:, 0])


class Unpaid(Parking):
    """It keeps no reward of its own, and each step's speed is off by noise."""

    noise = 0.0

    def step_tensor(self, actions):
        result = super().step_tensor(actions + 10 * self.noise * torch.randn_like(actions))
        self.task_reward = None
        return result


@pytest.mark.parametrize("noise", [0.0, 0.01])
def test_it_looks_ahead_and_plays_the_noise_that_the_dynamics_miss(noise, tmp_path):
    (env := Unpaid(32)).noise = noise
    shield = s3.protect(env, eager, dynamics=cart, budget=60_000, **QUICK)
    assert (shield.kind, shield.is_certified, shield.report.steps) == ("RolloutFilter", True, env.n_steps)
    assert f"{shield.horizon} steps ahead" in str(shield.report)
    assert shield.noise == (pytest.approx([0.1 * noise, noise], rel=0.2) if noise else None)
    shield.save(tmp_path / "cart.filter")
    failed, score = played(Parking(100), eager, s3.load_filter(tmp_path / "cart.filter", dynamics=cart, driver=eager))
    assert failed == 0
    assert score > 55


@pytest.mark.parametrize(
    ("dynamics", "message"),
    [
        ("cart.xml", "Pass a function"),
        (lambda obs, action: (cart(obs, action)[0][:, ::-1].copy(), obs[:, 0]), "order of its entries"),
        (lambda obs, action: (cart(obs, action)[0], -cart(obs, action)[1]), "sign of its g"),
        (lambda obs, _: (obs * np.nan, obs[:, 0]), "worse than"),
    ],
)
def test_wrong_dynamics_are_refused_before_any_learning(dynamics, message):
    with pytest.raises(s3.ContractError, match=message):
        s3.protect(env := Parking(32), eager, dynamics=dynamics, budget=60_000, **QUICK)
    assert env.n_steps < 20_000
