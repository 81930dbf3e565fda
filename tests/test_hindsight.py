import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import safety_sb3 as s3
from tests.toys import CAR, CART, quick, reference

HINDSIGHT = {"policy": "MultiInputPolicy", "replay_buffer_class": s3.HindsightReplayBuffer}


class Tape(gym.Env):
    """It achieves 100 * episode + step, whatever the action. Episodes end in turn by goal, time, failure and chance."""

    observation_space = spaces.Dict({key: spaces.Box(-1e6, 1e6, (1,)) for key in ("achieved_goal", "desired_goal")})
    action_space = spaces.Discrete(2)

    def __init__(self, ends_at_goal=True):
        self.episode, self.ends_at_goal = -1, ends_at_goal

    def compute_target_margin(self, achieved, desired):
        return np.where(achieved == desired, 1.0, -1.0)[:, 0]

    def observe(self):
        goal = 100 * self.episode + (4 if self.ends_at_goal else 2) if self.episode % 4 == 0 else -1
        return {"achieved_goal": np.float32([100 * self.episode + self.t]), "desired_goal": np.float32([goal])}

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        obs, ending = self.observe(), self.episode % 4 if self.t == 4 else None
        l = 1.0 if obs["achieved_goal"] == obs["desired_goal"] else -1.0
        return obs, margin(obs["achieved_goal"][0]), ending in (0, 2, 3), ending == 1, {"l_x": l}


def margin(achieved):
    return np.where(achieved % 400 == 204, -0.5, 1 + achieved % 100)


def sampled(env, n_steps=1, size=1000, steps=62, **options):
    kwargs = {"buffer_size": size, "learning_starts": 1000, "n_steps": n_steps, "replay_buffer_kwargs": options}
    model = quick("ReachAvoid", "DQN", env, **HINDSIGHT, **kwargs).learn(steps)
    before = {name: np.array(column) for name, column in model.replay_buffer._columns().items()}
    chains = model.replay_buffer.sample(4000)
    np.testing.assert_equal(before, model.replay_buffer._columns())
    assert torch.equal(chains.observations["desired_goal"], chains.next_observations["desired_goal"])
    return chains, *(chains.observations[key].numpy()[:, 0] for key in ("achieved_goal", "desired_goal"))


