import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

import safety_sb3 as s3
from safety_sb3._observations import map_parts
from tests.known import Formula
from tests.toys import CART, Noise, batch, quick, reference

WIDE = spaces.Box(np.float32([2, -0.01]), np.float32([10, 0.03]))
VECTOR = spaces.Box(100, 300, (3,))
MIXED = spaces.Dict({"x": VECTOR, "gear": spaces.Discrete(3), "image": spaces.Box(0, 255, (1, 36, 36), np.uint8)})
SMALL = {"net_arch": [8]}


def export(source, tmp_path, **kwargs):
    s3.export_onnx(source, tmp_path / "graph.onnx", **kwargs)
    return onnxruntime.InferenceSession(tmp_path / "graph.onnx")


def draw(space, n):
    space.seed(1)
    return map_parts(lambda *rows: np.array(rows), *(space.sample() for _ in range(n)))


@pytest.mark.parametrize(
    ("family", "observations", "actions", "wrapped"),
    [
        ("PPO", VECTOR, WIDE, True),
        ("PPO", VECTOR, spaces.MultiDiscrete([2, 3]), False),
        ("A2C", VECTOR, spaces.Discrete(3), False),
        ("SAC", MIXED, WIDE, False),
        ("DQN", VECTOR, spaces.Discrete(3), True),
        ("PPO2P", VECTOR, WIDE, False),
        ("SAC2P", VECTOR, WIDE, False),
    ],
)
def test_the_graph_does_what_the_filter_does(family, observations, actions, wrapped, tmp_path):
    env = batch("numpy", [Noise(observations, actions) for _ in range(2)])
    env = VecNormalize(env, norm_reward=False) if wrapped else env
    policy = "MultiInputPolicy" if observations is MIXED else "MlpPolicy"
    model = quick("Safety", family, env, policy, policy_kwargs=SMALL).learn(64)
    obs, proposals = draw(observations, 40), draw(model.policy.action_space, 40)
    seen = env.normalize_obs(obs) if wrapped else obs
    judged = model.q_value(seen, proposals) if hasattr(model, "q_value") else model.value(seen)
    shield, before = s3.ValueFilter(model, np.median(judged)), model.value(seen)
    proposals[0] = np.nan if isinstance(actions, spaces.Box) else 99
    feed = {f"obs.{key}": part for key, part in obs.items()} if observations is MIXED else {"obs": obs}
    session = export(shield, tmp_path)
    safe, value, intervened = session.run(["safe_action", "value", "intervened"], feed | {"action": proposals})
    expected = shield(obs, proposals)
    assert safe.dtype == expected[0].dtype
    np.testing.assert_allclose(safe, expected[0], atol=1e-5)
    np.testing.assert_array_equal(intervened, expected[1])
    np.testing.assert_allclose(value, [np.nan, *judged[1:]], atol=1e-5)
    # The model is left as it was, and can go on.
    np.testing.assert_array_equal(model.value(seen), before)
    model.learn(32)


@pytest.mark.parametrize("name", ["CumulativeSAC1P", "SafetyTQC1P"])
def test_a_model_gives_its_action_and_value(name, tmp_path):
    model, obs = s3.get_learner(name)("MlpPolicy", Noise(VECTOR, WIDE), policy_kwargs=SMALL).learn(20), draw(VECTOR, 7)
    action, value = export(model, tmp_path).run(["action", "value"], {"obs": obs})
    np.testing.assert_allclose(action, model.predict(obs, deterministic=True)[0], atol=1e-4)
    np.testing.assert_allclose(value, model.value(obs), atol=1e-4)


