"""The tensor path on a CUDA device. Without one, these are skipped."""

import os
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch

import safety_sb3 as s3
from safety_sb3.envs.craft import Craft, pd_pilot
from tests.toys import CART, buffer_of, quick, reference

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICE = "cuda"
OBS = np.random.default_rng(0).uniform(-0.7, 0.7, (20, 4)).astype(np.float32)


def on_gpu(family):
    return reference(family, "tensor", 32, device=DEVICE, max_episode_steps=5)


def without_a_gpu(expression, folder):
    code = f"import numpy as np, safety_sb3 as s3; np.save('answer', {expression})"
    subprocess.run([sys.executable, "-c", code], cwd=folder, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    return np.load(folder / "answer.npy")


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
    value = without_a_gpu(f"s3.load('model').value({OBS[0].tolist()})", tmp_path)
    np.testing.assert_allclose(value, model.value(OBS[0]), atol=1e-4)


def test_filters_certificates_and_export_work_from_the_gpu(family, tmp_path):
    model = quick("Safety", family, on_gpu(family), device="auto").learn(512)
    certificate = s3.certify(model, on_gpu(family), 0.3, 0.5, 0, horizon=1, nominal=model)
    shield = s3.ValueFilter(model, certificate=certificate)
    quick("Safety", family, s3.with_filter(on_gpu(family), shield), device="auto").learn(512)
    assert shield.n_decisions == 512
    s3.export_onnx(shield, tmp_path / "shield.onnx")


@pytest.mark.parametrize(("networks", "simulator"), [("cpu", DEVICE), (DEVICE, "cpu")])
@pytest.mark.parametrize("family", ["SAC", "PPO2P"])
def test_a_model_is_used_with_an_env_on_another_device(networks, simulator, family):
    def cars(device):
        return reference(family, "tensor", 32, device=device, max_episode_steps=5)

    model, env = quick("Safety", family, cars(networks), device="auto", history=2).learn(512), cars(simulator)
    shield = s3.ValueFilter(model, certificate=s3.certify(model, env, 0.3, 0.5, 0, horizon=1, nominal=model))
    assert s3.evaluate(shield, env, 32, 0, nominal=model).n_episodes == 32
    obs, proposals = env.reset(), torch.zeros(32, 1, device=simulator)
    action = shield.step(shield.initial_state(32), obs, proposals)[0].action
    np.testing.assert_allclose(action.cpu(), shield(obs.cpu().numpy(), np.zeros((32, 1)))[0], atol=1e-5)
    quick("Safety", family, s3.with_filter(env, s3.ValueFilter(model, 0)), device="auto").learn(512)


def require_the_same_elsewhere(shield, obs, proposals, folder):
    """Saved and opened where there is no GPU, and exported, it is still certified and acts as it does here."""
    actions, intervened = shield(obs, proposals)
    assert 0 < intervened.mean() < 1
    shield.save(folder / "saved.filter")
    s3.export_onnx(shield, folder / "exported.onnx")
    np.savez(folder / "given", obs, proposals)
    opened = "(f := s3.load_filter('saved.filter'))(*np.load('given.npz').values())[0] / f.is_certified"
    session = onnxruntime.InferenceSession(folder / "exported.onnx")
    for others in without_a_gpu(opened, folder), session.run(None, {"obs": obs, "action": proposals})[0]:
        # Rounding may tip a decision that is on the edge.
        assert np.isclose(others, actions, atol=1e-2).mean() > 0.99


def full_throttle(obs):
    return np.ones((len(obs), 1), np.float32)


def test_what_is_learned_refined_and_certified_there_holds_on_the_cpu(tmp_path):
    env = s3.make_tensor_env(CART, 512, DEVICE)
    model = s3.SafetySAC1P("MlpPolicy", env, seed=0).learn(60_000)
    s3.refine(model, env, full_throttle, effort=0.2)
    assert model.as_controller().device.type == DEVICE
    obs = env.system.start(np.random.default_rng(0).random((2000, 2))).astype(np.float32)
    assert np.mean((model.value(obs) >= 0) != (env.system.true_value(obs) >= 0)) < 0.03

    certificate = s3.certify(s3.BarrierFilter(model), env, 0.02, 0.99, 0, nominal=full_throttle)
    shield = s3.BarrierFilter(model, certificate=certificate)
    assert certificate.coverage > 0.8 * np.mean(env.system.true_value(obs) >= 0)
    require_the_same_elsewhere(shield, obs, full_throttle(obs), tmp_path)

    model.save(tmp_path / "model")
    opened = s3.BarrierFilter(s3.load(tmp_path / "model", device="cpu"), certificate=certificate)
    state = obs[opened.covers(obs)]
    lowest = env.system.g(state)
    for _ in range(certificate.horizon):
        state = env.system.step(state, opened(state, full_throttle(state))[0][:, 0])
        lowest = np.minimum(lowest, env.system.g(state))
    assert np.mean(lowest < 0) < 0.02


def test_protect_works_there(tmp_path):
    craft = Craft()
    shield = s3.protect(craft.as_tensor_env(256, DEVICE, 100), pd_pilot, None, 0.05, 0.99, effort=0.2, seed=0)
    assert shield.controller.device.type == DEVICE
    states = [craft.start(np.random.default_rng(0).random((1000, 6))).astype(np.float32)]
    for _ in range(100):
        states.append(craft.step(states[-1], shield(states[-1], pd_pilot(states[-1]))[0]))
    assert np.mean(craft.g(np.array(states)).min(0) < 0) < 0.05 < shield.report.alone.failure_rate
    assert shield.report.task_return > shield.report.task_return_alone
    require_the_same_elsewhere(shield, states[15], pd_pilot(states[15]), tmp_path)
