import numpy as np
import pytest

import safety_sb3 as s3
from tests.toys import Script, action_space, batch, buffer_of, quick

FAST, SLOW_BUT_LONG = [[1] * 99 + [-1], [1] * 400], [[1] * 19 + [-1], [1] * 400]


def trained(algorithm, episodes, **settings):
    envs = [Script(*episodes, actions=action_space(algorithm)) for _ in range(16)]
    rarely = {"train_freq": 200} if algorithm != "PPO" else {"n_steps": 192, "batch_size": 3072, "n_epochs": 1}
    return quick("Safety", algorithm, batch("numpy", envs), **rarely | settings).learn(16 * 576), envs[0]


@pytest.mark.parametrize("algorithm", ["SAC", "DQN", "PPO"])
def test_four_steps_of_a_fast_loop_count_as_one(algorithm, tmp_path):
    (model, env), (usual, _) = (trained(algorithm, episodes) for episodes in (FAST, SLOW_BUT_LONG))
    assert model.gamma**4 == pytest.approx(usual.gamma)
    if algorithm == "PPO":
        model.learn(1, reset_num_timesteps=False)
        assert buffer_of(model).gae_lambda ** 4 == pytest.approx(buffer_of(usual).gae_lambda)
        densities = buffer_of(model).log_probs.reshape(-1, 4, 16)
        assert (np.ptp(densities, axis=1) == 0).all()
    else:
        assert buffer_of(model).n_steps == 4 * max(buffer_of(usual).n_steps, 2)
        assert (np.ptp(np.reshape(env.received[504:576], (-1, 4)), axis=1) == 0).all()
        assert len(np.unique(env.received[108:498])) > 1
    model.save(tmp_path / "model")
    assert s3.load(tmp_path / "model").gamma == type(model).load(tmp_path / "model").gamma == model.gamma


@pytest.mark.parametrize("settings", [{"gamma": 0.9}, {"n_steps": 3}, {"gamma_anneal": True}])
def test_a_setting_that_counts_steps_is_left_as_it_was_given(settings):
    model, _ = trained("SAC", FAST, **settings)
    assert (model.gamma, model.replay_buffer.n_steps) == (
        trained("SAC", SLOW_BUT_LONG, **settings)[0].gamma,
        model.n_steps,
    )
