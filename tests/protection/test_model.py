"""What the model behind `protect` knows of its own errors, and what it takes from a log."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import safety_sb3 as s3
from safety_sb3.networks.fitted import Fit
from safety_sb3.protection.logged import logged_steps, with_history
from safety_sb3.protection.modelling import StepModel
from safety_sb3.stepping.memory import Memory
from tests.protection.test_protect import QUICK, Parking, eager, moved, played


def log_of(n=20_000, step=moved, width=1.0):
    """Single steps all over the state space. Their margin is of some other limit."""
    generator = torch.Generator().manual_seed(0)
    obs, push = (2 * torch.rand(n, size, generator=generator) - 1 for size in (2, 1))
    obs, never, log = obs * torch.tensor([1.1, 1.5]), torch.zeros(n, dtype=torch.bool), s3.Transitions()
    columns = obs, width * push, step(obs, push[:, 0]), -torch.ones(n, 1), torch.zeros(n, 0)
    log.add(s3.TransitionBatch(*columns, never, never, torch.arange(n)))
    return log


def test_the_doubt_is_low_in_the_data_and_high_outside():
    rng = np.random.default_rng(0)
    inputs, fresh = rng.uniform(-1, 1, (2, 3000, 2))
    fitted = s3.Regression.fitted(inputs, np.sin(3 * inputs[:, :1]) * inputs[:, 1:], np.arange(3000) // 20, rng)
    outputs, doubts = fitted.predict(fresh)
    error = np.sqrt(np.square(outputs - np.sin(3 * fresh[:, :1]) * fresh[:, 1:]).mean())
    assert error < 0.02
    assert fitted.errors == pytest.approx([error], rel=0.5)
    assert np.mean(doubts > 1) < 0.02 < 0.98 < np.mean(fitted.predict(fresh + 3)[1] > 1)


def test_a_log_stands_in_for_steps_of_the_env():
    shield = s3.protect(env := Parking(8), eager, budget=12_000, log=log_of(), **QUICK | {"effort": 0.3})
    assert shield.report.steps == env.n_steps <= 12_000
    assert "20,000 logged steps" in str(shield.report)
    failed, score = played(Parking(500), eager, shield)
    assert failed < 0.05
    assert score > 50
    # The driver never goes there, and only the log can have shown that it is safe.
    assert shield.covers([-0.9, 1.0])


def test_a_log_of_another_time_step_is_refused():
    slow = log_of(step=lambda obs, push: obs + 3 * (moved(obs, push) - obs))
    with pytest.raises(s3.ContractError, match="time step"):
        s3.protect(Parking(8), eager, budget=12_000, log=slow, **QUICK)


@pytest.mark.parametrize(
    ("env", "log", "message"),
    [
        (Parking(8), "flights.csv", "read_log"),
        (Parking(8, spaces.Box(-1, 1, (2,))), log_of(9), "1 of actions, and the env has 2 and 2"),
        (Parking(8), log_of(9, width=100), "Check its units"),
        (Parking(8, spaces.Discrete(3)), log_of(9), "outside Discrete"),
        (Parking(8), log_of(9, lambda obs, _: obs / 0), "not finite"),
    ],
)
def test_a_log_that_does_not_suit_the_env_is_refused_before_any_step(env, log, message):
    with pytest.raises(s3.ContractError, match=message):
        s3.protect(env, eager, log=log, **QUICK)
    assert env.n_steps == 0


def test_a_history_never_spans_two_episodes_or_a_gap():
    # Two episodes in turns, as a batch records them. The second lacks its step from 13.
    obs = torch.tensor([0.0, 10, 1, 11, 2, 12, 3, 14, 15])[:, None].expand(-1, 2)
    never, log = torch.zeros(9, dtype=torch.bool), s3.Transitions()
    log.add(s3.TransitionBatch(obs, obs[:, :1] / 100, obs + 1, obs, obs, never, never, obs[:, 0] >= 10))
    env = Parking(1)
    steps = with_history(logged_steps(log, env), Memory(env.observation_space, env.action_space, 2))
    expected = [[x, x, x - 2, x - 2, x - 1, x - 1, (x - 2) / 100, (x - 1) / 100] for x in (12, 2, 3)]
    assert steps.obs.numpy() == pytest.approx(np.array(expected))
    assert steps.next_obs.numpy() == pytest.approx(np.array(expected) + ([1] * 6 + [0.01] * 2))


class Cobbles(Parking):
    """Each step jolts the speed by about half of what the motor can do."""

    def step_tensor(self, actions):
        self.state = self.state + torch.randn_like(self.state) * torch.tensor([0.0, 0.05])
        return super().step_tensor(actions)


@pytest.fixture
def wary(monkeypatch):
    """The held-out steps alone decide, however well the first filter does."""
    monkeypatch.setattr("safety_sb3.protection.stages._OFTEN", -1)


def test_held_out_steps_find_no_fault_with_a_smooth_env(wary):
    assert "short stretches" not in str(s3.protect(Parking(8), eager, budget=30_000, **QUICK).report)


def test_a_random_env_is_noticed_and_learned_from_real_states(wary, tmp_path):
    (first := Cobbles(64)).stops_at = 240_000
    with pytest.raises(KeyboardInterrupt) as caught:
        s3.protect(first, eager, budget=400_000, folder=tmp_path, **QUICK)
    assert "short stretches" in str(caught.value.report)
    shield = s3.protect(Cobbles(64), eager, budget=400_000, folder=tmp_path, **QUICK)
    assert str(shield.report).count("short stretches") == 1
    failed, score = played(Cobbles(500), eager, shield)
    assert failed < 0.05
    assert score > 35


def test_other_kinds_of_random_env_discrete_actions_and_a_dict(wary):
    def driver(obs):
        return (eager(obs)[:, 0] + 1).round().astype(int)

    kind = {"actions": spaces.Discrete(3), "as_dict": True}
    shield = s3.protect(Cobbles(64, **kind), driver, budget=200_000, **QUICK)
    assert "short stretches" in str(shield.report)
    failed, score = played(Cobbles(500, **kind), driver, shield)
    assert failed < 0.05
    assert score > 35


def test_other_kinds_of_random_env_a_game(wary):
    class Windy(Cobbles):
        ctrl_action_dim = 1

    actions = spaces.Box(np.float32([-1, -0.2]), np.float32([1, 0.2]))
    shield = s3.protect(Windy(64, actions), eager, budget=400_000, **QUICK)
    assert "short stretches" in str(shield.report)
    failed, score = played(Windy(500, actions), eager, shield, gust=0.2)
    assert failed < 0.1
    assert score > 35


def test_an_entry_that_never_varies_raises_no_doubt():
    class Labelled(Parking):
        def __init__(self, n):
            super().__init__(n)
            self.observation_space = spaces.Box(-np.inf, np.inf, (3,))

        def observe(self, state):
            return torch.nn.functional.pad(state, (0, 1), value=0.85)

    def driver(obs):
        return eager(obs[:, :2])

    failed, score = played(Labelled(500), driver, s3.protect(Labelled(16), driver, budget=40_000, **QUICK))
    assert failed < 0.05
    assert score > 55


def test_a_calm_log_is_not_refused_for_being_easier_than_the_env():
    class Rattling(Parking):
        def step_tensor(self, actions):
            self.state[:, 1] += 0.2 * (self.state[:, 1].abs() > 0.05) * torch.randn(self.num_envs)
            return super().step_tensor(actions)

    batch, calm = log_of().batch(), s3.Transitions()
    obs, push = 0.02 * batch.obs, 0.02 * batch.action
    calm.add(batch._replace(obs=obs, action=push, next_obs=moved(obs, push[:, 0])))
    (env := Rattling(8)).stops_at = 1500
    with pytest.raises(KeyboardInterrupt) as caught:
        s3.protect(env, eager, budget=20_000, log=calm, **QUICK | {"effort": 0.05})
    assert caught.value.shield is not None


def test_doubt_does_not_keep_the_driver_from_a_finish_that_nothing_was_seen_beyond():
    class Finish(Parking):
        """The only wall is on the left. The job is done at 0.6."""

        def step_tensor(self, actions):
            super().step_tensor(actions)
            g, arrived = 1 + self.final_obs[:, 0], self.final_obs[:, 0] > 0.6
            self.task_reward, timeouts = arrived.float(), (self.age == 0) & (g >= 0) & ~arrived
            self.state = torch.where(arrived[:, None], self.starts(), self.state)
            self.age = self.age * ~arrived
            return self.state, g, self.age == 0, timeouts, None

    shield = s3.protect(Finish(16), lambda obs: np.ones((len(obs), 1)), budget=40_000, early_end="safe", **QUICK)
    assert shield.report.task_return > 0.95
    assert shield.report.chosen.action_change < 0.1


@pytest.mark.parametrize(("near", "unit"), [(0.1, 2.0), (2.5, 2.5), (4.0, 6.0)])
def test_a_limit_that_is_mostly_far_away_is_measured_where_it_broke(near, unit):
    """A third of the episodes keep `near` to the first limit and then break it. All else is at 6."""
    margins, box = torch.full((90, 10, 2), 6.0), spaces.Box(-1, 1, (1,))
    margins[:30, :, 0], margins[:30, -1, 0] = near, -0.1
    rows, never = torch.rand(900, 1), torch.zeros(900, dtype=torch.bool)
    model = StepModel(fit := Fit(box, [box], ("disc", "wall"), 2, False, [True]), None, None)
    columns = rows, rows, rows, margins.flatten(0, 1), rows[:, :0], never, never, torch.arange(900) // 10
    model.transitions.add(s3.TransitionBatch(*columns))
    model.measure_units(keep_features=False)
    assert fit.scales.tolist() == [unit, 6.0]
