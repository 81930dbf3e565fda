"""The tensor path on a CUDA device. Without one, these are skipped."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import safety_sb3 as s3
from tests.toys import buffer_of, quick, reference

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICE = "cuda"
OBS = np.random.default_rng(0).uniform(-0.7, 0.7, (20, 4)).astype(np.float32)


def on_gpu(family):
    return reference(family, "tensor", 32, device=DEVICE, max_episode_steps=5)


def test_networks_and_storage_follow_the_env(prefix, family):
    model = quick(prefix, family, on_gpu(family), device="auto").learn(1024)
    buffer = buffer_of(model)
    assert {model.policy.device.type, buffer.observations.device.type, buffer.rewards.device.type} == {DEVICE}
    assert np.isfinite(model.value(OBS)).all()
    assert s3.evaluate(model, on_gpu(family), 64, seed=0).n_episodes == 64


def test_a_numpy_env_trains_networks_on_the_gpu(family):
    model = quick("ReachAvoid", family, reference(family, "numpy", max_episode_steps=5), device=DEVICE).learn(128)
    assert np.isfinite(model.value(OBS)).all()


def test_the_normalising_wrapper_stays_on_the_device(family):
    env = s3.TensorVecNormalize(on_gpu(family))
    model = quick("Safety", family, env, device="auto").learn(512)
    assert env.obs_rms.mean.device.type == DEVICE
    assert s3.evaluate(model, reference(family, "numpy"), 4, max_ep_steps=5).n_episodes == 4


def test_a_checkpoint_opens_without_a_gpu(family, tmp_path):
    model = quick("ReachAvoid", family, on_gpu(family), device="auto").learn(512)
    model.save(tmp_path / "model")
    code = f"import safety_sb3 as s3; print(s3.load('model').value({OBS[0].tolist()}))"
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=hidden)
    assert float(printed) == pytest.approx(model.value(OBS[0]), abs=1e-3)


def test_filters_certificates_and_export_work_from_the_gpu(family, tmp_path):
    model = quick("Safety", family, on_gpu(family), device="auto").learn(512)
    certificate = s3.certify(model, on_gpu(family), 0.3, 0.5, 0, horizon=1, nominal=model)
    shield = s3.ValueFilter(model, certificate=certificate)
    quick("Safety", family, s3.with_filter(on_gpu(family), shield), device="auto").learn(512)
    assert shield.n_decisions == 512
    s3.export_onnx(shield, tmp_path / "shield.onnx")
