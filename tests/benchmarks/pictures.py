"""The pictures of the tasks' pages, from the runs of seed 0."""

import os

import gymnasium as gym
import numpy as np
import onnxruntime
from matplotlib.figure import Figure

import safety_sb3 as s3
from tests.benchmarks import budgets, protecting, quadrotor, rough, shipped
from tests.benchmarks.tasks import crane_sweep, trained


def play(env, act, steps, keep, **reset):
    """`keep(env)` at the start and after each step, until the episode ends."""
    obs, done = env.reset(**reset)[0], False
    kept = [keep(env)]
    while not done and len(kept) <= steps:
        obs, _, done, _, _ = env.step(act(obs))
        kept.append(keep(env))
    return kept


def controller(model):
    return lambda obs: model.predict(obs, deterministic=True)[0]


def state(env):
    return env.unwrapped.state


def bicycle():
    run, figure = trained("bicycle", 0), Figure(figsize=(10, 6.6), layout="constrained")
    env, system, act = run.make_env(), s3.envs.Bicycle5D(), controller(run.model())
    for seed, ax in enumerate(figure.subplots(2, 3).flat):
        path = np.array(play(env, act, 200, state, seed=seed))
        path = path[: np.append(system.l(path) >= 0, True).argmax() + 1]
        system.draw(path[0], ax)
        ax.plot(*path[:, :2].T, color="black", linewidth=1.2)
        x, y = (path[:, :2].min(0) + path[:, :2].max(0)) / 2
        ax.set(xlim=(x - 2.6, x + 2.6), ylim=(y - 2.6, y + 2.6))
    return figure


def compare():
    return s3.plot_runs([trained(recipe, seed) for recipe in ("bicycle", "bicycle-2p") for seed in range(3)])


def strips(rows, size):
    """Rows of titled frames."""
    figure = Figure(figsize=size, layout="constrained")
    for axes, frames in zip(figure.subplots(len(rows), len(rows[0]), squeeze=False), rows, strict=True):
        for ax, (title, frame) in zip(axes, frames, strict=True):
            ax.imshow(frame)
            ax.set_title(title, fontsize=10)
            ax.axis("off")
    return figure


def robot(recipe):
    os.environ.setdefault("MUJOCO_GL", "egl")
    run, rows = trained(recipe, 0), []
    graph = onnxruntime.InferenceSession(run.path / "filter.onnx")
    shield = s3.ValueFilter(run.model(), float(graph.get_modelmeta().custom_metadata_map["threshold"]))
    env = run.make_env(render_mode="rgb_array", spread=0, width=240, height=240)
    env.action_space.seed(0)
    for name, guard in (("alone", lambda _, action: (action,)), ("filtered", shield)):
        states = play(
            env,
            lambda obs, guard=guard: guard(obs, env.action_space.sample())[0],
            1000,
            lambda env: env.unwrapped.state_vector(),
            seed=0,
        )
        rows.append([])
        for step in np.linspace(0, len(states) - 1, 5).round().astype(int):
            env.unwrapped.set_state(*np.split(states[step], 2))
            rows[-1].append((f"{name}, step {step}", env.render()))
    env.close()
    return strips(rows, (9, 4.1))


def crane():
    run, figure = trained("crane", 0), Figure(figsize=(10, 4), layout="constrained")
    axes, env = figure.subplot_mosaic("ABB;ACC"), run.make_env()
    system = env.unwrapped.system
    for label, act in (("left alone", lambda _: [0.0]), ("controlled", controller(run.model()))):
        path = np.array(play(env, act, 60, state, options={"load_speed": 1.0}))
        axes["B"].plot(np.degrees(system.amplitude(path)), label=label)
        axes["C"].plot(path[:, 0])
    system.draw(path[2], axes["A"])
    axes["B"].axhspan(0, 1, color="#1a9850", alpha=0.2, label="target")
    axes["C"].axhspan(-0.1, 0.1, color="#1a9850", alpha=0.2)
    axes["B"].set(ylabel="swing amplitude (°)")
    axes["B"].legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    axes["C"].set(xlabel="time (s)", ylabel="trolley (m)")
    return figure


def klotski():
    model, env = trained("klotski", 0).model(), gym.make("safety_sb3/Klotski-v0", render_mode="rgb_array")

    def act(obs):
        return model.predict(obs, deterministic=True, action_masks=env.unwrapped.action_masks())[0]

    frames = play(env, act, 300, lambda env: env.render(), options={"start": "classic"})
    return strips(
        [[(f"step {i}", frames[i]) for i in np.linspace(0, len(frames) - 1, 6).round().astype(int)]], (9, 2.2)
    )


def limits():
    walls = {"left wall": lambda obs: 1 + obs[..., 0], "right wall": lambda obs: 1 - obs[..., 0]}
    env = s3.make_tensor_env("safety_sb3/DoubleIntegrator-v0", 64)
    env = s3.with_margins(env, walls | {"speed": lambda obs: 2.5 - abs(obs[..., 1])})
    model = s3.SafetySAC1P("MlpPolicy", env, seed=0).learn(300_000)
    return s3.plot_value(model, [-1, -2], [1, 2], labels=["position", "velocity"])


PICTURES = {
    "protect-craft": {"demo": protecting.flights},
    "protect-car": {"protect_report": protecting.report},
    "budgets": {"budgets": budgets.draw},
    "named-margins": {"limits": limits},
    "bicycle": {"bicycle": bicycle, "compare": compare},
    "pendulum-filter": {"inverted-pendulum": lambda: robot("inverted-pendulum")},
    "hopper-filter": {"hopper": lambda: robot("hopper")},
    "planar-quadrotor": {"quadrotor": quadrotor.flights, "episode": quadrotor.one_episode},
    "quadrotor13": {"quadrotor13": shipped.throws},
    "go1": {"go1": shipped.stances},
    "certified-c": {"replay": shipped.replayed},
    "risk": {"risk": rough.reliability},
    "crane": {"crane": crane, "crane_sweep": lambda: crane_sweep(trained("crane", 0)).plot()},
    "klotski": {"klotski": klotski},
}
"""By the table whose runs they show."""
