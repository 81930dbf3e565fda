"""The pictures of the tasks' pages, from the runs of seed 0."""

import gymnasium as gym
import mujoco
import numpy as np
import onnxruntime
from matplotlib.figure import Figure

import safety_sb3 as s3
from safety_sb3_tasks.go1 import model_file
from tests.benchmarks import budgets, legs, protecting, quadrotor, rough, shipped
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


def on_legs(name):
    """One episode, alone and filtered: the moments up to the fall, and then the filtered one goes on."""
    is_hopper, dt, camera = name == "hopper", legs.ROBOTS[name][2], mujoco.MjvCamera()
    spec = mujoco.MjSpec.from_file(gym.make("Hopper-v5").unwrapped.fullpath if is_hopper else str(model_file()))
    if not is_hopper:
        spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[30, 30, 1], rgba=[0.85, 0.85, 0.85, 1])
    data, paths = mujoco.MjData(model := spec.compile()), {"alone": [], "filtered": []}
    model.vis.headlight.ambient = 0.5
    for path, shield in zip(paths.values(), (None, legs.protected(name, 0)), strict=True):
        keep = (lambda env: env.data.qpos) if is_hopper else (lambda env: env.state[:19])
        legs.episodes(name, shield, 1, 0, lambda env, path=path, keep=keep: path.append(keep(env).copy()))
    fall, last = (len(path) - 1 for path in paths.values())
    before = [max(fall - round(seconds / dt), 0) for seconds in (1.2, 0.8, 0.4, 0.2, 0)]
    camera.distance, camera.azimuth, camera.elevation = (2.6, 90, -10) if is_hopper else (1.3, 140, -15)
    with mujoco.Renderer(model, 240, 240) as renderer:

        def frame(label, step):
            data.qpos = paths[label][step]
            mujoco.mj_forward(model, data)
            camera.lookat = [*data.xpos[1, :2], 0.8 if is_hopper else 0.2]
            renderer.update_scene(data, camera)
            return f"{label}, {(step + 1) * dt:.1f} s", renderer.render()

        steps = {"alone": before, "filtered": [*before[::2], (fall + last) // 2, last]}
        return strips([[frame(label, step) for step in own] for label, own in steps.items()], (9, 4.1))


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
    "hopper": {"hopper": lambda: on_legs("hopper")},
    "walking-go1": {"walking-go1": lambda: on_legs("walking-go1")},
    "planar-quadrotor": {"quadrotor": quadrotor.flights, "episode": quadrotor.one_episode},
    "quadrotor13": {"quadrotor13": shipped.throws},
    "go1": {"go1": shipped.stances},
    "certified-c": {"replay": shipped.replayed},
    "risk": {"risk": rough.reliability},
    "crane": {"crane": crane, "crane_sweep": lambda: crane_sweep(trained("crane", 0)).plot()},
    "klotski": {"klotski": klotski},
}
"""By the table whose runs they show."""
