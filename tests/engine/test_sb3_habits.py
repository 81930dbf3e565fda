"""What programs written for SB3 do as a matter of course."""

import random
import zipfile
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecMonitor

import safety_sb3 as s3
from safety_sb3.files.archive import MANIFEST
from safety_sb3.stepping.final_steps import keeping_final_steps
from tests.toys import CART, Duel, Noise, Script, Tensorized, batch, quick, reference, same_weights

BOX = spaces.Box(-1, 1, (2,))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.zip"


@pytest.fixture(params=["without pickle", "as in SB3"])
def load(request):
    return lambda cls, *args: (s3.load if request.param == "without pickle" else cls.load)(*args)


def test_a_game_that_was_split_by_an_argument_goes_on(duo, load, path):
    (model := quick("Safety", duo, Noise(BOX, BOX))).save(path)
    assert load(type(model), path, Noise(BOX, BOX)).learn(32).ctrl_action_dim == 1


class Reusing(gym.Wrapper):
    """Returns the same array and the same info each time."""

    def __init__(self, env):
        super().__init__(env)
        self.obs, self.info = np.zeros(2, np.float32), {}

    def reset(self, **kwargs):
        self.obs[:] = self.env.reset(**kwargs)[0]
        self.info.clear()
        return self.obs, {}

    def step(self, action):
        self.obs[:], *rest, info = self.env.step(action)
        self.info |= info
        return self.obs, *rest, self.info


BATCHES = {
    "alone": lambda make: make(),
    "DummyVecEnv": lambda make: VecFrameStack(batch("numpy", [make(), make()]), 2),
    "SubprocVecEnv": lambda make: VecFrameStack(SubprocVecEnv([make, make], "fork"), 2),
    "AsyncVectorEnv": lambda make: gym.vector.AsyncVectorEnv([make, make]),
    "same step": lambda make: gym.vector.SyncVectorEnv([make], autoreset_mode=gym.vector.AutoresetMode.SAME_STEP),
}


@pytest.mark.parametrize("form", BATCHES)
def test_an_env_that_reuses_its_array_gives_the_same_model(form):
    makers = (lambda: Noise(BOX, BOX), lambda: Reusing(Noise(BOX, BOX)))
    models = [quick("ReachAvoid", "PPO", BATCHES[form](make)).learn(32) for make in makers]
    for model in models:
        model.env.close()
    assert same_weights(*models)


def test_workers_give_what_sb3_gives_for_an_env_that_returns_copies():
    def make(n):
        return Script([(1.0, 0.1)] * n + [(-1.0, 0.2)], [(2.0, 0.3)] * 3)

    stock = batch("numpy", [make(1), make(2)])
    workers = SubprocVecEnv([lambda n=n: Reusing(make(n)) for n in (1, 2)], "fork")
    step = keeping_final_steps(workers)
    np.testing.assert_equal(workers.reset(), stock.reset())
    for _ in range(12):
        np.testing.assert_equal(step(np.zeros((2, 1))), stock.step(np.zeros((2, 1))))
    workers.close()


class Marking(gym.Wrapper):
    """Every start is the same. With `reuses`, that part of the observation or the info is always the same object."""

    def __init__(self, reuses):
        super().__init__(Noise(BOX, BOX))
        self.observation_space, self.reuses = spaces.Dict(x=BOX, y=BOX, constant=BOX), reuses
        self.x, self.info = np.zeros(2, np.float32), {}

    def given(self, obs, l):
        self.x[:], self.info["l_x"] = obs, l
        obs = {"x": self.x if self.reuses == "x" else self.x.copy(), "y": self.x.copy(), "constant": BOX.high}
        return obs, self.info if self.reuses == "l_x" else dict(self.info)

    def reset(self, **kwargs):
        self.env.reset(**kwargs)
        return self.given(0, 1.0)

    def step(self, action):
        obs, *rest, info = self.env.step(action)
        obs, info = self.given(obs, info["l_x"])
        return obs, *rest, info


