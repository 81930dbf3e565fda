"""The updates of plain networks, compiled or not, against those through SB3's modules, and SOAP against Adam."""

from copy import deepcopy
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

import safety_sb3 as s3
from safety_sb3 import kernels
from safety_sb3.engine import off_policy
from safety_sb3.updates.plain import are_plain
from safety_sb3.updates.ppo import gaussian_sampler, plain_heads
from safety_sb3.updates.soap import Soap
from tests.toys import Noise, batch, quick, reference

WIDE = spaces.Box(np.float32([2, -0.01, -1]), np.float32([10, 0.03, 1]))
OBSERVATIONS = spaces.Dict({"x": spaces.Box(0, 5, (2, 2)), "gear": spaces.Discrete(3)})
# Plain descent shows a gradient's size, which Adam would hide.
DESCENT = {"optimizer_class": torch.optim.SGD}
HAS_NUMBA = find_spec("numba") is not None


class Splittable(dict):
    def split(self, size):
        return [
            dict(zip(self, rows, strict=True)) for rows in zip(*(v.split(size) for v in self.values()), strict=True)
        ]


def is_compiled(model):
    return model.algorithm != "DQN" and type(model._make_update()).__name__.startswith("Compiled")


def is_plain(model):
    return are_plain(model.policy, model.q_net) if model.algorithm == "DQN" else model._make_update().is_plain


def sampler(model, n_steps):
    return gaussian_sampler(model._players, plain_heads(model._players), n_steps, model.n_envs, hold=1)


@pytest.mark.parametrize(
    ("prefix", "family", "policy", "settings"),
    [
        ("Safety", "PPO", {}, {}),
        ("ReachAvoid", "PPO", {"activation_fn": nn.ELU}, {"clip_range_vf": 0.01, "ent_coef": 0.1, "clip_range": 0.01}),
        ("Safety", "PPO", {"net_arch": [], "share_features_extractor": False}, {"max_grad_norm": 100}),
        ("ReachAvoid", "PPO2P", {}, {"dstb_ent_coef": 0.3, "prior_coef": 0.5}),
        ("Safety", "PPO2P", {}, {"ctrl_rollouts_per_cycle": 1, "leaderboard_freq": 32, "n_eval_episodes": 2}),
        ("Cumulative", "PPO2P", {}, {}),
        ("Safety", "SAC", {}, {"ent_coef": 0.2}),
        ("ReachAvoid", "SAC", {"activation_fn": nn.Tanh, "n_critics": 3}, {"gradient_steps": 3}),
        ("Cumulative", "SAC", {"net_arch": [16], "share_features_extractor": True}, {}),
        ("ReachAvoid", "SAC2P", {}, {"dstb_update_period": 3, "ent_coef": 0.1}),
        ("Cumulative", "SAC2P", {"net_arch": {"pi": [], "qf": [16, 8]}}, {}),
        ("Safety", "SAC2P", {"net_arch": [67, 5]}, {"batch_size": 333, "ent_coef": "auto_0.1", "min_alpha": 0.09}),
        ("ReachAvoid", "PPO2P", {"net_arch": [67, 5]}, {"n_steps": 149, "batch_size": 298, "n_epochs": 3}),
        ("Safety", "DQN", {}, {}),
        ("Safety", "SAC2P", {}, {"named": True, "ent_coef": 0.1}),
        ("ReachAvoid", "SAC", {}, {"named": True}),
        ("Safety", "PPO2P", {}, {"named": True, "leaderboard_freq": 32, "n_eval_episodes": 2}),
        ("ReachAvoid", "PPO", {}, {"named": True, "clip_range_vf": 0.01}),
        ("Cumulative", "DQN", {}, {"max_grad_norm": 0.1}),
    ],
)
def test_each_update_ends_where_that_through_sb3s_modules_does(prefix, family, policy, settings, monkeypatch):
    # Batches that are drawn together share one target network, so every way is given the very same ones.
    def batches(model, count, size, reader, original=off_policy.OffPolicyLearner._batches):
        return original(model, count, size, reader or Splittable)

    monkeypatch.setattr(off_policy.OffPolicyLearner, "_batches", batches)
    if family == "DQN":
        # Its general update is SB3's, which draws each batch itself.
        monkeypatch.setattr(off_policy, "_DRAWN_TOGETHER", 1)
    changes, logs, settings = {}, {}, dict(settings)
    limits = {str(i): lambda obs, i=i: 10**i * (obs["x"].flat[i] - 0.2) for i in range(3 * settings.pop("named", 0))}
    for way in ("modules", "plain", *["compiled"] * (family != "DQN" and HAS_NUMBA)):
        monkeypatch.setattr(kernels, "FIRST_STEP", 0 if way == "compiled" else np.inf)
        envs = [Noise(OBSERVATIONS, spaces.Discrete(3) if family == "DQN" else WIDE) for _ in range(4)]
        env = batch("numpy", [s3.with_margins(env, limits) if limits else env for env in envs])
        model = quick(
            prefix, family, env, "MultiInputPolicy", policy_kwargs=DESCENT | policy, learning_rate=0.02, **settings
        )
        if way == "modules":
            # Any hook rules the others out.
            model.policy.register_forward_hook(lambda *_: None)
            if family.startswith("PPO"):
                # The same noise, in the order in which the others draw it.
                model._sampler = partial(sampler, model)
        assert (is_plain(model), is_compiled(model)) == (way != "modules", way == "compiled")
        start, rollout = model.policy.parameters_to_vector(), 4 * settings.get("n_steps", 0)
        model.learn(rollout or (256 if family == "PPO2P" else 128))
        changes[way] = model.policy.parameters_to_vector() - start
        logged = model.logger.name_to_value | model._unlogged
        logs[way] = {name.removeprefix("train/"): float(x) for name, x in logged.items()}
    assert np.abs(changes["modules"]).max() > 3e-3
    for way, change in changes.items():
        np.testing.assert_allclose(change, changes["modules"], atol=2e-5, err_msg=way)
        assert logs[way] == pytest.approx(logs["modules"], rel=1e-3, abs=1e-4)


