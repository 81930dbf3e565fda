"""Files that are damaged, oversized or half written, and what `safety_sb3.load` will not do for one."""

import io
import json
import os
import pickle
import signal
import subprocess
import sys
import zipfile

import cloudpickle
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO

import safety_sb3 as s3
from tests.toys import CAR, quick, reference, same_weights

OBS = np.random.default_rng(0).uniform(-1, 1, (20, 4)).astype(np.float32)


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


def test_load_uses_no_pickle(family, tmp_path, monkeypatch):
    model = quick("ReachAvoid", family, reference(family, "numpy")).learn(64)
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


def test_a_class_that_the_manifest_names_is_not_imported(saved):
    edit_manifest(saved, lambda manifest: manifest["settings"].update(policy={"class": "os.system"}))
    with pytest.raises(s3.ContractError, match="does not know"):
        s3.load(saved)


@pytest.mark.parametrize("cls", [s3.ReachAvoidPPO1P, s3.CumulativePPO1P, s3.SafetyA2C1P, s3.SafetyPPO2P])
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


@pytest.mark.parametrize("method", ["save", "save_replay_buffer"])
def test_a_save_killed_midway_leaves_the_old_file(method, tmp_path):
    path = tmp_path / "file.bin"
    getattr(quick("Safety", "SAC", CAR).learn(20), method)(path)
    before = path.read_bytes()
    # The kernel kills the process at the write that crosses the size limit, so no clean-up code runs.
    code = f"""
import resource, signal, safety_sb3 as s3
model = s3.SafetySAC1P("MlpPolicy", "{CAR}", buffer_size=2000)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
model.{method}("{path}")
"""
    assert subprocess.run([sys.executable, "-B", "-c", code], check=False).returncode == -signal.SIGXFSZ
    assert [partial.stat().st_size for partial in tmp_path.glob(".*.partial")] == [20_000]
    assert path.read_bytes() == before


def test_an_env_id_in_the_manifest_imports_nothing(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    quick("Safety", "PPO2P", reference("PPO2P", "tensor")).save(tmp_path / "model.zip")
    edit_manifest(tmp_path / "model.zip", lambda m: m["settings"].update(leaderboard_eval_env="planted:Env-v0"))
    with pytest.raises(s3.ContractError, match="sets leaderboard_eval_env"):
        s3.load(tmp_path / "model.zip")
    assert "planted" not in sys.modules


def array(*shape, dtype="float32"):
    return {"array": [1], "shape": shape, "dtype": dtype}


def networks(**kwargs):
    return {"policy_kwargs": {"dict": kwargs}}


@pytest.mark.parametrize(
    ("top", "settings", "message"),
    [
        ({"n_envs": 10**12}, {}, "n_envs as 1,000,000,000,000, and the limit is 1,048,576"),
        ({"n_envs": -1}, {}, "n_envs as -1"),
        ({"observation_space": array(10**6, 10**6)}, {}, "arrays' entries.*limit is 67,108,864"),
        ({"observation_space": [array(2**25)] * 3}, {}, "arrays' entries"),
        ({"observation_space": array(2**20, dtype="U100000")}, {}, "does not know"),
        ({"observation_space": {"object": "Discrete", "arguments": {"n": 10**12, "dtype": "int64"}}}, {}, "a space's"),
        ({"padding": " " * 2**26}, {}, "manifest's bytes"),
        ({}, {"buffer_size": 10**15}, "buffer_size as .* limit is 1,000,000,000"),
        ({}, {"n_steps": 10**12}, "n_steps × n_envs"),
        ({}, networks(net_arch=[20_000, 20_000]), "networks' bytes"),
        ({}, networks(net_arch=[10**7, 10**7]), "networks' bytes"),
        ({}, networks(net_arch=[1] * 10**5), "networks' bytes"),
        ({}, networks(n_critics=10**9), "networks' bytes"),
        ({}, networks(net_arch=[8]), "damaged.*loading state_dict"),
        ({"settings": None}, {}, "damaged"),
        ({"state": {}}, {}, "damaged.*num_timesteps"),
    ],
)
def test_absurd_manifests(top, settings, message, tmp_path):
    quick("Safety", "SAC", CAR).save(tmp_path / "model.zip")
    edit_manifest(tmp_path / "model.zip", lambda m: (m["settings"].update(settings), m.update(top)))
    with pytest.raises(s3.ContractError, match=message):
        s3.load(tmp_path / "model.zip")


@pytest.mark.parametrize("where", ["outer zip", "inner zip", "view"])
def test_a_small_file_that_unpacks_to_too_much(saved, where):
    entry = io.BytesIO()
    if where == "view":
        torch.save({"weight": torch.zeros(1).expand(10**6, 10**6)}, entry)
    else:
        with zipfile.ZipFile(saved if where == "outer zip" else entry, "a", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("zeros", bytes(2**24))
    if where != "outer zip":
        rewritten(saved, **{"policy.pth": entry.getvalue()})
    assert saved.stat().st_size < 2**20
    with pytest.raises(s3.ContractError, match=r"bytes as .* limit is 1,048,576"):
        s3.load(saved, max_bytes=2**20)


def test_no_cut_or_flipped_byte_gives_another_model_or_another_error(saved):
    whole, model = saved.read_bytes(), s3.load(saved)
    refused = 0
    for position in np.random.default_rng(0).integers(len(whole), size=30).tolist() + list(range(-200, 0, 7)):
        flipped = bytearray(whole)
        flipped[position] ^= 0xFF
        for content in (whole[:position], flipped):
            try:
                assert same_weights(s3.load(io.BytesIO(content)), model)
            except s3.ContractError:
                refused += 1
    assert refused > 70
