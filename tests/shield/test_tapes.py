"""A filter that decides a few rows from a tape, against the same filter in torch."""

import pickle
from copy import deepcopy

import numpy as np
import pytest
import torch
from gymnasium import spaces

import safety_sb3 as s3
from safety_sb3.questions import as_tensors
from safety_sb3.shield.probes import probes
from safety_sb3.shield.tape import Tape, Tapes
from tests.test_fast_updates import WIDE
from tests.toys import CART, Noise, quick, reference

pytestmark = pytest.mark.filterwarnings("ignore:An observation", "ignore:A reach-avoid value")
PARTS = spaces.Dict({"x": spaces.Box(0, 5, (2, 2)), "speed": spaces.Box(-1, 1, (1,))})
OBS, PUSH = np.float32([0.1, 0.2]), np.float32([0.5])


def in_torch(shield):
    shield._can_be_traced = False
    return shield


def is_played(shield):
    return shield._tapes._tape is not None


def assert_same_steps(build, obs, proposals):
    played, plain = build(), in_torch(build())
    for i, proposal in enumerate(proposals):
        row = {key: part[i] for key, part in obs.items()} if isinstance(obs, dict) else obs[i]
        (action, intervened), expected = played(row, proposal), plain(row, proposal)
        assert intervened == expected[1]
        np.testing.assert_allclose(action, expected[0], atol=2e-3)
        if i % 3 == 2:
            played.reset(), plain.reset()
    assert is_played(played)
    assert 0 < played.n_interventions == plain.n_interventions < played.n_decisions == len(proposals)


def assert_both_filters_agree(model, **settings):
    obs, proposals = probes(model.as_controller(), unusable=True)
    rows = {key: part[-30:] for key, part in obs.items()} if isinstance(obs, dict) else obs[-30:]
    rows = rows[:, : model.observation_space.shape[0]] if model.history else rows
    seen, shield = as_tensors(model, rows)[0], s3.ValueFilter(model)
    judged = shield._step(seen, proposals[-30:].float().reshape(30, -1), None).value.numpy()
    threshold = float(np.nanquantile(judged, 0.3) - 1e-2 * np.nanstd(judged))
    for cls in (s3.ValueFilter, *[s3.BarrierFilter] * model.as_controller().has_q):
        assert_same_steps(lambda cls=cls: cls(model, threshold, **settings), rows, proposals[-30:])


@pytest.mark.parametrize("family", ["PPO", "SAC", "DQN", "SAC2P"])
def test_it_decides_as_torch_does(family):
    assert_both_filters_agree(quick("Safety", family, reference(family, "tensor", env_id=CART)).learn(128))


def test_with_a_latch_a_history_a_wrapper_or_a_dict():
    env = s3.make_tensor_env(CART, 4)
    assert_both_filters_agree(quick("Safety", "SAC", env, history=2).learn(128), latch=True)
    assert_both_filters_agree(quick("Safety", "SAC", s3.TensorVecNormalize(env)).learn(128))
    assert_both_filters_agree(quick("Safety", "SAC", Noise(PARTS, WIDE), "MultiInputPolicy").learn(64))


def test_on_a_refined_model():
    env = s3.make_tensor_env(CART, 256)
    model = s3.refine(quick("Safety", "PPO", env), env, effort=0.02, max_ep_steps=20)
    assert model._refined is not None
    assert_both_filters_agree(model)


def everything(x, y):
    above = x > y
    pairs = torch.cat([x[:, None], y.flip(0)[:, None].expand(-1, 2)], 1)
    return [
        *(x + y, x - 2, x * y, x / y, -x, x.abs(), x.exp(), x.tanh(), x.relu(), torch.nn.functional.silu(x)),
        *(torch.minimum(x, y), torch.maximum(x, y), x.clamp(-1, 1), x.clamp(max=0), torch.addcmul(x, y, x)),
        *(above, x >= y, x < y, x <= 0, x == y, x != y, ~above & (x < 1) | (y == 0), x * above, above.float()),
        *(torch.where(above, x, y), pairs.amin(1), pairs.amax(1, keepdim=True), pairs.sum(1), pairs.mean(1)),
        *((pairs > 0).all(1), pairs.T.contiguous(), x.sign(), torch.add(x, y, alpha=2), x.double() * y),
        torch.nn.functional.linear(pairs, torch.tensor([[1.0, 2, 3], [0, -1, 2]]), torch.ones(2)),
    ]


