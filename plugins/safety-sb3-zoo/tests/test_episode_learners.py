"""GRPO and DPO."""

import json

import numpy as np
import pytest
import torch

import safety_sb3 as s3

CART = "safety_sb3/DoubleIntegrator-v0"
LEFT, RIGHT = ({"observations": [[0.5, 0.8], [0.6, 0.7]], "actions": [[a], [a]]} for a in (-1.0, 1.0))
PAIR = json.dumps({"chosen": LEFT, "rejected": RIGHT})


@pytest.mark.parametrize("kind", ["numpy", "tensor"])
def test_a_group_shares_its_start_and_is_ranked_by_its_lowest_margin_or_by_how_long_it_lasted(kind):
    rounds, failures, env = [], [], s3.make_tensor_env(CART, 8)
    model = s3.SafetyGRPO1P("MlpPolicy", env if kind == "tensor" else env.as_numpy(), n_steps=20, seed=0)
    model.losses = lambda *played: rounds.append(played) or iter(())
    model.learn(2 * 4 * 8 * 20)
    firsts = []
    for steps, outcomes in rounds:
        states = [steps.observations[steps.episode == i].double().numpy() for i in range(32)]
        firsts.append(np.reshape([one[0] for one in states], (4, 8, 2)))
        assert not np.ptp(firsts[-1], axis=0).any()
        for i, (seen, outcome) in enumerate(zip(states, outcomes.flatten(), strict=True)):
            pushes = steps.actions[steps.episode == i, 0].clamp(-1, 1).double().numpy()
            if (lowest := env.system.g(env.system.step(seen, pushes)).min()) >= 0:
                assert outcome == pytest.approx(lowest, abs=1e-5)
            else:
                failures.append((float(outcome), len(seen)))
    lengths = [length for _, length in sorted(failures)]
    assert lengths == sorted(lengths)
    assert lengths[0] < lengths[-1]
    assert max(failures)[0] < 0
    assert len(np.unique(np.concatenate(firsts)[..., 0])) == 16


def test_without_a_critic_nothing_is_called_safe_until_it_is_refined():
    env = s3.make_tensor_env(CART, 256)
    model = s3.SafetyGRPO1P("MlpPolicy", env, n_steps=10, seed=0).learn(1)
    with pytest.raises(s3.ContractError, match="refine"):
        model.value([0, 0])
    assert s3.evaluate(model, env, 64, 0).n_certified == 0
    s3.refine(model, env, effort=0.1, seed=0)
    assert model.value([0, 0]) > 0 > model.value([0.9, 1.9])


def from_file(text, tmp_path):
    (tmp_path / "pairs.jsonl").write_bytes(text.encode())
    return s3.SafetyDPO1P("MlpPolicy", CART, seed=0).learn_from_pairs(tmp_path / "pairs.jsonl", rounds=10)


def test_pairs_from_a_file_move_the_policy_and_not_the_reference(tmp_path):
    model, fresh = from_file(PAIR, tmp_path), s3.SafetyDPO1P("MlpPolicy", CART, seed=0)
    assert model.predict([0.5, 0.8], deterministic=True)[0] < fresh.predict([0.5, 0.8], deterministic=True)[0] - 0.1
    model.save(tmp_path / "model")
    again = s3.load(tmp_path / "model").learn_from_pairs(tmp_path / "pairs.jsonl", rounds=1)
    torch.testing.assert_close(again.reference.action_net.weight, fresh.policy.action_net.weight)


@pytest.mark.parametrize(
    "text", ["\ufeff" + PAIR + "\r\n\r\n", "\n" + PAIR.upper(), PAIR.replace("[-1.0]", "-1"), PAIR[:-1] + ', "by": 3}']
)
def test_a_file_as_users_save_it_teaches_the_same(text, tmp_path):
    clean, other = (from_file(one, tmp_path).policy.parameters_to_vector() for one in (PAIR, text))
    np.testing.assert_array_equal(other, clean)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n", "holds no pair"),
        (PAIR + "\n{", "line 2: Invalid JSON"),
        (PAIR.replace("rejected", "worse"), "line 1: rejected: Field required"),
        (PAIR.replace("0.8", "null"), "missing or not finite"),
        (PAIR.replace("-1.0", "-7"), "outside its bounds"),
        (PAIR.replace("[[1.0], [1.0]]", "[[1], [1], [1]]"), "2 observations and 3 actions"),
    ],
)
def test_a_bad_file_is_refused_with_the_line_and_the_cause(text, cause, tmp_path):
    with pytest.raises(s3.ContractError, match=cause):
        from_file(text, tmp_path)


@pytest.mark.parametrize("keyword", ["n_steps", "group_size", "n_epochs", "n_minibatches"])
def test_a_count_must_be_whole(keyword):
    with pytest.raises(s3.ContractError, match=f"{keyword}=2.5 is not usable"):
        s3.SafetyGRPO1P("MlpPolicy", s3.make_tensor_env(CART, 8), **{keyword: 2.5})
