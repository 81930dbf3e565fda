import io
import json
import os
import pickle
import zipfile

import cloudpickle
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule

import safety_sb3 as s3
from tests.toys import CAR, quick, reference, same_weights

OBS = np.random.default_rng(0).uniform(-1, 1, (20, 4)).astype(np.float32)


class Subclass(s3.SafetyA2C1P):
    pass


def rewritten(path, **entries):
    with zipfile.ZipFile(path) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()} | entries
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in contents.items():
            archive.writestr(name, content)


def edit_manifest(path, edit):
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read("safety_sb3.json"))
    edit(manifest)
    rewritten(path, **{"safety_sb3.json": json.dumps(manifest)})


@pytest.fixture
def saved(tmp_path):
    quick("Safety", "PPO", reference("PPO", "tensor")).learn(64).save(tmp_path / "model.zip")
    return tmp_path / "model.zip"


def test_both_loaders_give_the_same_model_and_go_on_with_the_other_kind(prefix, algorithm, kind, tmp_path):
    model = quick(prefix, algorithm, reference(algorithm, kind), schedule_steps=1000).learn(128)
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
        env = reference(algorithm, "numpy" if kind == "tensor" else "tensor", n=2)
        resumed.append(load(tmp_path / "model", env).learn(64, reset_num_timesteps=False))
    # SB3's loader restores every attribute, so it is the witness that the manifest forgets nothing.
    assert same_weights(*resumed)
    assert not same_weights(resumed[0], model)
    assert resumed[0].num_timesteps == 192


def test_load_uses_no_pickle(algorithm, tmp_path, monkeypatch):
    model = quick("ReachAvoid", algorithm, reference(algorithm, "numpy")).learn(64)
    model.save(tmp_path / "model.zip")
    rewritten(tmp_path / "model.zip", data="SB3's pickled attributes are never read")
    for module in (pickle, cloudpickle):
        monkeypatch.delattr(module, "loads")
    np.testing.assert_array_equal(s3.load(tmp_path / "model.zip").value(OBS), model.value(OBS))


def test_code_hidden_among_the_weights_is_not_run(saved, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    weights = io.BytesIO()
    torch.save(Payload(), weights)
    rewritten(saved, **{"policy.pth": weights.getvalue()})
    with pytest.raises(s3.ContractError, match="other than tensors"):
        s3.load(saved)
    assert not (tmp_path / "ran").exists()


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


def test_a_class_that_the_manifest_names_is_not_imported(saved):
    edit_manifest(saved, lambda manifest: manifest["settings"].update(policy={"class": "os.system"}))
    with pytest.raises(s3.ContractError, match="does not know"):
        s3.load(saved)


@pytest.mark.parametrize("cls", [s3.ReachAvoidPPO1P, s3.SafetyA2C1P])
def test_the_wrong_class_is_refused(saved, cls):
    with pytest.raises(s3.ContractError, match="holds a SafetyPPO1P"):
        cls.load(saved)


def test_files_that_cannot_be_read(saved, tmp_path):
    edit_manifest(saved, lambda manifest: manifest.update(format_version=99))
    with pytest.raises(s3.ContractError, match=r"format 99.*Upgrade"):
        s3.load(saved)
    saved.write_bytes(saved.read_bytes()[:2000])
    with pytest.raises(s3.ContractError, match="cut off"):
        s3.load(saved)
    PPO("MlpPolicy", CAR).save(saved)
    with pytest.raises(s3.ContractError, match="no safety_sb3 manifest"):
        s3.load(saved)
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        s3.load(tmp_path / "absent")


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    def disk_full(_descriptor):
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        quick("Safety", "A2C", CAR).save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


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
