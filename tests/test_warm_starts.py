from copy import deepcopy

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.vec_env import VecNormalize

import safety_sb3 as s3
from tests.experiments.plants import PPO
from tests.toys import CART, QUICK, quick, reference, same_weights

OBS = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
SHAPE = {"policy_kwargs": {"net_arch": [16, 16], "activation_fn": torch.nn.Tanh}}


def new(prefix, algorithm, **kwargs):
    return quick(
        prefix, algorithm, reference(algorithm, "tensor"), **SHAPE | {"seed": 1, "normalize_obs": True} | kwargs
    )


def acts(model, obs=OBS):
    return model.predict(obs, deterministic=True)[0]


def test_the_same_kind_of_learner_gives_the_same_answers(tmp_path, family):
    source, model = new("ReachAvoid", family, seed=0).learn(128), new("ReachAvoid", family)
    source.save(tmp_path / "source")
    assert {"critic", "normalizer"} <= set(s3.warm_start(model, tmp_path / "source"))
    assert same_weights(model, source)
    assert model.learn(64).num_timesteps == 64
    assert not same_weights(model, source)


def test_the_range_goes_with_the_critic():
    def trained(x):
        return quick("Safety", "PPO", s3.with_starts(s3.make_tensor_env(CART, 4, max_episode_steps=1), [[x, 0]])).learn(
            64
        )

    model, obs = trained(-0.5), [[0.5, 0], [-0.5, 0]]
    assert np.isnan(model.value(obs)).tolist() == [True, False]
    s3.warm_start(model, trained(0.5))
    assert np.isnan(model.value(obs)).tolist() == [False, True]
    s3.prime_normalizer(model, [[-0.5, 0]])
    assert np.isfinite(model.value(obs)).all()


@pytest.mark.parametrize("players", ["", "2P"])
@pytest.mark.parametrize("algorithm", ["PPO", "SAC"])
def test_another_problem_gets_the_controller_and_none_of_its_claims(algorithm, players, prefix):
    source, model = new("Safety", algorithm, seed=0).learn(128), new(prefix, algorithm + players)
    s3.warm_start(model, source)
    np.testing.assert_allclose(acts(model), acts(source), atol=1e-6)
    if prefix == "ReachAvoid":
        assert model.value(OBS).max() < 0 < source.value(OBS).max()
    if algorithm == "SAC":
        ours, theirs = (one.critic.qf0[0].weight for one in (model, source))
        assert torch.equal(ours[:, :5], theirs)
        assert not ours[:, 5:].any()
    model.learn(64)


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("algorithm", ["PPO", "A2C", "SAC", "DQN"])
def test_a_stock_model_keeps_its_actions_in_the_envs_units(tmp_path, algorithm, is_wrapped):
    env = reference(algorithm, "numpy")
    env = VecNormalize(env, norm_reward=False) if is_wrapped else env
    stock = getattr(sb3, algorithm)("MlpPolicy", env, seed=0, **deepcopy(SHAPE), **QUICK[algorithm]).learn(128)
    model, obs = new("Cumulative" if algorithm == "DQN" else "Safety", algorithm), OBS * (1 if is_wrapped else 20)
    s3.warm_start(model, stock)
    model.save(tmp_path / "model")
    for one in (model, s3.load(tmp_path / "model")):
        np.testing.assert_allclose(
            acts(one, obs), acts(stock, env.normalize_obs(obs) if is_wrapped else obs), atol=1e-5
        )
    before = model.policy.obs_normalizer.moments()
    assert (model.learn(1100).policy.obs_normalizer.moments() != before) == is_wrapped


def test_a_refusal_changes_nothing():
    model, twin = new("Safety", "SAC"), new("Safety", "SAC")
    narrow = {"net_arch": {"pi": [16, 16], "qf": [8]}, "activation_fn": torch.nn.Tanh}
    for source, parts, message in [
        (odd := new("Safety", "SAC", policy_kwargs=narrow, seed=2), None, "critic differs.*net_arch"),
        (new("Safety", "PPO"), None, "actor differs"),
        (new("Safety", "SAC", policy_kwargs={"net_arch": [16, 16]}), None, "activation"),
        (quick("Safety", "SAC", CART), None, "same kind of env"),
        (twin, ["acter"], "Did you mean 'actor'"),
        (object(), None, "no weights"),
    ]:
        with pytest.raises(s3.ContractError, match=message):
            s3.warm_start(model, source, parts)
        assert same_weights(model, twin)
    assert s3.warm_start(model, odd, ["actor"]) == ["actor", "normalizer"]
    np.testing.assert_array_equal(acts(model), acts(odd))
    with pytest.raises(s3.ContractError, match="normalize_obs=True"):
        s3.warm_start(new("Safety", "SAC", normalize_obs=False), twin)


def moved(model):
    """The parts whose answers or statistics training changes."""

    def state():
        answers = {"normalizer": str(model.policy.obs_normalizer.moments())}
        named = model.policy.named_parameters()
        return answers | {name: tensor.tolist() for name, tensor in named if "target" not in name}

    before = state()
    model.learn(128)
    changed = [name for name, value in state().items() if value != before[name]]
    words = {
        "dstb": "disturbance",
        "normalizer": "normalizer",
        "critic": "critic",
        "value": "critic",
        "q_net": "critic",
    }
    return {next((part for word, part in words.items() if word in name), "actor") for name in changed}


@pytest.mark.parametrize("shape", [SHAPE["policy_kwargs"], {}], ids=["Adam", "SOAP"])
def test_frozen_parts_stay_and_the_others_learn(family, shape):
    model = new("ReachAvoid", family, policy_kwargs=shape)
    parts = moved(model)
    assert len(parts) == {"DQN": 2, "PPO2P": 4, "SAC2P": 4}.get(family, 3)
    for part in sorted(parts):
        s3.freeze(model, part)
        assert moved(model) == parts - {part}
        s3.unfreeze(model, part)
    s3.freeze(model, *parts)
    assert not moved(model)
    s3.unfreeze(model)
    assert moved(model) == parts - {"normalizer"}


def test_a_recipe_warm_starts_and_stays_frozen_over_a_resume(tmp_path):
    source = s3.train(PPO, tmp_path / "source")
    start = {"model": tmp_path / "source", "freeze": ["actor", "normalizer"]}
    s3.train(PPO, tmp_path / "run", {"warm_start": start, "seed": 2}, time_budget=1e-9)
    model = s3.resume(tmp_path / "run").model()
    np.testing.assert_array_equal(acts(model, OBS[:, :2]), acts(source.model(), OBS[:, :2]))
    assert not same_weights(model, source.model())
