import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import safety_sb3 as s3
from tests.toys import CART, quick

DATA = Path(__file__).parents[1] / "data"


def test_it_states_what_it_covers(certified):
    text = str(certified[1])
    for part in (
        "90% confidence",
        "within 1 steps",
        "two states at rest",
        "DoubleIntegrator(",
        "0 of 64",
        "SafetySAC1P",
    ):
        assert part in text


def test_an_old_one_with_early_ends_opens_but_vouches_only_once_they_are_called_safe(certified, tmp_path):
    model, data = certified[0], json.loads(certified[1].to_json()) | {"format_version": 2, "n_ended_early": 7}
    del data["early_end"], data["witness"], data["start_level"]
    (tmp_path / "old.json").write_text(json.dumps(data))
    old = s3.Certificate.load(tmp_path / "old.json", model)
    assert "7 were ended early by the env, and may be crashes" in str(old)
    alone = replace(old, nominal=None, filter=None)
    for use in (
        lambda: s3.ValueFilter(model, certificate=old),
        lambda: s3.export_onnx(model, tmp_path / "no.onnx", certificate=alone),
    ):
        with pytest.raises(s3.ContractError, match=r"7 episodes.*early_end='failure'.*early_end='safe'"):
            use()
    replace(old, early_end="safe").save(tmp_path / "new.json")
    assert s3.ValueFilter(model, certificate=s3.Certificate.load(tmp_path / "new.json")).is_certified


def test_it_survives_saving_with_its_model(certified, tmp_path):
    model, certificate = certified
    model.save(tmp_path / "model.zip")
    certificate.save(tmp_path / "cert.json")
    for loaded in (s3.load(tmp_path / "model.zip"), s3.SafetySAC1P.load(tmp_path / "model.zip")):
        assert s3.Certificate.load(tmp_path / "cert.json", loaded) == certificate


def test_format_1_opens_and_still_fits_its_checkpoint():
    model = s3.load(DATA / "format1" / "SafetyPPO1P.zip")
    assert s3.Certificate.load(DATA / "certificate1.json", model).horizon == 1


@pytest.mark.parametrize("change", ["training", "loading", "statistics"])
def test_other_weights_are_refused_and_a_running_filter_keeps_the_certified_ones(certified, change, tmp_path):
    model, certificate = certified
    shield = s3.ValueFilter(model, certificate=certificate)
    assert shield.threshold == certificate.threshold
    obs, proposals = np.random.default_rng(0).uniform(-0.1, 0.2, (20, 2)), np.linspace(-1, 1, 20)[:, None]
    following, before = s3.ValueFilter(model, shield.threshold), model.q_value(obs, proposals)
    fallback = model.predict(obs, deterministic=True)[0]
    if change == "training":
        model.learn(64)
    else:
        key = "actor.mu.bias" if change == "loading" else "obs_normalizer.standardizers.0.centre"
        model.policy.load_state_dict((state := model.policy.state_dict()) | {key: state[key] + 1e-3})
    certificate.save(tmp_path / "cert.json")
    for use in (
        lambda: s3.ValueFilter(model, certificate=certificate),
        lambda: s3.Certificate.load(tmp_path / "cert.json", model),
        lambda: s3.export_onnx(following, tmp_path / "shield.onnx", certificate=certificate),
    ):
        with pytest.raises(s3.ContractError, match="other weights"):
            use()
    assert shield.model is model
    for one, values in ((shield, before), (following, model.q_value(obs, proposals))):
        np.testing.assert_array_equal(one.step(one.initial_state(20), obs, proposals)[0].value, values)
    np.testing.assert_allclose(shield(obs, np.nan * proposals)[0], fallback, atol=1e-6)
    assert not np.allclose(following(obs, np.nan * proposals)[0], fallback, atol=1e-6, rtol=0)


def test_a_running_filter_refuses_once_its_own_copy_is_written_to(certified):
    shield = s3.ValueFilter(certified[0], certificate=certified[1])
    shield.controller.policy.actor.mu.bias.add_(1e-3)
    with pytest.raises(s3.ContractError, match="other weights"):
        shield([0.0, 0.0], [0.0])


def test_another_threshold_is_refused(certified):
    with pytest.raises(s3.ContractError, match="certificate is for threshold"):
        s3.ValueFilter(certified[0], -5.0, certificate=certified[1])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: json.dumps(data)[:-20], "damaged"),
        (lambda data: "[1]", "damaged"),
        (lambda data: json.dumps(data | {"format_version": 4}), "Upgrade"),
        (lambda data: json.dumps(data | {"threshold": float("nan")}), "threshold cannot be"),
        (lambda data: json.dumps(data | {"threshold": "0.3"}), "threshold cannot be"),
        (lambda data: json.dumps({key: data[key] for key in data if key != "horizon"}), "horizon"),
    ],
)
def test_a_damaged_file_is_refused(certified, edit, message, tmp_path):
    (tmp_path / "cert.json").write_text(edit(json.loads(certified[1].to_json())))
    with pytest.raises(s3.ContractError, match=message):
        s3.Certificate.load(tmp_path / "cert.json")


def test_another_kind_of_filter_is_refused(certified):
    with pytest.raises(s3.ContractError, match="covers no BarrierFilter"):
        s3.BarrierFilter(certified[0], certificate=certified[1])


def test_a_wrappers_drifting_statistics_are_other_weights():
    env = s3.TensorVecNormalize(s3.with_starts(s3.make_tensor_env(CART, 16), [[0.0, 0.0], [0.1, 0.2]]))
    model = quick("Safety", "PPO", env).learn(256)
    certificate = s3.certify(model, env, 0.1, 0.9, 0, horizon=1, n_episodes=64, nominal="random")
    shield, obs = s3.ValueFilter(model, certificate=certificate), torch.tensor([[0.1, 0.2]])
    before = model.value(env.normalize_obs(obs))
    env.reset()
    with pytest.raises(s3.ContractError, match="other weights"):
        s3.ValueFilter(model, certificate=certificate)
    np.testing.assert_allclose(shield.step(shield.initial_state(), obs, obs[:, :1])[0].value, before, atol=1e-6)
    assert abs(model.value(env.normalize_obs(obs)) - before) > 1e-5
