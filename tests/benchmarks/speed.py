"""Throughput on equal work, beside stock SB3, the fastest peers, and the matrix products alone."""

import contextlib
import io
import os
import statistics
import time
from unittest import mock

import numpy as np
import stable_baselines3 as sb3
import torch

import safety_sb3 as s3
from tests.benchmarks.models import train
from tests.benchmarks.problems import PROBLEMS
from tests.benchmarks.table import Table
from tests.toys import CART

BATCH = 256
WORK = {
    "SAC": ({"train_freq": 1, "gradient_steps": 8, "learning_starts": 256}, 16 * 15, 15 * 8),
    "PPO": ({"n_steps": 128, "n_epochs": 10}, 16 * 128 * 2, 2 * 80),
}
"""The settings, and a round's env steps and updates."""


def medians(contenders, rounds=5):
    """Each one's CPU seconds, in alternating rounds after one to warm up and compile."""
    seconds = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            start = time.process_time()
            run()
            seconds[name].append(time.process_time() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def uncompiled(run):
    return mock.patch.dict(os.environ, SAFETY_SB3_COMPILE="0")(run)


def products(algorithm, width, updates):
    """The hidden-to-hidden products of the updates. A network takes one forwards, and one or two backwards."""
    # SAC: actor and twins for the target, twins to train, and actor and twins for the actor's loss.
    count = {"SAC": 3 + 2 * 3 + 3 + 2 * 2, "PPO": 2 * 3}[algorithm]
    x, weight, out = torch.randn(BATCH, width), torch.randn(width, width), torch.empty(BATCH, width)
    for _ in range(count * updates):
        torch.mm(x, weight, out=out)


def throughput(algorithm, width, seed):
    # JAX sizes its thread pool by the cores that it may use.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[os.getpid() % len(cores)]])
    import sbx

    settings, steps, updates = WORK[algorithm]

    def learning(cls, extra=None, **policy):
        env, policy = s3.make_tensor_env(CART, 16).as_numpy(), {"net_arch": [width] * 2, **policy}
        model = cls("MlpPolicy", env, batch_size=BATCH, policy_kwargs=policy, seed=seed, **settings, **extra or {})
        # Our first 200 updates are never compiled.
        model.learn(16 * (45 if cls is ours else 20))
        return lambda: model.learn(steps, reset_num_timesteps=False)

    ours, every_step = s3.get_learner(f"Safety{algorithm}1P"), {"ctrl_update_period": 1} if algorithm == "SAC" else {}
    seconds = medians(
        {
            "SB3": learning(getattr(sb3, algorithm)),
            "ours": learning(ours, every_step, optimizer_class=s3.Soap),
            "ours with Adam": learning(ours, every_step),
            "ours without numba": uncompiled(learning(ours, every_step, optimizer_class=s3.Soap)),
            "SBX": learning(getattr(sbx, algorithm)),
            "products alone": lambda: products(algorithm, width, updates),
        },
        # The fastest take a tenth of a second a round, and differ by less than one round's noise.
        rounds=25 if width == 64 else 5,
    )
    stock = seconds.pop("SB3")
    return {"SB3, ms an update": (1000 * stock / updates, ".1f")} | {k: (stock / s, ".1f") for k, s in seconds.items()}


def tensor_ppo(envs, width, n_steps, seed):
    settings = {"n_steps": n_steps, "batch_size": envs * n_steps // 4, "n_epochs": 5, "seed": seed}
    policy = {"net_arch": [width] * 3, "activation_fn": torch.nn.ELU, "optimizer_class": s3.Soap}
    model = s3.SafetyPPO1P("MlpPolicy", s3.make_tensor_env(CART, envs), policy_kwargs=policy, **settings)
    return lambda: model.learn(envs * n_steps, reset_num_timesteps=False)


def rsl_rl_ppo(envs, width, n_steps):
    from rsl_rl.runners import OnPolicyRunner
    from tensordict import TensorDict

    class Env:
        num_envs, num_actions, max_episode_length, device, cfg = envs, 1, 200, "cpu", None
        inner = s3.make_tensor_env(CART, envs)
        obs = inner.reset()

        def get_observations(self):
            return TensorDict({"policy": self.obs}, batch_size=[envs])

        def step(self, actions):
            self.obs, g, dones, timeouts, _ = self.inner.step_tensor(actions)
            return self.get_observations(), g, dones, {"time_outs": timeouts}

    network = {"class_name": "MLPModel", "hidden_dims": [width] * 3, "activation": "elu", "obs_normalization": True}
    config = {
        "num_steps_per_env": n_steps,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {"class_name": "PPO", "num_learning_epochs": 5, "num_mini_batches": 4},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(network),
    }
    runner = OnPolicyRunner(Env(), config)
    return lambda: runner.learn(1)


def beside_rsl_rl(envs, width, seed):
    with contextlib.redirect_stdout(io.StringIO()):
        seconds = medians({"ours": tensor_ppo(envs, width, 24, seed), "rsl": rsl_rl_ppo(envs, width, 24)}, rounds=3)
    return {
        "µs a sample, ours": (1e6 * seconds["ours"] / (24 * envs), ".1f"),
        "rsl-rl-lib": (1e6 * seconds["rsl"] / (24 * envs), ".1f"),
        "speed-up": (seconds["rsl"] / seconds["ours"], ".2f"),
    }


def scaling(algorithm, seed):
    def learning(envs):
        model = s3.get_learner(f"Safety{algorithm}1P")("MlpPolicy", s3.make_tensor_env(CART, envs), seed=seed)
        model.learn(4 * envs)
        return lambda: model.learn(samples, reset_num_timesteps=False)

    samples = {"PPO": 65_536, "SAC": 16_384}[algorithm]
    seconds = medians({envs: learning(envs) for envs in (1024, 4096, 16_384)}, rounds=3)
    return {f"{envs:,} envs": (1e6 * total / samples, ".1f") for envs, total in seconds.items()}


def cost(problem, algorithm, seed):
    """The unit is measured before and after the run, since the machine's speed drifts."""
    env = s3.make_tensor_env(CART, 16).as_numpy()
    stock = sb3.SAC("MlpPolicy", env, seed=seed, **WORK["SAC"][0]).learn(16 * 20)

    def unit():
        start = time.process_time()
        stock.learn(16 * 15, reset_num_timesteps=False)
        return (time.process_time() - start) * 5000 / (15 * 8)

    before, (model, seconds), after = unit(), train(problem, algorithm, seed), unit()
    return {
        "CPU seconds": (seconds, ".0f"),
        "cost": (2 * seconds / (before + after), ".2f"),
        "wrong sign %": (PROBLEMS[problem].wrong_sign(model), ".1f"),
    }


def filter_step(seed):
    """How long a model has trained does not change the size of its networks, so this one is made quickly."""
    model, rows = s3.SafetySAC1P("MlpPolicy", s3.make_tensor_env(CART, 64), seed=seed).learn(6000), []
    obs, proposal, calls = np.float32([0.2, 0.3]), np.float32([1]), 200
    for kind in ("learned", "refined"):
        if kind == "refined":
            s3.refine(model, s3.make_tensor_env(CART, 512), seed=seed, effort=0.1)
            assert model.refinement.is_kept
        for cls in (s3.ValueFilter, s3.BarrierFilter):
            shields = {name: cls(model, 0.05) for name in ("ms a step", "in torch alone")}
            # A filter compiles only for the size of its first batch.
            shields["in torch alone"]([obs] * 2, [proposal] * 2)
            runs = {name: lambda f=f: [f(obs, proposal) for _ in range(calls)] for name, f in shields.items()}
            ours, plain = (seconds := medians(runs)).values()
            figures = {name: (1000 * total / calls, ".2f") for name, total in seconds.items()}
            rows.append(({"model": kind, "filter": cls.__name__}, figures | {"speed-up": (plain / ours, ".1f")}))
    return rows


TABLES = {
    "throughput": Table(
        throughput, [{"algorithm": a, "width": w} for a, w in (("SAC", 64), ("SAC", 256), ("PPO", 64))], (0,)
    ),
    "rsl-rl": Table(beside_rsl_rl, [{"envs": 4096, "width": 64}], (0,)),
    "cost": Table(cost, [{"problem": p, "algorithm": a} for p in ("cart", "Dubins") for a in ("SAC", "PPO")], (0,)),
    "filter-step": Table(filter_step, [{}], (0,)),
    "scaling": Table(scaling, [{"algorithm": "PPO"}, {"algorithm": "SAC"}], (0,)),
}
