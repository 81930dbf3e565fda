"""`protect` on a cart whose driver overshoots into a wall. Its filters are judged by a loop that is written here."""

import re

import numpy as np
import pytest
import torch
from gymnasium import spaces

import safety_sb3 as s3
from safety_sb3.protection.envs import memory_for

QUICK = {"epsilon": 0.1, "confidence": 0.9, "effort": 0.15, "seed": 0}
STEPS = 80


def moved(state, push):
    speed = state[:, 1] + 0.1 * push
    return torch.stack([state[:, 0] + 0.1 * speed, speed], 1)


def reward(state):
    return 1 - (state[:, 0] - 0.85).abs()


class Parking(s3.TensorVecEnv):
    """The job is to be at 0.85, and the wall is at 1."""

    max_episode_steps, stops_at = STEPS, None

    def __init__(self, n=256, actions=None, as_dict=False, delay=0):
        box = spaces.Box(-np.inf, np.inf, (1,))
        seen = spaces.Dict({"x": box, "v": box}) if as_dict else spaces.Box(-np.inf, np.inf, (2,))
        super().__init__(n, seen, actions or spaces.Box(-1, 1, (1,)))
        self.as_dict, self.delay, self.n_steps = as_dict, delay, 0

    def observe(self, state):
        return {"x": state[:, :1], "v": state[:, 1:]} if self.as_dict else state

    def starts(self):
        return (torch.rand(self.num_envs, 2) - 0.5) * torch.tensor([1.0, 0.4])

    def reset(self):
        self.state, self.age = self.starts(), torch.zeros(self.num_envs)
        self.queue = torch.zeros(self.num_envs, self.delay)
        return self.observe(self.state)

    def step_tensor(self, actions):
        self.n_steps += self.num_envs
        if self.n_steps > (self.stops_at or np.inf):
            raise KeyboardInterrupt
        push = actions - 1.0 if isinstance(self.action_space, spaces.Discrete) else actions.sum(1)
        queue = torch.cat([self.queue, push[:, None]], 1)
        after, self.age = moved(self.state, queue[:, 0]), self.age + 1
        g, self.task_reward, self.final_obs = 1 - after[:, 0].abs(), reward(after), self.observe(after)
        timeouts = (self.age >= STEPS) & (g >= 0)
        dones = timeouts | (g < 0)
        self.state, self.age = torch.where(dones[:, None], self.starts(), after), self.age * ~dones
        self.queue = queue[:, 1:] * ~dones[:, None]
        return self.observe(self.state), g, dones, timeouts, None


def eager(obs):
    rows = np.hstack([obs["x"], obs["v"]]) if isinstance(obs, dict) else obs
    return np.clip(2 * (0.85 - rows[:, :1]) - 0.9 * rows[:, 1:], -1, 1)


def played(env, driver, shield=None, gust=None):
    """The share of first episodes that fail, and their mean return."""
    torch.manual_seed(99)
    obs, alive, total = env.reset(), torch.ones(env.num_envs, dtype=torch.bool), 0
    for _ in range(STEPS):
        seen = {key: part.numpy() for key, part in obs.items()} if env.as_dict else obs.numpy()
        action = torch.as_tensor(driver(seen) if shield is None else shield(seen, driver(seen))[0])
        obs, g, *_ = env.step_tensor(action if gust is None else torch.nn.functional.pad(action, (0, 1), value=gust))
        total, alive = total + env.task_reward * alive, alive & (g >= 0)
    return 1 - float(alive.float().mean()), float(total.mean())


@pytest.fixture(scope="module")
def made():
    return (env := Parking()), s3.protect(env, eager, budget=300_000, **QUICK)


def test_the_driver_no_longer_crashes_and_does_its_job(made):
    (failed_alone, _), (failed, score) = played(Parking(500), eager), played(Parking(500), eager, made[1])
    assert failed_alone > 0.8
    assert failed < 0.02
    # Holding still scores about 12, and being at the goal from the first step 80.
    assert score > 55


def test_the_report_and_the_certificate_say_what_happened(made):
    env, shield = made
    assert shield.report.steps == env.n_steps <= 300_000
    assert shield.report.task_return == pytest.approx(played(Parking(500), eager, shield)[1], rel=0.05)
    assert shield.report.task_return_alone == pytest.approx(played(Parking(500), eager)[1], rel=0.5)
    assert (shield.certificate.horizon, shield.certificate.coverage) == (STEPS, 1)
    assert shield.covers([[0.0, 0.0], [0.9, 1.5]]).tolist() == [True, False]


