"""Small envs with known answers, and shortcuts for building learners on them."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import DummyVecEnv

import safety_sb3 as s3
from safety_sb3._observations import map_parts

CART, CAR, PLANES = "safety_sb3/DoubleIntegrator-v0", "safety_sb3/Dubins-v0", "safety_sb3/Air3D-v0"
QUICK = {
    "PPO": {"n_steps": 16, "batch_size": 16, "n_epochs": 2},
    "A2C": {"n_steps": 8},
    "SAC": {"learning_starts": 16, "batch_size": 16, "buffer_size": 2000, "train_freq": 2},
    "DQN": {"learning_starts": 16, "batch_size": 16, "buffer_size": 2000, "train_freq": 2},
}


def quick(prefix, algorithm, env, policy="MlpPolicy", **kwargs):
    """A learner that starts updating within a few steps. It has one player unless `algorithm` ends in 2P."""
    name, settings = algorithm.removesuffix("2P"), {"seed": 0, "device": "cpu"}
    if name != algorithm:
        settings["ctrl_action_dim"] = 1
    cls = s3.get_learner(f"{prefix}{name}{1 if name == algorithm else 2}P")
    return cls(policy, env, **settings | QUICK[name] | kwargs)


def action_space(algorithm):
    return spaces.Discrete(2) if algorithm == "DQN" else spaces.Box(-1, 1, (2 if algorithm.endswith("2P") else 1,))


def reference(algorithm, kind, n=4, env_id=CAR, **kwargs):
    kwargs = {"discrete": algorithm == "DQN", "disturbance": 0.3 if algorithm.endswith("2P") else 0} | kwargs
    if kind == "tensor":
        return s3.make_tensor_env(env_id, n, **kwargs)
    return DummyVecEnv([lambda: gym.make(env_id, **kwargs)] * n)


def batch(kind, envs, **kwargs):
    return Tensorized(envs, **kwargs) if kind == "tensor" else DummyVecEnv([lambda env=env: env for env in envs])


def buffer_of(model):
    return model.replay_buffer if hasattr(model, "replay_buffer") else model.rollout_buffer


def same_weights(a, b):
    first, second = a.policy.state_dict(), b.policy.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


class Rows(KVWriter):
    """Collects what a model logs."""

    def __init__(self, model):
        self.rows = []
        model.set_logger(Logger(None, [self]))

    def write(self, key_values, key_excluded, step=0):
        self.rows.append(dict(key_values))

    def column(self, key):
        return [row[key] for row in self.rows if key in row]


class Graph(gym.Env):
    """States with one-hot observations. A negative action, or the discrete 0, takes the first of two edges."""

    def __init__(self, edges, g, l=None, *, actions, limit=20, stops=True, starts=None):
        self.edges, self.g, self.l, self.limit, self.stops = edges, g, l, limit, stops
        self.starts = np.flatnonzero(np.array(g) >= 0) if starts is None else starts
        self.observations = np.eye(len(g), dtype=np.float32)
        self.observation_space, self.action_space = spaces.Box(0, 1, (len(g),)), actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.t = self.starts[self.np_random.integers(len(self.starts))], 0
        return self.observations[self.state], {}

    def step(self, action):
        self.state, self.t = self.edges[self.state][int(np.ravel(action)[0] > 0)], self.t + 1
        g, info = self.g[self.state], {} if self.l is None else {"l_x": self.l[self.state]}
        return self.observations[self.state], g, self.stops and g < 0, self.t >= self.limit, info


class Script(gym.Env):
    """Plays fixed episodes in turn, whatever the action. It observes (episode, step).

    An episode is a list of `g` or `(g, l)`. It terminates if its last `g` is negative, and times out otherwise.
    """

    def __init__(self, *episodes, actions=None, executed=None):
        self.episodes, self.executed, self.episode, self.received = episodes, executed, -1, []
        self.observation_space = spaces.Box(-1e6, 1e6, (2,))
        self.action_space = actions or spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return np.array([self.episode, 0], np.float32), {}

    def step(self, action):
        self.received.append(np.array(action))
        steps = self.episodes[self.episode % len(self.episodes)]
        g, l = steps[self.t] if isinstance(steps[self.t], tuple) else (steps[self.t], None)
        self.t += 1
        last = self.t == len(steps)
        info = {key: value for key, value in {"l_x": l, "executed_action": self.executed}.items() if value is not None}
        return np.array([self.episode, self.t], np.float32), g, last and g < 0, last and not g < 0, info


class Noise(gym.Env):
    """Random observations and margins in any spaces. It keeps the actions that it gets."""

    def __init__(self, observations, actions):
        self.observation_space, self.action_space, self.received = observations, actions, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.received.append(np.array(action))
        self.t += 1
        g, l = self.np_random.uniform([-0.1, -1], [1, 0.2])
        return self.observation_space.sample(), g, g < 0, self.t >= 5, {"l_x": l}


class Duel(gym.Env):
    """One move, in boxes far from the unit one: `g = payoff(x, control, disturbance)`. It keeps what it saw."""

    ctrl_action_dim = 1

    def __init__(self, payoff=lambda x, u, d: u - 6 - 100 * d + x, low=(2, -0.01), high=(10, 0.03)):
        self.payoff, self.received, self.starts = payoff, [], []
        self.observation_space = spaces.Box(-1, 1, (1,))
        self.action_space = spaces.Box(np.float32(low), np.float32(high))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.x, {}

    def step(self, action):
        self.received.append(np.array(action))
        self.starts.append(self.x[0])
        return self.x, float(self.payoff(self.x[0], *action)), True, False, {"l_x": 10.0}


class Tensorized(s3.TensorVecEnv):
    """Gymnasium envs as a tensor env. With `overwrite`, it reuses one set of tensors and scribbles on the actions."""

    def __init__(self, envs, overwrite=False, gives_final_obs=True):
        super().__init__(len(envs), envs[0].observation_space, envs[0].action_space, "cpu")
        self.envs, self.overwrite, self.gives_final_obs = envs, overwrite, gives_final_obs
        self.kept, self.seeds = {}, [None] * len(envs)

    def seed(self, seed=None):
        self.seeds = [seed + i for i in range(self.num_envs)]

    def _stack(self, name, rows):
        fresh = map_parts(lambda *parts: torch.as_tensor(np.array(parts)), *rows)
        if not self.overwrite:
            return fresh
        return map_parts(torch.Tensor.copy_, self.kept.setdefault(name, fresh), fresh)

    def reset(self):
        rows = [env.reset(seed=seed)[0] for env, seed in zip(self.envs, self.seeds, strict=True)]
        self.seeds = [None] * self.num_envs
        return self._stack("obs", rows)

    def _restart(self, final, dones):
        rows = zip(self.envs, dones, final, strict=True)
        return self._stack("obs", [env.reset()[0] if done else row for env, done, row in rows])

    def step_tensor(self, actions):
        results = [env.step(map_parts(lambda a, i=i: a[i].numpy().copy(), actions)) for i, env in enumerate(self.envs)]
        final, g, terminated, truncated, infos = zip(*results, strict=True)
        dones, timeouts = np.logical_or(terminated, truncated), np.array(truncated) & ~np.array(terminated)
        if self.overwrite:
            map_parts(lambda part: part.fill_(1), actions)
        if self.gives_final_obs:
            self.final_obs = self._stack("final", final)
        if "executed_action" in infos[0]:
            self.executed_action = self._stack("executed", [info["executed_action"] for info in infos])
        l_x = self._stack("l", [float(info["l_x"]) for info in infos]) if "l_x" in infos[0] else None
        g = self._stack("g", [float(x) for x in g])
        return self._restart(final, dones), g, self._stack("dones", dones), self._stack("timeouts", timeouts), l_x


class Resettable(Tensorized):
    """`Tensorized` with the optional `reset_where`, through which it makes its own resets."""

    def reset(self):
        self.obs = super().reset()
        return self.obs

    def reset_where(self, envs):
        rows = [map_parts(lambda part, i=i: part[i].numpy().copy(), self.obs) for i in range(self.num_envs)]
        self.obs = self._stack(
            "obs", [e.reset()[0] if m else row for e, m, row in zip(self.envs, envs, rows, strict=True)]
        )
        return self.obs

    def _restart(self, final, dones):
        self.obs = self._stack("obs", final)
        return self.reset_where(torch.as_tensor(dones))


def random_graph(rng, n):
    """Edges and margins with about a quarter of the states failed and a fifth in the target."""
    g = np.where(rng.random(n) < 0.25, -1, 1) * rng.uniform(0.2, 1, n)
    l = np.where(rng.random(n) < 0.2, 1, -1) * rng.uniform(0.2, 1, n)
    return rng.integers(n, size=(n, 2)), g, l


def winning_states(edges, g, l=None):
    """By search alone: the states with a path, over unfailed states, into the target or (without one) into a cycle."""

    def reachable(start):
        seen, frontier = set(), [start]
        while frontier:
            new = {int(state) for state in edges[frontier.pop()] if g[state] >= 0} - seen
            seen |= new
            frontier += new
        return seen

    goals = {s for s in range(len(g)) if (s in reachable(s) if l is None else l[s] >= 0)}
    return np.array([bool(reachable(s) & goals) for s in range(len(g))])