def test_a_latching_filter_runs_without_torch_and_carries_its_certificate(certified, tmp_path):
    model, env = certified[0], s3.with_starts(s3.make_tensor_env(CART, 16), [[0.0, 0.0]])
    shield = s3.BarrierFilter(model, latch=True, emergency_action=[0.5])
    certificate = s3.certify(shield, env, 0.1, 0.9, 0, horizon=1, nominal="random")
    session = export(s3.BarrierFilter(model, certificate=certificate), tmp_path)
    stored = json.loads(session.get_modelmeta().custom_metadata_map["certificate"])
    assert stored == json.loads(certificate.to_json())
    assert b"site-packages" not in (tmp_path / "graph.onnx").read_bytes()
    code = """
import sys, numpy as np, onnxruntime
feed = {"obs": np.float32([[0, 0], [np.nan, 0]]), "action": np.float32([[1], [1]]), "latched": np.array([True, False])}
safe, _, intervened = onnxruntime.InferenceSession("graph.onnx").run(None, feed)
print(safe[1, 0], intervened.all(), "torch" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["0.5", "True", "False"]


def test_a_release_is_exported_and_needs_a_certificate_of_its_own(certified, tmp_path):
    model, env = certified[0], s3.with_starts(s3.make_tensor_env(CART, 16), [[0.0, 0.0]])
    obs = np.random.default_rng(0).uniform(-0.2, 0.2, (50, 2)).astype(np.float32)
    release = float(np.median(values := model.value(obs)))
    feed = {"obs": obs, "action": np.zeros((50, 1), np.float32), "latched": np.ones(50, bool)}
    intervened = export(s3.ValueFilter(model, -99, release=release), tmp_path).run(None, feed)[2]
    np.testing.assert_array_equal(intervened, values < release)
    latching = s3.certify(s3.ValueFilter(model, latch=True), env, 0.1, 0.9, 0, horizon=1, nominal="random")
    with pytest.raises(s3.ContractError, match="release"):
        s3.ValueFilter(model, certificate=latching, release=release)


def test_a_certificate_goes_only_into_the_graph_of_what_it_covers(certified, tmp_path):
    model, of_filter = certified
    of_model = s3.certify(model, s3.with_starts(s3.make_tensor_env(CART, 16), [[0.0, 0.0]]), 0.1, 0.9, 0, horizon=1)
    for source, certificate, message in [
        (s3.ValueFilter(model), of_model, "made without nominal"),
        (model, of_filter, "not the model alone"),
        (s3.ValueFilter(model), None, "no threshold"),
    ]:
        with pytest.raises(s3.ContractError, match=message):
            export(source, tmp_path, certificate=certificate)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("family", ["PPO2P", "DQN"])
def test_a_refined_models_barrier_filter_exports(family, tmp_path):
    env = reference(family, "tensor", 256, CART)
    model = s3.refine(quick("Safety", family, env), env, effort=0.05, max_ep_steps=20)
    shield, obs, proposals = (
        s3.BarrierFilter(model, 0, kappa=0.95),
        env.reset().numpy(),
        draw(model.policy.action_space, 256),
    )
    safe, _, intervened = export(shield, tmp_path).run(None, {"obs": obs, "action": proposals})
    expected = shield(obs, proposals)
    assert np.isclose(safe, expected[0], atol=1e-3).mean() > 0.98
    assert 0 < intervened.sum() == expected[1].sum() < 256


@pytest.mark.parametrize(("family", "nothing"), [("PPO", np.nan), ("DQN", -(2**31))])
def test_a_graph_that_cannot_hold_gives_no_action_for_a_bad_frame(family, nothing, tmp_path):
    model, obs = (
        quick("Safety", family, reference(family, "tensor", 4, CART)).learn(64),
        np.float32([[0, 0], [0, np.nan]]),
    )
    own = model.predict(obs[:1], deterministic=True)[0]
    feed, wanted = {"obs": obs, "action": np.repeat(own, 2, 0)}, [own.item(), nothing]
    session = export(shield := s3.ValueFilter(model, -9), tmp_path)
    np.testing.assert_allclose(session.run(None, feed)[0].ravel(), wanted)
    np.testing.assert_allclose(export(model, tmp_path).run(None, {"obs": obs})[0].ravel(), wanted, atol=1e-5)
    if family == "PPO":
        running = s3.ExportedFilter(shield, lambda feed: session.run(None, feed), "0")
        with pytest.warns(UserWarning, match="last action is held"):
            assert [running(frame, [-0.5])[0].item() for frame in obs] == [-0.5, -0.5]


def test_a_fixed_batch_size_and_examples(certified, tmp_path):
    session = export(s3.ValueFilter(certified[0], 0), tmp_path, batch_size=7, examples=tmp_path / "examples.npz")
    assert {one.shape[0] for one in (*session.get_inputs(), *session.get_outputs())} == {7}
    with np.load(tmp_path / "examples.npz") as examples:
        safe, value, _ = session.run(None, {name: examples[f"in.{name}"][-7:] for name in ("obs", "action")})
        np.testing.assert_allclose(safe, examples["out.safe_action"][-7:], atol=1e-4)
    assert np.isnan(value[-5:]).all()


def test_a_graph_that_disagrees_is_not_written(tmp_path):
    model = quick("Safety", "PPO", reference("PPO", "tensor", env_id=CART), policy_kwargs=SMALL)
    model.policy.value_net = Formula(lambda latent: latent[:, :1] + (1 if torch.compiler.is_exporting() else 2))
    with pytest.raises(s3.ContractError, match="nothing was written"):
        s3.export_onnx(model, tmp_path / "graph.onnx")
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_exported_is_refused(certified, tmp_path, monkeypatch):
    model, certificate = certified
    with pytest.raises(s3.ContractError, match="no graph"):
        export(s3.RolloutFilter(model, lambda obs, _: (obs, obs[:, 0])), tmp_path)
    with pytest.raises(s3.ContractError, match="certificate is for threshold"):
        export(s3.ValueFilter(model, -5.0), tmp_path, certificate=certificate)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(s3.ContractError, match="pip install"):
        export(model, tmp_path)
