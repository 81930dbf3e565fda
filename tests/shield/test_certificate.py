import json
from pathlib import Path

import pytest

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
def test_other_weights_are_refused_also_by_a_running_filter(certified, change, tmp_path):
    model, certificate = certified
    shield = s3.ValueFilter(model, certificate=certificate)
    assert shield.threshold == certificate.threshold
    shield([0.0, 0.0], [0.0])
    if change == "training":
        model.learn(64)
    else:
        key = "actor.mu.bias" if change == "loading" else "obs_normalizer.standardizers.0.centre"
        model.policy.load_state_dict((state := model.policy.state_dict()) | {key: state[key] + 1e-3})
    certificate.save(tmp_path / "cert.json")
    for use in (
        lambda: shield([0.0, 0.0], [0.0]),
        lambda: s3.ValueFilter(model, certificate=certificate),
        lambda: s3.Certificate.load(tmp_path / "cert.json", model),
        lambda: s3.export_onnx(shield, tmp_path / "shield.onnx"),
    ):
        with pytest.raises(s3.ContractError, match="other weights"):
            use()


def test_another_threshold_is_refused(certified):
    with pytest.raises(s3.ContractError, match="certificate is for threshold"):
        s3.ValueFilter(certified[0], -5.0, certificate=certified[1])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: json.dumps(data)[:-20], "damaged"),
        (lambda data: "[1]", "damaged"),
        (lambda data: json.dumps(data | {"format_version": 3}), "Upgrade"),
        (lambda data: json.dumps(data | {"threshold": float("nan")}), "threshold cannot be"),
        (lambda data: json.dumps(data | {"threshold": "0.3"}), "threshold cannot be"),
        (lambda data: json.dumps({key: data[key] for key in data if key != "horizon"}), "horizon"),
    ],
)
def test_a_damaged_file_is_refused(certified, edit, message, tmp_path):
    (tmp_path / "cert.json").write_text(edit(json.loads(certified[1].to_json())))
    with pytest.raises(s3.ContractError, match=message):
        s3.Certificate.load(tmp_path / "cert.json")


def test_only_a_value_filter_carries_one(certified):
    with pytest.raises(s3.ContractError, match="covers no BarrierFilter"):
        s3.BarrierFilter(certified[0], certificate=certified[1])


def test_a_wrappers_drifting_statistics_are_other_weights():
    env = s3.TensorVecNormalize(s3.with_starts(s3.make_tensor_env(CART, 16), [[0.0, 0.0], [0.1, 0.2]]))
    model = quick("Safety", "PPO", env).learn(256)
    shield = s3.ValueFilter(model, certificate=s3.certify(model, env, 0.1, 0.9, 0, horizon=1, n_episodes=64))
    shield([0.0, 0.0], [0.0])
    env.reset()
    with pytest.raises(s3.ContractError, match="other weights"):
        shield([0.0, 0.0], [0.0])
