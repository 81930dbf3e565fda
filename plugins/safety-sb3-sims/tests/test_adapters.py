import os

import gymnasium as gym
import pytest
import torch
from stock_tasks import TASKS, maniskill, mjlab, needs, playground, vmas

import safety_sb3 as s3
import safety_sb3_sims as sims
from safety_sb3.testing import check_adapter

RUNNABLE = [name for name in TASKS if name != "isaac interface"]


@pytest.mark.parametrize("name", TASKS)
def test_it_conforms(name):
    task = TASKS[name]
    check_adapter(task.env(8), task.margin, 25 * task.limit if task.most_envs == 1 else 8 * task.limit)


@pytest.mark.parametrize("name", RUNNABLE)
def test_a_bare_simulator_is_told_its_adapter(name):
    bare = TASKS[name].bare(2)
    for use in (
        lambda: s3.SafetyPPO1P("MlpPolicy", bare),
        lambda: s3.with_margins(bare, abs),
        lambda: s3.check_env(bare),
    ):
        with pytest.raises(s3.ContractError, match=f"from_{name}"):
            use()
    with pytest.raises(s3.ContractError, match="Pass what vmas" if name != "vmas" else "manager-based"):
        (sims.from_vmas if name != "vmas" else sims.from_isaac_lab)(bare, abs)


