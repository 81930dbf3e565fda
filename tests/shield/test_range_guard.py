"""Far outside the training range, nothing is passed."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from stable_baselines3.common.vec_env import VecNormalize

import safety_sb3 as s3
from tests.toys import CART, quick, reference

FAR = np.float32([[0, 0], [0, 1e6], [-1e3, 0]])


def trained(source):
    if source == "wrapper":
        return quick("Safety", "PPO", VecNormalize(reference("PPO", "numpy", env_id=CART), norm_reward=False)).learn(
            256
        )
    model = quick("Safety", "SAC", s3.make_tensor_env(CART, 16), policy_kwargs={"net_arch": [8]}).learn(256)
    if source == "refined":
        assert s3.refine(model, s3.make_tensor_env(CART, 256), effort=0.02, max_ep_steps=10).refinement.is_kept
    return model


@pytest.mark.parametrize("source", ["learner", "wrapper", "refined"])
def test_a_filter_that_passes_everything_else_refuses_there(source, tmp_path):
    model, proposals = trained(source), np.zeros((3, 1), np.float32)
    shield = s3.ValueFilter(model, -1e9) if source == "wrapper" else s3.BarrierFilter(model, -1e9, kappa=0)
    with pytest.warns(UserWarning, match="far outside the training range"):
        assert shield(FAR, proposals)[1].tolist() == [False, True, True]
    s3.export_onnx(shield, tmp_path / "f.onnx")
    _, value, intervened = onnxruntime.InferenceSession(tmp_path / "f.onnx").run(
        None, {"obs": FAR, "action": proposals}
    )
    assert intervened.tolist() == np.isnan(value).tolist() == [False, True, True]


@pytest.mark.parametrize("name", ["SafetyPPO1P", "SafetySAC2P", "SafetyDQN1P"])
def test_checkpoints_of_the_first_format_are_guarded_too(name):
    model = s3.load(Path(__file__).parents[1] / "data" / "format1" / f"{name}.zip")
    usual = np.float32(model.policy.obs_normalizer.moments()[""]["mean"])
    action = model.predict(usual, deterministic=True)[0]
    with pytest.warns(UserWarning, match="far outside"):
        assert s3.ValueFilter(model, -1e9)([usual, usual + 1e6], [action] * 2)[1].tolist() == [False, True]
