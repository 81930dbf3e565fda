"""A run in pieces goes on where it stopped."""

import numpy as np
import pytest
from stable_baselines3.common.utils import LinearSchedule

import safety_sb3 as s3
from tests.toys import quick, reference

PIECE = 64


class Watch:
    """The schedules at each env step."""

    def __init__(self):
        self.rows = []

    def __call__(self, local, _globals):
        model = local["self"]
        rates = [
            player.actor.optimizer.param_groups[0]["lr"]
            for player in model._players
            if hasattr(player.actor, "optimizer")
        ]
        self.rows.append([model.gamma, model._n_updates, getattr(model, "exploration_rate", 0), *rates])
        return True


@pytest.mark.parametrize("how", ["counting on", "counting anew", "through files"])
def test_ten_pieces_follow_the_schedules_of_one_run(family, kind, how, tmp_path):
    settings = {"schedule_steps": 10 * PIECE, "learning_rate": LinearSchedule(1e-3, 1e-4, 1), "gamma_anneal": True}
    if family == "SAC2P":
        settings |= {"lr_schedule": True, "lr_period": 100}
    whole, pieces = Watch(), Watch()
    quick("Safety", family, reference(family, kind), **settings).learn(10 * PIECE, whole)
    model = quick("Safety", family, reference(family, kind), **settings)
    for _ in range(10):
        model.learn(PIECE, pieces, reset_num_timesteps=how == "counting anew")
        if how == "through files":
            model.save(tmp_path / "model")
            model = s3.load(tmp_path / "model", reference(family, kind))
    np.testing.assert_allclose(pieces.rows, whole.rows)
    assert len({row[0] for row in whole.rows}) >= 8


@pytest.mark.parametrize("restart", [False, True])
def test_gamma_never_falls(family, restart, tmp_path):
    watch = Watch()
    quick("Safety", family, reference(family, "tensor")).learn(2 * PIECE, watch).save(tmp_path / "model")
    s3.load(tmp_path / "model", reference(family, "tensor")).learn(8 * PIECE, watch, reset_num_timesteps=restart)
    gammas = [row[0] for row in watch.rows]
    assert gammas == sorted(gammas)
    assert gammas[0] < gammas[-1]


@pytest.mark.parametrize("family", ["SAC", "SAC2P"])
@pytest.mark.parametrize("trusting", [False, True])
def test_temperatures_keep_learning(family, trusting, tmp_path):
    def temperatures(model):
        return np.array([float(player.temperature) for player in model._players])

    model = quick("Safety", family, reference(family, "tensor"), ent_coef="auto_0.1").learn(PIECE)
    model.save(tmp_path / "model")
    loaded = (type(model) if trusting else s3).load(tmp_path / "model", reference(family, "tensor"))
    np.testing.assert_array_equal(temperatures(loaded), temperatures(model))
    assert (temperatures(loaded.learn(PIECE, reset_num_timesteps=False)) != temperatures(model)).all()


def test_an_adapted_rate_and_the_normalisers_count_carry_over(tmp_path):
    model = quick("Safety", "PPO", reference("PPO", "tensor"), adaptive_lr=True, desired_kl=1e-9).learn(4 * PIECE)
    model.save(tmp_path / "model")
    loaded = s3.load(tmp_path / "model", reference("PPO", "tensor"))
    assert loaded.policy.obs_normalizer.standardizers[0].count == model.policy.obs_normalizer.standardizers[0].count > 0
    rate = model.policy.optimizer.param_groups[0]["lr"]
    assert loaded.learn(PIECE).policy.optimizer.param_groups[0]["lr"] == pytest.approx(rate / 1.5**2)
