import numpy as np
import pytest
from gymnasium import spaces

import safety_sb3 as s3
from tests.toys import CAR, Rows, Script, batch, quick, reference, same_weights


def test_the_eval_callback_counts_env_steps_and_leaves_training_alone(prefix, algorithm, kind):
    callback = s3.SafeSuccessRateEvalCallback(reference(algorithm, kind, 3), 5, eval_freq=50, max_ep_steps=5)
    model = quick(prefix, algorithm, reference(algorithm, kind))
    rows = Rows(model)
    model.learn(128, callback)
    evaluations = [row for row in rows.rows if "eval/success_rate" in row]
    assert [row["time/total_timesteps"] for row in evaluations] == [52, 100]
    assert evaluations[0].keys() >= {
        "eval/safe_rate_low",
        "eval/success_rate_high",
        "eval/lowest_margin",
        "train/gamma",
    }
    assert same_weights(model, quick(prefix, algorithm, reference(algorithm, kind)).learn(128))


class Stages(Script):
    """Plays the episode that belongs to the model's step count."""

    def __init__(self, model, stages):
        super().__init__([1.0])
        self.model, self.stages = model, stages

    def reset(self, **kwargs):
        self.episodes = [self.stages[self.model.num_timesteps]]
        return super().reset(**kwargs)


def test_the_best_model_is_the_short_safe_run_and_not_the_long_crash(kind, tmp_path):
    model, long_crash = quick("Safety", "A2C", Script([1.0] * 3)), [5.0] * 20 + [-0.1]
    env = batch(kind, [Stages(model, {16: long_crash, 32: [0.1], 48: long_crash})])
    callback = s3.SafeSuccessRateEvalCallback(env, 2, 16, best_model_save_path=tmp_path / "best")
    model.learn(48, callback)
    best = s3.load(tmp_path / "best" / "best_model.zip")
    assert (best.num_timesteps, callback.best_report.success_rate, callback.last_report.success_rate) == (32, 1, 0)
    assert not same_weights(model, best)
    model.set_parameters(callback.best_parameters)
    assert same_weights(model, best)


def test_a_cumulative_learners_tie_goes_to_the_higher_return():
    model = quick("Cumulative", "A2C", Script([1.0] * 3))
    callback = s3.SafeSuccessRateEvalCallback(Stages(model, {8: [-3.0], 16: [-1.0], 24: [-2.0]}), 1, 8)
    model.learn(24, callback)
    assert callback.best_report.mean_return == -1


@pytest.mark.parametrize(("reach_avoid", "expected"), [(None, 1), (False, 1), (True, 0)])
def test_reach_avoid_chooses_what_success_means(reach_avoid, expected):
    callback = s3.SafeSuccessRateEvalCallback(Script([(1.0, -1.0)]), 1, 8, reach_avoid)
    quick("Safety", "A2C", Script([1.0])).learn(8, callback)
    assert callback.last_report.success_rate == expected


def test_the_training_env_is_refused_for_evaluation(kind):
    env = reference("A2C", kind)
    with pytest.raises(s3.ContractError, match="second instance"):
        quick("Safety", "A2C", env).learn(8, s3.SafeSuccessRateEvalCallback(env, eval_freq=8))


@pytest.mark.parametrize("algorithm", ["PPO", "A2C"])
def test_std_cap_holds_in_action_units_against_an_entropy_bonus(algorithm):
    env = Script([1.0] * 5, actions=spaces.Box(-10, 10, (1,)))
    model = quick("Safety", algorithm, env, ent_coef=10.0, learning_rate=0.003).learn(160, s3.StdCapCallback(0.5))
    assert model.policy.log_std.exp().item() == pytest.approx(0.5)
    assert np.std(model.rollout_buffer.actions) < 1


def test_std_cap_refuses_a_learner_with_nothing_to_cap():
    with pytest.raises(s3.ContractError, match="max_alpha"):
        quick("Safety", "SAC", CAR).learn(8, s3.StdCapCallback(0.5))