@pytest.mark.skipif(not os.environ.get("SAFETY_SB3_ALL_SIMS"), reason="trains for minutes: make test-sims")
@pytest.mark.parametrize("name", RUNNABLE)
def test_a_stock_task_is_learned_refined_and_certified(name):
    task, groups = TASKS[name], {"groups": "actor"} if name == "mjlab" else {}
    env = task.env(64, max_episode_steps=4 * task.limit, **groups)
    model = s3.SafetySAC1P("MlpPolicy", env, seed=0).learn(4000 if env.num_envs == 1 else 40_000)
    steps = max(8000, 112 * task.limit) if env.num_envs == 1 else max(100_000, 36 * env.num_envs * task.limit)
    s3.refine(model, env, steps=steps, effort=0.3, seed=0)
    certificate = s3.certify(model, env, 0.1, 0.99, 0, n_episodes=150)
    at_random = s3.evaluate(lambda obs: [env.action_space.sample() for _ in obs], env, 64, 1).safe_rate
    print(f"\n{name}: random actions keep {at_random:.0%} of the starts, and {certificate.coverage:.0%} are certified")
    assert certificate.coverage > at_random + 0.1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_episode_steps": 101}, "after 100 steps"),
        ({"max_episode_steps": 0}, "whole number"),
        ({"action_bound": [1, 2]}, "positive number"),
        ({"action_bound": -1}, "positive number"),
        ({"groups": "policy"}, "no groups"),
        ({"of": "env"}, "'simulator'"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(s3.ContractError, match=message):
        sims.from_vmas(vmas(2), lambda obs: obs[:, 0], **settings)


def test_the_target_the_reward_and_the_bound_of_a_vmas_task():
    def first(env):
        return env.agents[0].state.pos[:, 0]

    env = sims.from_vmas(bare := vmas(4), lambda env: 5 + first(env), first, of="simulator", action_bound=0.5)
    assert env.action_space.high.tolist() == [0.5] * 4
    env.reset()
    obs, g, _, _, l_x = env.step_tensor(torch.full((4, 4), 0.5))
    torch.testing.assert_close((g, l_x), (5 + obs[:, 0], obs[:, 0]))
    assert (bare.agents[1].state.vel > 0).all()
    assert not torch.equal(env.task_reward, g)
    with pytest.raises(s3.ContractError, match="no time limit"):
        sims.from_vmas(needs("vmas").make_env("navigation", 2), first)


def test_mjlabs_groups_bounds_and_nans():
    bare = mjlab(4)
    with pytest.raises(s3.ContractError, match="action_bound"):
        sims.from_mjlab(bare, abs)
    env = TASKS["mjlab"].adapt(bare, 4)
    model = s3.SafetyPPO1P("MultiInputPolicy", env, critic_only=["critic"], n_steps=8).learn(64)
    assert model.predict({"actor": env.reset()["actor"]})[0].shape == (4, 1)
    # As a reward, mjlab would turn this into 0, which is safe.
    broken = sims.from_mjlab(bare, lambda obs: obs[:, 0] * torch.nan, action_bound=1, groups="actor")
    with pytest.raises(s3.ContractError, match="nan"):
        s3.check_env(broken)


def test_mjlabs_go1_runs_but_is_not_certified_while_its_copies_keep_their_draws():
    bare = mjlab(2, "Mjlab-Velocity-Flat-Unitree-Go1")
    env = sims.from_mjlab(
        bare, lambda sim: sim.scene["robot"].data.root_link_pos_w[:, 2] - 0.1, of="simulator", action_bound=1
    )
    assert "startup events" in env.lasting_draws
    env.reset()
    assert env.step_tensor(torch.zeros(2, 12))[1].min() > 0.1


def test_envpools_dict_observations_and_discrete_actions():
    make = needs("envpool").make_gymnasium
    env = sims.from_envpool(
        make("CartpoleBalance-v1", num_envs=4), lambda obs: obs["position"][:, 1] - 0.995, max_episode_steps=40
    )
    check_adapter(env, lambda obs: obs["position"][:, 1] - 0.995, 400)
    env = sims.from_envpool(make("CartPole-v1", num_envs=4), lambda obs: 0.2 - obs[:, 2].abs(), max_episode_steps=18)
    check_adapter(env, lambda obs: 0.2 - obs[:, 2].abs())
    with pytest.raises(s3.ContractError, match="batch_size"):
        sims.from_envpool(make("CartPole-v1", num_envs=4, batch_size=2), abs)


def test_braxs_own_resets_are_refused_and_its_arrays_are_not_copied():
    needs("brax")
    import jax
    from brax import envs

    from safety_sb3_sims.adapter import as_tensor

    with pytest.raises(s3.ContractError, match="AutoResetWrapper"):
        sims.from_brax(envs.create("inverted_pendulum"), 2, abs, max_episode_steps=5)
    array = jax.numpy.arange(64.0)
    assert as_tensor(array).data_ptr() == array.unsafe_buffer_pointer()


def test_playgrounds_action_repeat_is_played_as_in_its_own_training_and_hides_no_failure():
    bare, push = playground(2, action_repeat=4, episode_length=12), torch.full((2, 1), 0.5)
    import jax
    from mujoco_playground import wrapper

    env = sims.from_playground(bare, 2, lambda state: abs(state.data.time - 0.02) + 1, of="simulator")
    env.reset()
    theirs = wrapper.wrap_for_brax_training(bare, episode_length=12, action_repeat=4)
    state = jax.jit(theirs.reset)(jax.random.split(jax.random.PRNGKey(0), 2))
    state, step, margins = state.replace(data=env.simulator.data), jax.jit(theirs.step), []
    for is_last in (False, False, True):
        (obs, g, dones, timeouts, _), state = env.step_tensor(push), step(state, push.numpy())
        assert dones.tolist() == timeouts.tolist() == state.done.tolist() == [is_last] * 2
        assert env.task_reward.tolist() == pytest.approx(state.reward.tolist(), abs=1e-4)
        assert is_last or obs.flatten().tolist() == pytest.approx(state.obs.flatten().tolist(), abs=1e-4)
        margins.append(float(g[0]))
    assert margins == pytest.approx([1, 1.03, 1.07], abs=1e-5)


@pytest.mark.parametrize(("ignores", "length"), [(False, 2), (True, 5)])
def test_maniskills_ignore_terminations(ignores, length):
    bare = maniskill(1)
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    bare.unwrapped.evaluate = lambda: {"success": bare.unwrapped.elapsed_steps >= 2}
    vector = ManiSkillVectorEnv(bare, ignore_terminations=ignores)
    (env := sims.from_maniskill(vector, lambda obs: 9 - obs[:, 0], max_episode_steps=5)).reset()
    ends = [[bool(flag) for flag in env.step_tensor(torch.zeros(1, 1))[2:4]] for _ in range(length)]
    assert ends == [[False, False]] * (length - 1) + [[True, ignores]]


def test_maniskills_wrappers_that_reset_or_take_batches_apart_are_refused():
    bare = maniskill(1)
    from mani_skill.utils.wrappers import CPUGymWrapper
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    with pytest.raises(s3.ContractError, match="no wrapper around that"):
        sims.from_maniskill(gym.vector.VectorWrapper(ManiSkillVectorEnv(bare)), abs)
    with pytest.raises(s3.ContractError, match="takes its batches apart"):
        sims.from_maniskill(CPUGymWrapper(bare), abs)
    bare.unwrapped.num_envs, bare.unwrapped.reconfiguration_freq = 2, 1
    with pytest.raises(s3.ContractError, match="reconfiguration_freq=0"):
        sims.from_maniskill(bare, abs)
