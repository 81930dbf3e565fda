import io

import numpy as np
import pytest
import torch
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule

import safety_sb3 as s3
from tests.toys import CAR, quick, reference, same_weights

OBS = np.random.default_rng(0).uniform(-1, 1, (20, 4)).astype(np.float32)


class Subclass(s3.SafetyA2C1P):
    pass


def test_both_loaders_give_the_same_model_and_go_on_with_the_other_kind(prefix, family, kind, tmp_path):
    model = quick(prefix, family, reference(family, kind), schedule_steps=1000).learn(128)
    model.save(tmp_path / "model")
    resumed = []
    for load in (s3.load, type(model).load):
        loaded = load(tmp_path / "model")
        assert type(loaded) is type(model)
        assert (loaded.gamma, loaded.num_timesteps) == (model.gamma, 128)
        np.testing.assert_array_equal(loaded.value(OBS), model.value(OBS))
        np.testing.assert_array_equal(
            loaded.predict(OBS, deterministic=True)[0], model.predict(OBS, deterministic=True)[0]
        )
        env = reference(family, "numpy" if kind == "tensor" else "tensor", n=2)
        resumed.append(load(tmp_path / "model", env).learn(64, reset_num_timesteps=False))
    # SB3's loader restores every attribute, so it is the witness that the manifest forgets nothing.
    assert same_weights(*resumed)
    assert not same_weights(resumed[0], model)
    assert resumed[0].num_timesteps == 192


def test_sb3s_own_settings_are_plain_data():
    settings = {
        "learning_rate": LinearSchedule(1e-3, 1e-4, 0.5),
        "gamma_anneal": s3.StepGammaAnneal(0.9, 0.999, 0.5, 0.1),
        "action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1)),
        "policy_kwargs": {
            "activation_fn": torch.nn.ELU,
            "optimizer_class": torch.optim.AdamW,
            "optimizer_kwargs": {"betas": (0.8, 0.9)},
            "net_arch": {"pi": [8], "qf": [16]},
        },
        "replay_buffer_class": s3.ReachAvoidReplayBuffer,
        "train_freq": (3, "step"),
        "ent_coef": 0.02,
        "terminal_type": "g",
        "use_sde": True,
    }
    model, file = quick("ReachAvoid", "SAC", reference("SAC", "numpy"), **settings).learn(64), io.BytesIO()
    model.save(file)
    loaded = s3.load(file)
    for name in settings.keys() - {"action_noise", "learning_rate"}:
        assert getattr(loaded, name) == getattr(model, name), name
    assert loaded.lr_schedule(0.9) == model.lr_schedule(0.9)
    assert isinstance(loaded.action_noise, OrnsteinUhlenbeckActionNoise)
    assert same_weights(loaded, model)


def test_an_abstract_class_loads_as_its_modes_learner(tmp_path):
    s3.AbstractA2C("MlpPolicy", CAR, mode="reach-avoid", terminal_type="g").save(tmp_path / "model")
    assert type(s3.load(tmp_path / "model")) is s3.ReachAvoidA2C1P
    loaded = s3.AbstractA2C.load(tmp_path / "model")
    assert (loaded.mode, loaded.terminal_type) == ("reach-avoid", "g")


@pytest.mark.parametrize(
    ("cls", "keywords", "cause"),
    [(s3.SafetyA2C1P, {"learning_rate": lambda left: left}, "learning_rate"), (Subclass, {}, "Subclass")],
)
def test_code_needs_trust(cls, keywords, cause, tmp_path):
    model = cls("MlpPolicy", CAR, **keywords)
    model.save(tmp_path / "model")
    with pytest.raises(s3.ContractError, match=f"{cause}.*trusted=True"):
        s3.load(tmp_path / "model")
    loaded = s3.load(tmp_path / "model", trusted=True)
    assert type(loaded) is cls
    assert same_weights(loaded, model)


def test_a_loaded_model_can_be_saved_again_but_not_trained_without_an_env(saved, tmp_path):
    model = s3.load(saved)
    model.save(tmp_path / "new folder" / "again")
    assert same_weights(s3.load(tmp_path / "new folder" / "again.zip"), model)
    with pytest.raises(s3.ContractError, match="no env"):
        model.learn(1)


def test_replay_buffers_save_and_load(kind, tmp_path):
    model = quick("ReachAvoid", "SAC", reference("SAC", kind)).learn(64)
    model.save_replay_buffer(tmp_path / "replay")
    other = quick("ReachAvoid", "SAC", reference("SAC", kind))
    other.load_replay_buffer(tmp_path / "replay")
    np.testing.assert_array_equal(other.replay_buffer.signals["l_x"], model.replay_buffer.signals["l_x"])
    assert other.learn(8).replay_buffer.n_usable == 72
    with pytest.raises(s3.ContractError, match="for the reach-avoid backup"):
        quick("Safety", "SAC", reference("SAC", kind)).load_replay_buffer(tmp_path / "replay")


def test_a_replay_buffer_of_another_env_is_refused(tmp_path):
    quick("Safety", "SAC", CAR).save_replay_buffer(tmp_path / "replay")
    with pytest.raises(s3.ContractError, match="buffer from the same env"):
        quick("Safety", "SAC", "safety_sb3/DoubleIntegrator-v0").load_replay_buffer(tmp_path / "replay")


def test_a_model_gets_its_buffer_with_its_env(family, kind, tmp_path):
    quick("Safety", family, reference(family, kind)).learn(64).save(tmp_path / "model")
    model = s3.load(tmp_path / "model")
    assert getattr(model, "replay_buffer", getattr(model, "rollout_buffer", None)) is None
    before = model._n_updates
    model.set_env(reference(family, kind))
    assert model.learn(64, reset_num_timesteps=False)._n_updates > before
    with pytest.raises(s3.ContractError, match="Build the env as it was built for training"):
        s3.load(tmp_path / "model", "Pendulum-v1")