@pytest.mark.parametrize("reuses", ["x", "l_x"])
def test_workers_that_cannot_send_the_last_step_before_the_reset_are_refused(reuses):
    def learn(part, mode):
        with closing(gym.vector.AsyncVectorEnv([lambda: Marking(part)], autoreset_mode=mode)) as env:
            return quick("ReachAvoid", "PPO", env, "MultiInputPolicy").learn(16)

    modes = gym.vector.AutoresetMode
    with pytest.raises(s3.ContractError, match=f"last {reuses} jumped.*NEXT_STEP"):
        learn(reuses, modes.SAME_STEP)
    assert same_weights(learn(reuses, modes.NEXT_STEP), learn(None, modes.SAME_STEP))


def test_envs_may_share_one_info():
    envs = [Reusing(Script([(1.0, l)] * 3)) for l in (-0.5, 0.5)]
    envs[1].info = envs[0].info
    (env := batch("numpy", envs)).reset()
    assert [info["l_x"] for info in keeping_final_steps(env)(np.zeros((2, 1)))[3]] == [-0.5, 0.5]


def test_inference_mode_leaves_nothing_unusable_behind(load, path):
    model = quick("Safety", "PPO", env := Tensorized([Script([1.0, 1.0])], overwrite=True))
    with torch.inference_mode():
        s3.evaluate(model, env, 2)
    model.learn(16).save(path)
    cart = s3.make_tensor_env(CART, 256)
    with torch.inference_mode():
        loaded = load(type(model), path, env)
        certificate = s3.certify(loaded, cart, 0.3, seed=0, horizon=1, nominal="random")
        s3.ValueFilter(loaded, certificate=certificate)(np.zeros(2), [0.0])
    assert not same_weights(loaded.learn(16), model)


def test_an_env_that_lives_in_inference_mode_is_evaluated_there():
    model = quick("Safety", "PPO", Script([1.0]))
    with torch.inference_mode():
        env = Tensorized([Script([1.0])], overwrite=True)
        env.reset(), env.step_tensor(torch.zeros(1, 1))
        assert s3.evaluate(model, env, 2).safe_rate == 1


def test_a_seeded_model_goes_on_repeatably_with_new_episodes_and_loading_seeds_nothing(load, path):
    (model := quick("Safety", "PPO2P", first := Duel()).learn(16)).save(path)
    continued = []
    for seed in (1, 2):
        np.random.seed(seed), random.seed(seed)
        loaded = load(type(model), path, env := Duel())
        assert (np.random.random(), random.random()) == (
            np.random.RandomState(seed).random(),
            random.Random(seed).random(),
        )
        continued.append(loaded.learn(16, reset_num_timesteps=False))
        assert not set(env.starts) & set(first.starts)
    assert same_weights(*continued)
    (own := load(type(model), path, env := Duel())).set_random_seed(0)
    own.learn(16)
    assert env.starts == first.starts


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Noise(BOX, spaces.MultiDiscrete([[2, 3], [3, 2]])), "several axes"),
        (Noise(spaces.MultiDiscrete([[2, 3], [3, 2]]), BOX), "FlattenObservation"),
        (Tensorized([Noise(spaces.Tuple([BOX, BOX]), BOX)]), "cannot observe Tuple"),
        (VecMonitor(VecFrameStack(reference("PPO", "tensor"), 2)), r"VecFrameStack wraps.*as_numpy\(\)"),
    ],
)
def test_what_no_network_takes_is_refused_by_check_env_and_learners_alike(env, message):
    for use in (s3.check_env, lambda env: quick("Safety", "PPO", env)):
        with pytest.raises(s3.ContractError, match=message):
            use(env)


