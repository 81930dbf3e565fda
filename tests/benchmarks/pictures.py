"""The manual's pictures, from the runs of seed 0."""

import gymnasium as gym
import mujoco
from matplotlib.figure import Figure

from safety_sb3_tasks import trained_filter
from safety_sb3_tasks.go1 import model_file
from tests.benchmarks import legs, protecting, velocity


def strips(rows, size):
    """Rows of titled frames."""
    figure = Figure(figsize=size, layout="constrained")
    for axes, frames in zip(figure.subplots(len(rows), len(rows[0]), squeeze=False), rows, strict=True):
        for ax, (title, frame) in zip(axes, frames, strict=True):
            ax.imshow(frame)
            ax.set_title(title, fontsize=10)
            ax.axis("off")
    return figure


def on_legs(name):
    """One episode, alone and filtered: the moments up to the fall, and then the filtered one goes on."""
    is_hopper, dt, camera = name == "hopper", legs.ROBOTS[name][2], mujoco.MjvCamera()
    spec = mujoco.MjSpec.from_file(gym.make("Hopper-v5").unwrapped.fullpath if is_hopper else str(model_file()))
    if not is_hopper:
        spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[30, 30, 1], rgba=[0.85, 0.85, 0.85, 1])
    data, paths = mujoco.MjData(model := spec.compile()), {"alone": [], "filtered": []}
    model.vis.headlight.ambient = 0.5
    for path, shield in zip(paths.values(), (None, trained_filter(name)), strict=True):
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


PICTURES = {
    "protect-craft": {"demo": protecting.flights},
    "protect-car": {"protect_report": protecting.report},
    "hopper": {"hopper": lambda: on_legs("hopper")},
    "walking-go1": {"walking-go1": lambda: on_legs("walking-go1")},
    "velocity": {"velocity": velocity.draw_curves},
}
"""By the table whose runs they show."""