def test_the_gaussian_sampler_gives_the_policys_values_and_densities():
    model = quick("Safety", "PPO2P", Noise(spaces.Box(-1, 1, (3,)), WIDE)).learn(32)
    obs = torch.randn(1, 3)
    actions, values, log_densities = sampler(model, 1)(obs)
    expected = [player.actor.evaluate_actions(obs, actions[:, player.columns]) for player in model._players]
    torch.testing.assert_close(values, expected[0][0])
    torch.testing.assert_close(log_densities[0], torch.cat([one[1] for one in expected]), atol=1e-4, rtol=0)


class Learned(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.layer = nn.Linear(space.shape[0], 8)

    def forward(self, obs):
        return self.layer(obs)


@pytest.mark.parametrize("policy", [{"features_extractor_class": Learned}, {"activation_fn": nn.SiLU}])
def test_custom_networks_learn_through_their_modules(family, policy):
    model = quick("Safety", family, reference(family, "tensor"), policy_kwargs=policy)
    assert family == "A2C" or not is_plain(model)
    before = deepcopy(dict(model.policy.named_parameters()))
    after = dict(model.learn(128).policy.named_parameters())
    # The disturbance's policy has a value head that nothing reads.
    trained = [name for name in before if "target" not in name and "dstb_actor.value_net" not in name]
    assert [name for name in trained if torch.equal(before[name], after[name])] == []


def test_batches_that_are_drawn_together_keep_their_rows_together():
    env = batch("numpy", [Noise(spaces.Box(-1, 1, (2,)), WIDE) for _ in range(4)])
    model = quick("Safety", "SAC", env, gradient_steps=0, gamma=0.0, gamma_anneal=False, failure_penalty=0).learn(200)
    buffer, scale = model.replay_buffer, model._value_units().scale
    stored = np.concatenate([buffer.observations, buffer.actions, buffer.rewards[..., None] / scale], -1).reshape(-1, 6)
    batches = [torch.cat(batch, 1) for batch in model._batches(11, 5, lambda obs: obs)]
    assert [len(batch) for batch in batches] == [5] * 11
    assert np.abs(torch.cat(batches).numpy()[:, None] - stored).max(-1).min(-1).max() < 1e-6
    assert len(torch.cat(batches).unique(dim=0)) > 40


def test_hooks_and_frozen_layers_are_honoured():
    model = quick("Safety", "SAC", reference("SAC", "tensor"))
    critic = model.critic.qf0
    for register in (critic.register_forward_hook, critic[0].register_forward_pre_hook, critic[0].weight.register_hook):
        with register(lambda *_: None):
            assert not is_plain(model)
    assert is_plain(model)
    frozen = model.actor.latent_pi[0].requires_grad_(False).weight
    before = frozen.clone()
    model.learn(64)
    assert torch.equal(frozen, before)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))