@pytest.mark.parametrize("is_compiled", "01")
def test_each_operation_gives_what_torch_does_also_for_what_is_not_finite(is_compiled, monkeypatch):
    monkeypatch.setenv("SAFETY_SB3_COMPILE", is_compiled)
    numbers = np.float32([np.nan, -np.inf, -200, -1.5, 0, 0.3, 200, np.inf])
    x, y = np.repeat(numbers, len(numbers)), np.tile(numbers, len(numbers))
    tape = Tape(everything, [np.ones_like(x), np.ones_like(y)])
    for i, (got, wanted) in enumerate(
        zip(tape.play([x, y]), everything(torch.tensor(x), torch.tensor(y)), strict=True)
    ):
        torch.testing.assert_close(torch.from_numpy(got), wanted, equal_nan=True, msg=f"Output {i} is {got}")


def sink(model):
    for net in model.critic.q_networks:
        # torch does not count this write.
        net[-1].bias.data -= 10


def replace_a_layer(model):
    for net in model.critic.q_networks:
        net[-1] = deepcopy(net[-1])
    sink(model)


CHANGES = {
    "weights": lambda shield: sink(shield.model),
    "layer": lambda shield: replace_a_layer(shield.model),
    "hook": lambda shield: shield.model.critic.qf0.register_forward_hook(lambda _, __, output: output - 20),
    "ceiling": lambda shield: setattr(shield.model.policy.margin_scale, "highest", -1.0),
    "threshold": lambda shield: setattr(shield, "threshold", 99.0),
    "method": lambda shield: setattr(shield.controller, "q", lambda obs, _: obs[:, 0] * torch.nan),
    "forward": lambda shield: setattr(shield.model.critic, "forward", lambda obs, _: (obs[:, :1] - 20,) * 2),
    "bounds": lambda shield: shield.controller.action_space.high.fill(0.1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_counts_from_the_next_step_on(change, monkeypatch):
    monkeypatch.setattr(Tapes, "_PATIENCE", 2)
    shield = s3.ValueFilter(quick("Safety", "SAC", s3.make_tensor_env(CART, 4)).learn(64))
    assert not shield(OBS, PUSH)[1]
    assert is_played(shield)
    CHANGES[change](shield)
    assert all(shield(OBS, PUSH)[1] for _ in range(3))
    assert is_played(shield) == (change not in ("hook", "method", "forward"))


def test_a_hook_on_all_modules_counts():
    shield = s3.ValueFilter(quick("Safety", "SAC", s3.make_tensor_env(CART, 4)).learn(64))
    assert not shield(OBS, PUSH)[1]
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, output: output - 20 if module in shield.model.critic.q_networks else output
    ):
        assert shield(OBS, PUSH)[1]


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
@pytest.mark.filterwarnings("ignore:__array")
def test_a_threshold_may_be_set_to_an_array(kind):
    model = quick("Safety", "SAC", s3.make_tensor_env(CART, 4)).learn(64)
    states = np.random.default_rng(0).uniform(-1, 1, (20, 2)).astype(np.float32)
    shield, q = s3.ValueFilter(model), model.q_value(states, PUSH)
    shield.threshold = kind(np.median(q))
    assert [shield(obs, PUSH)[1] for obs in states] == (q < np.median(q)).tolist()
    shield.threshold += 99
    assert all(shield(obs, PUSH)[1] for obs in states)


def test_a_copy_records_its_own_tape():
    shield = s3.ValueFilter(quick("Safety", "SAC", s3.make_tensor_env(CART, 4)).learn(64).as_controller().snapshot())
    with torch.inference_mode():
        assert not shield(OBS, PUSH)[1]
    assert pickle.loads(pickle.dumps(shield._tapes))._tape is None
    for one in (shield, deepcopy(shield)):
        assert [one(obs, PUSH)[1] for obs in (OBS, 1e6 * OBS, OBS)] == [False, True, False]
        assert is_played(one)


@pytest.mark.parametrize(
    "function",
    [
        *(lambda x: x if x.sum() > 0 else -x, lambda x: x[x > 0], lambda x: x + torch.rand(2)),
        *(lambda x: (2 * x).add_(1), lambda x: torch.from_numpy(np.square(x.numpy())), lambda x: x * x.tolist()[0]),
    ],
    ids=["branch", "mask", "random", "in place", "numpy", "list"],
)
def test_what_a_tape_cannot_repeat_is_found(function):
    assert not Tape(lambda x: [function(x)], [OBS]).is_complete
    assert Tape(lambda x: [2 * x], [OBS]).is_complete