class WithoutOptions(gym.Wrapper):
    def reset(self, seed=None):
        return self.env.reset(seed=seed)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: env,
        lambda env: s3.repeat_actions(s3.incremental_actions(env, 0.1), 2),
        lambda env: s3.with_starts(s3.with_margins(env, lambda obs: 1 - abs(obs[0])), [[0.0, 0.0]]),
        lambda env: s3.with_filter(env, s3.ValueFilter(quick("Safety", "PPO", CART), 0)),
    ],
)
def test_a_reset_need_not_take_options(wrap):
    assert quick("Safety", "PPO", wrap(WithoutOptions(gym.make(CART)))).learn(16).num_timesteps == 16


def test_fixed_starts_say_that_they_need_options():
    with pytest.raises(s3.ContractError, match="Add that keyword"):
        s3.evaluate_starts(quick("Safety", "PPO", CART), lambda: WithoutOptions(gym.make(CART)), [[0.0, 0.0]])


def test_load_takes_the_policy_kwargs_that_the_constructor_got(path):
    (model := quick("Safety", "PPO", CART, policy_kwargs=(given := {"net_arch": [8]}))).learn(64).save(path)
    for keywords in ({"policy_kwargs": given}, {"custom_objects": {"policy_kwargs": given}}):
        assert s3.SafetyPPO1P.load(path, **keywords).value([0.5, 0.5]) == model.value([0.5, 0.5])
    with pytest.raises(s3.ContractError, match="Leave it out"):
        s3.SafetyPPO1P.load(path, policy_kwargs={"net_arch": [9]})


@pytest.mark.parametrize("saved", [True, False])
def test_load_switches_the_league_off_or_on(path, saved):
    (model := quick("Safety", "PPO2P", Duel(), use_leaderboard=saved).learn(16)).save(path)
    loaded = s3.SafetyPPO2P.load(path, Duel(), custom_objects={"use_leaderboard": not saved})
    assert same_weights(loaded, model)
    assert (loaded.learn(16).leaderboard is None) == saved


def test_soap_starts_afresh_from_another_optimisers_state():
    other = quick("Safety", "PPO", CART, policy_kwargs={"optimizer_class": torch.optim.RMSprop}).learn(16)
    model = quick("Safety", "PPO", CART)
    with pytest.warns(UserWarning, match="starts afresh"):
        model.policy.optimizer.load_state_dict(other.policy.optimizer.state_dict())
    assert same_weights(model.learn(16), quick("Safety", "PPO", CART).learn(16))


def test_the_episode_buffer_fills_on_a_tensor_env():
    model = quick("Safety", "PPO", Tensorized([Script([1.0, 2.0], [0.5])]), stats_window_size=3).learn(16)
    assert [(info["r"], info["l"]) for info in model.ep_info_buffer] == [(0.5, 1), (3, 2), (0.5, 1)]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ('{"array": [0], "dtype": "f4", "shape": [' + "9, " * 40 + "9]}", "axes as 41"),
        ("9" * 4000, "digits as 4,000"),
        ('"' + "x" * 5000 + '"', "length as 5,000"),
        ("[" + "[]," * 2**20 + "0]", "lists and mappings"),
        ("[" + "0," * 2**23 + "0]", "manifest's values"),
    ],
    ids=["axes", "digits", "text", "lists", "values"],
)
def test_a_manifest_that_would_take_long_is_refused(path, value, message):
    quick("Safety", "PPO", CART).save(path)
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(path.with_stem("other"), "w") as target:
        target.writestr(MANIFEST, source.read(MANIFEST).decode().replace('"seed": 0', f'"seed": {value}'))
    with pytest.raises(s3.ContractError, match=message):
        s3.load(path.with_stem("other"))


def test_a_replaced_file_keeps_its_permissions_and_survives_a_failed_write(path):
    path.write_bytes(b"old")
    path.chmod(0o600)
    with pytest.raises(ZeroDivisionError), s3.write_atomically(path) as file:
        file.write(b"half" * (1 // 0))
    assert (path.read_bytes(), list(path.parent.iterdir())) == (b"old", [path])
    with s3.write_atomically(path) as file:
        file.write(b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)