def test_evaluate_plays_the_driver_alone_on_the_same_starts(made):
    report = s3.evaluate(made[1], Parking(500), 500, seed=0, nominal=eager)
    (failed, alone), (_, filtered) = played(Parking(500), eager), played(Parking(500), eager, made[1])
    assert (report.task_return, report.task_return_alone) == pytest.approx((filtered, alone), rel=0.15)
    assert report.safe_rate_alone == pytest.approx(1 - failed, abs=0.05)
    assert sum(report.interventions.values()) == pytest.approx(report.intervention_rate)
    assert "task return" in str(report)

    def idle(obs):
        return -obs[:, 1:]

    same = s3.evaluate(made[1], Parking(7), 20, nominal=idle)
    assert (same.intervention_rate, same.task_shortfall) == (0, 0)
    assert same.task_return == same.task_return_alone


def test_diagnose_notices_a_filter_that_spoils_the_job(made):
    def gentle(obs):
        return np.clip(0.85 - obs[:, :1] - 2.5 * obs[:, 1:], -1, 1)

    timid = s3.BarrierFilter(made[1].controller, 2.0)
    assert [one.kind for one in s3.diagnose(timid, Parking(64), 64, nominal=gentle)] == ["spoils the job"]
    assert s3.diagnose(made[1], Parking(64), 64, nominal=gentle) == []


def test_it_is_saved_with_its_report_which_writes_a_page(made, tmp_path):
    made[1].save(tmp_path / "cart.filter")
    loaded = s3.load_filter(tmp_path / "cart.filter")
    assert (loaded.report, loaded.certificate) == (made[1].report, made[1].certificate)
    assert played(Parking(50), eager, loaded) == pytest.approx(played(Parking(50), eager, made[1]), rel=1e-3)
    loaded.report.notes.append("<script>")
    loaded.report.save_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "data:image/png" in page
    assert "&lt;script&gt;" in page


def test_a_budget_that_cannot_hold_the_certificate_is_refused_before_any_step():
    with pytest.raises(s3.CertificationError, match=r"Pass budget=[\d_]+, or epsilon="):
        s3.protect(env := Parking(8), eager, budget=30_000)
    assert env.n_steps == 0


def test_the_least_budget_that_is_accepted_is_enough():
    asked = QUICK | {"epsilon": 0.02, "confidence": 0.99, "effort": 0.08}
    with pytest.raises(s3.CertificationError) as caught:
        s3.protect(Parking(8), eager, budget=1000, **asked)
    least = int(re.search(r"Pass budget=([\d_]+)", str(caught.value))[1]) // 2
    assert s3.protect(Parking(8), eager, budget=least, **asked).report.steps <= least


def test_a_driver_that_has_played_may_go_on_in_its_folder(tmp_path):
    class Counting:
        calls = 0

        def reset(self, indices):
            pass

        def __call__(self, obs):
            self.calls += 1
            return eager(obs)

    driver, steps = Counting(), []
    for stop in (7000, 100):
        (env := Parking(8)).stops_at = stop
        with pytest.raises(KeyboardInterrupt) as caught:
            s3.protect(env, driver, budget=30_000, folder=tmp_path, **QUICK | {"effort": 0.01})
        steps.append(caught.value.report.steps)
    assert steps == [7008, 7112]


def test_ctrl_c_hands_over_the_best_filter_and_a_folder_goes_on(tmp_path):
    (first := Parking()).stops_at = 90_000
    with pytest.raises(KeyboardInterrupt) as caught:
        s3.protect(first, eager, budget=300_000, folder=tmp_path, **QUICK)
    assert isinstance(caught.value, s3.CertificationError)
    assert not caught.value.shield.is_certified
    assert caught.value.shield([0.8, 0.6], [1.0])[0] < 0
    with pytest.raises(s3.ContractError, match="another folder"):
        s3.protect(Parking(), lambda obs: -eager(obs), budget=300_000, folder=tmp_path, **QUICK)
    shield = s3.protect(second := Parking(), eager, budget=300_000, folder=tmp_path, **QUICK)
    assert shield.report.steps == first.n_steps + second.n_steps <= 300_000
    assert played(Parking(500), eager, shield)[0] < 0.02


def test_what_cannot_be_kept_safe_raises_with_the_cause():
    class Gale(Parking):
        def step_tensor(self, actions):
            return super().step_tensor(0.2 * actions + 0.8)

    with pytest.raises(s3.CertificationError, match="most often on the limit 'g'") as caught:
        s3.protect(env := Gale(), eager, budget=200_000, **QUICK | {"effort": 0.02})
    assert caught.value.report.steps == env.n_steps <= 200_000
    assert caught.value.shield.certificate is None