def fit(net, step, steps):
    """On inputs that are badly conditioned in directions that are no axes."""
    generator = torch.Generator().manual_seed(1)
    mixing = torch.tensor([[1, 1, 1], [0.1, -0.1, 0], [0.03, 0.03, -0.06]])
    for _ in range(steps):
        x = torch.randn(64, 3, generator=generator)
        net.zero_grad()
        (loss := (net(x @ mixing)[:, 0] - x.sum(1).sin()).square().mean()).backward()
        step()
    return loss.item()


def test_soap_is_adam_where_it_does_not_rotate(monkeypatch):
    monkeypatch.setattr("safety_sb3.updates.soap.WIDEST", 0)
    ours, theirs = network(), network()
    fit(ours, Soap(ours.parameters(), 0.01).step, 30)
    fit(theirs, torch.optim.Adam(theirs.parameters(), 0.01, (0.9, 0.99), eps=1e-12).step, 30)
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()), atol=1e-4, rtol=0)


def test_soap_finds_the_eigenvectors_and_beats_adam_on_a_badly_conditioned_fit():
    ours, theirs = network(), network()
    soap = Soap(ours.parameters(), 0.01)
    assert fit(ours, soap.step, 400) < fit(theirs, torch.optim.Adam(theirs.parameters(), 0.01).step, 400) / 2
    state = soap.state[ours[0].weight]
    (covariance,), (basis,) = state["16x4 right covariance"], state["16x4 right basis"]
    torch.testing.assert_close(
        (basis.T @ covariance @ basis).diag(), torch.linalg.eigvalsh(covariance).flip(0), rtol=0.2, atol=0
    )


def test_soap_resumes_exactly_and_leaves_parameters_without_gradients():
    first, second = network(), network()
    soap, resumed = Soap(first.parameters(), 0.01), Soap(second.parameters(), 0.01)
    fit(first, soap.step, 110)
    fit(second, resumed.step, 2)
    second.load_state_dict(first.state_dict())
    resumed.load_state_dict(deepcopy(soap.state_dict()))
    still = first[2].requires_grad_(False).weight.clone()
    second[2].requires_grad_(False)
    assert fit(first, soap.step, 25) == fit(second, resumed.step, 25)
    assert torch.equal(first[2].weight, still)


def test_other_networks_and_a_named_optimiser_keep_adam():
    def optimizer(**policy):
        return type(s3.SafetyPPO1P("MlpPolicy", reference("PPO", "tensor"), policy_kwargs=policy).policy.optimizer)

    assert optimizer() is optimizer(net_arch=[32], optimizer_class=Soap) is Soap
    assert optimizer(net_arch=[256]) is optimizer(optimizer_kwargs={"eps": 1e-4}) is torch.optim.Adam


def test_soap_takes_groups_and_starts_afresh_when_cleared():
    net = network()
    soap = Soap([{"params": net[0].parameters(), "lr": 0.0}, {"params": net[2:].parameters()}], 0.01)
    first, last = net[0].weight.clone(), net[4].weight.clone()
    fit(net, soap.step, 3)
    soap.state.clear()
    fit(net, soap.step, 2)
    assert (torch.equal(net[0].weight, first), torch.equal(net[4].weight, last)) == (True, False)
    assert soap.state[net[2].weight]["step"] == 2