@pytest.mark.parametrize("size", [1000, 13, 3])
@pytest.mark.parametrize("ends_at_goal", [True, False])
def test_the_goal_l_and_the_goals_ending_change_and_g_does_not(size, ends_at_goal):
    chains, start, goal = sampled(Tape(ends_at_goal), size=size, relabel_share=1)
    arrived = start + 1
    assert ((goal >= arrived) & (goal // 100 == start // 100) & (goal <= 1502)).all()
    assert size < 1000 or set(goal - start) == {1, 2, 3, 4}
    np.testing.assert_array_equal(chains.rewards[:, 0], margin(arrived))
    np.testing.assert_array_equal(chains.signals["l_x"][:, 0], np.where(goal == arrived, 1, -1))
    other_endings = np.isin(arrived % 400, (204, 304) if ends_at_goal else (4, 204, 304))
    np.testing.assert_array_equal(chains.dones[:, 0], other_endings | (ends_at_goal & (goal == arrived)))


def test_an_ending_by_the_old_goal_is_lifted():
    class Far(Tape):
        def compute_target_margin(self, achieved, desired):
            return super().compute_target_margin(achieved, desired) if len(achieved) < 9 else -np.ones(len(achieved))

    chains, start, _ = sampled(Far(), relabel_share=1)
    np.testing.assert_array_equal(chains.dones[:, 0], np.isin(start % 400, (203, 303)))


def test_the_share_and_the_final_goal():
    _, start, goal = sampled(Tape(), steps=64, relabel_share=0.25, goal_selection="final")
    is_free = start % 400 >= 100
    assert np.mean(goal[is_free] >= 0) == pytest.approx(0.25, abs=0.02)
    assert (goal[goal >= 0] % 100 == 4).all()


def test_a_run_of_steps_is_relabelled_whole_and_ends_at_its_goal():
    chains, start, goal = sampled(Tape(), n_steps=3, steps=64, relabel_share=1)
    buffer = s3.ReachAvoidReplayBuffer(9, Tape.observation_space, Tape.action_space, n_steps=3)
    targets = buffer.targets(chains, torch.full((4000, 1), -1.0), 1.0)[:, 0].numpy()
    np.testing.assert_array_equal(targets >= 0, (goal - start <= 3) & (goal % 400 != 204))


@pytest.mark.parametrize("algorithm", ["SAC", "DQN"])
def test_it_trains_saves_and_takes_a_goal_at_inference(tmp_path, algorithm, kind):
    env = reference(algorithm, kind, env_id=CART, goal_conditioned=True)
    model = quick("ReachAvoid", algorithm, env, **HINDSIGHT).learn(200)
    # No goal has been reached, and none had a speed.
    assert model._value_units().ceiling > 0
    assert model.policy.obs_normalizer.moments()["desired_goal"]["var"][1] > 0.01
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "replay")
    (loaded := s3.load(tmp_path / "model", env)).load_replay_buffer(tmp_path / "replay")
    assert loaded.learn(40, reset_num_timesteps=False).replay_buffer.n_usable == 240
    obs = gym.make(CART, goal_conditioned=True).reset(seed=0)[0]
    assert model.value(obs) != model.value(obs | {"desired_goal": [0.3, 0]})


def test_a_stored_buffer_goes_on_with_its_open_episodes(tmp_path):
    def make():
        return quick("ReachAvoid", "DQN", Tape(), **HINDSIGHT, learning_starts=1000)

    make().learn(30).replay_buffer.store(tmp_path / "replay.npz")
    (model := make()).replay_buffer.restore(tmp_path / "replay.npz")
    obs = model.learn(30).replay_buffer.sample(2000).observations
    ahead = (obs["desired_goal"] - obs["achieved_goal"])[obs["desired_goal"] >= 0]
    assert set(ahead.tolist()) == {1, 2, 3, 4}


def test_the_set_point_carts_margin_is_flat_and_its_starts_can_stop():
    system = s3.envs.SetPointCart()
    states = system.start(np.random.default_rng(0).random((2000, 3)))
    assert system.true_value(states).min() >= 0.099
    assert np.mean(system.l(states) == -0.5) > 0.99
    env = gym.make(CART, goal_conditioned=True)
    env.reset(options={"state": [0.3, 0, 0.31]})
    assert env.step([0.0])[1:4] == (0.7, True, False)


def test_what_cannot_be_relabelled_is_refused():
    class Deaf(gym.Env):
        observation_space, action_space = Tape.observation_space, Tape.action_space

    class Lying(Tape):
        def compute_target_margin(self, achieved, desired):
            return -super().compute_target_margin(achieved, desired)

    class Single(Tape):
        def compute_target_margin(self, achieved, desired):
            return 1.0

    forgetful = s3.make_tensor_env(CART, 2, goal_conditioned=True, discrete=True, max_episode_steps=2)
    step = forgetful.step_tensor
    forgetful.step_tensor = lambda actions: (step(actions), setattr(forgetful, "final_obs", None))[0]
    for prefix, env, message in [
        ("Safety", Tape(), "Use ReachAvoid"),
        ("ReachAvoid", gym.make(CAR, discrete=True), "Dict observation"),
        ("ReachAvoid", Deaf(), "compute_target_margin"),
        ("ReachAvoid", Lying(), "same function"),
        ("ReachAvoid", Single(), "for each pair"),
        ("ReachAvoid", forgetful, "final_obs"),
        (
            "ReachAvoid",
            s3.TensorVecNormalize(reference("DQN", "tensor", env_id=CART, goal_conditioned=True)),
            "wrapper",
        ),
    ]:
        policy = "MlpPolicy" if "Dict" in message else "MultiInputPolicy"
        with pytest.raises(s3.ContractError, match=message):
            quick(prefix, "DQN", env, **HINDSIGHT | {"policy": policy}).learn(10)


@pytest.mark.parametrize("steps", [26, 30])
def test_a_full_buffer_is_restored_full(tmp_path, steps):
    def make():
        return quick("ReachAvoid", "DQN", Tape(), **HINDSIGHT, learning_starts=1000, buffer_size=13)

    (stored := make().learn(steps).replay_buffer).store(tmp_path / "replay.npz")
    (restored := make().replay_buffer).restore(tmp_path / "replay.npz")
    starts = [set(one.sample(2000).observations["achieved_goal"].flatten().tolist()) for one in (stored, restored)]
    assert (restored.size(), starts[1]) == (13, starts[0])