def test_a_margin_of_the_wrong_sign_is_named():
    class Backwards(Parking):
        def step_tensor(self, actions):
            obs, g, *rest = super().step_tensor(actions)
            return obs, -g.abs(), *rest

    with pytest.raises(s3.CertificationError, match="signs"):
        s3.protect(Backwards(), eager, budget=200_000, **QUICK)


def test_an_early_end_needs_a_meaning():
    class Bumper(Parking):
        def step_tensor(self, actions):
            obs, g, *rest = super().step_tensor(actions)
            return obs, g.clamp(min=0), *rest

    with pytest.raises(s3.ContractError, match="early_end"):
        s3.protect(Bumper(), eager, budget=200_000, **QUICK)


def test_other_kinds_discrete_actions_and_a_dict():
    def driver(obs):
        return (eager(obs)[:, 0] + 1).round().astype(int)

    kind = {"actions": spaces.Discrete(3), "as_dict": True}
    failed, score = played(Parking(500, **kind), driver, s3.protect(Parking(**kind), driver, **QUICK))
    assert failed < 0.05
    assert score > 45


def test_other_kinds_discrete_actions_on_an_unstable_system():
    """The fallback must lean the pole towards the track's middle, before it can go there."""

    def driver(obs):
        return (obs[:, 2] + 0.02 * obs[:, 3] + 0.01 > 0).astype(int)

    limits = {"pole": lambda obs: 0.2 - abs(obs[2]), "track": lambda obs: 1 - abs(obs[0])}
    shield = s3.protect("CartPole-v1", driver, limits, 0.1, 0.9, 150_000, horizon=200, seed=0)
    report = s3.evaluate(shield, s3.with_margins("CartPole-v1", limits), 50, 1, nominal=driver, max_ep_steps=200)
    assert report.safe_rate_alone < 0.9
    assert report.safe_rate > 0.95


def test_other_kinds_a_delay_and_a_driver_with_memory():
    class Smooth:
        last = np.zeros((500, 1))

        def reset(self, indices):
            self.last[indices] = 0

        def __call__(self, obs):
            self.last[: len(obs)] = (self.last[: len(obs)] + eager(obs)) / 2
            return self.last[: len(obs)].copy()

    shield = s3.protect(Parking(delay=2), driver := Smooth(), **QUICK)
    assert "remembers" in str(shield.report)
    driver.reset(np.arange(500))
    failed, score = played(Parking(500, delay=2), driver, shield)
    assert failed < 0.05
    assert score > 45


def test_other_kinds_a_wall_that_moves_only_late_in_an_episode():
    class Closing(Parking):
        """From step 50 the wall comes in by 0.4, which the third entry shows."""

        def __init__(self, n=256):
            super().__init__(n)
            self.observation_space = spaces.Box(-np.inf, np.inf, (3,))

        def observe(self, state):
            return torch.cat([state, ((self.age[:, None] - 50) * 0.015).clamp(0, 0.4)], 1)

        def step_tensor(self, actions):
            obs, g, dones, *rest = super().step_tensor(actions)
            return obs, g - self.final_obs[:, 2] * (self.final_obs[:, 0] > 0), dones, *rest

    def driver(obs):
        return eager(obs[:, :2])

    assert played(Closing(500), driver, s3.protect(Closing(), driver, **QUICK))[0] < 0.1


def test_other_kinds_a_game():
    class Windy(Parking):
        ctrl_action_dim = 1

    actions = spaces.Box(np.float32([-1, -0.2]), np.float32([1, 0.2]))
    shield = s3.protect(Windy(actions=actions), eager, **QUICK)
    assert "strongest" in shield.certificate.adversary
    failed, score = played(Windy(500, actions), eager, shield, gust=0.2)
    assert failed < 0.05
    assert score > 45


def test_other_kinds_limits_on_a_gymnasium_id(tmp_path):
    def driver(obs):
        return np.full((len(obs), 1), 2.0)

    shield = s3.protect("Pendulum-v1", driver, {"speed": lambda obs: 7.9 - abs(obs[2])}, budget=100_000, **QUICK)
    assert shield.report.alone.failure_rate > 0.3 > 3 * shield.report.chosen.failure_rate
    s3.export_onnx(shield, tmp_path / "pendulum.onnx")


@pytest.mark.parametrize(("delay", "length"), [(0, None), (2, 3), (6, 10)])
def test_the_memory_is_the_shortest_that_spans_a_delay(delay, length):
    torch.manual_seed(0)
    memory, left = memory_for(env := Parking(delay=delay), env.action_space, 4000)
    assert (memory and memory.length, left) == (length, 0)
