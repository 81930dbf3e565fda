"""Worlds that change: a wall that is a parameter, a crowd, many robots, and rooms that are known through a lidar."""

import os
import statistics
import time
from functools import cache, partial
from itertools import product

import numpy as np
from matplotlib import animation, pyplot as plt
from matplotlib.collections import EllipseCollection

import safety_sb3 as s3
from safety_sb3_deploy import export_c, load_c
from safety_sb3_tasks.rooms import Rooms, roaming
from safety_sb3_tasks.swarm import ACCELERATION, DIAMETER, Pair, Swarm, cruising, each_neighbour
from tests import walls
from tests.benchmarks import store
from tests.benchmarks.table import Table

UNSEEN, SEEN, CROSSING = 10_000, 6, 300
LEARNED = {
    "wall": lambda seed: s3.protect(walls.track(256), walls.full_throttle, seed=seed),
    "pair": lambda seed: s3.protect(Pair().as_tensor_env(256, "cpu", 60), cruising, seed=seed),
    "rooms": lambda seed: s3.protect(Rooms().as_tensor_env(256, "cpu", 150), roaming, seed=seed),
}


def learned(name, seed):
    if not (file := store.path_of("changing", name, seed).with_suffix(".filter")).exists():
        LEARNED[name](seed).save(file)
    return s3.load_filter(file)


def measure_wall(seed):
    shield, folder, places = learned("wall", seed), store.path_of("wall in C", seed), np.linspace(*walls.RANGE, 501)
    proof = export_c(shield, folder, env=walls.track(256), nominal=walls.full_throttle, seed=seed, n_episodes=1024)

    def row(label, one):
        gaps, sample = places - np.array(walls.drive(one, places, steps=200)[0])[..., 0], one.certificate
        return {"filter": label}, {
            "least gap": (gaps.min(), ".3f"),
            "largest gap at rest": (gaps[-1].max(), ".3f"),
            "certified starts": (sample.n_certified, ","),
            "failed": (sample.n_failures, "d"),
            "bound, %": (100 * sample.failure_bound, ".2f"),
            "env steps to make": (shield.report.steps, ","),
        }

    return [row("Python", shield), row("C", load_c(folder, shield, certificate=proof))]


def combined(seed):
    return s3.combine([(learned("pair", seed), each_neighbour(SEEN))])


@cache
def by_hand(gain, clearance):
    """For each neighbour, the gap that full braking would leave."""
    os.environ["JAX_ENABLE_X64"] = "1"
    import jax
    import jax.numpy as jnp
    from cbfpy import CBF, CBFConfig

    class Config(CBFConfig):
        def f(self, z):
            return jnp.pad(z.reshape(SEEN, 4)[:, 2:], [(0, 0), (0, 2)]).ravel()

        def g(self, z):
            return jnp.tile(-jnp.eye(4, 2, -2), (SEEN, 1))

        def h_1(self, z):
            places, velocities = jnp.split(z.reshape(SEEN, 4), 2, 1)
            closing = -(places * velocities).sum(1) / (distance := jnp.linalg.norm(places, axis=1))
            return distance - DIAMETER - clearance - 0.1 * closing - jnp.maximum(closing, 0) ** 2 / (2 * ACCELERATION)

        def alpha(self, h):
            return gain * h

    cbf = CBF.from_config(Config(4 * SEEN, 2, [-ACCELERATION] * 2, [ACCELERATION] * 2))
    filtered = jax.jit(jax.vmap(cbf.safety_filter))
    return lambda obs: np.array(filtered(obs[:, 2:].astype(float), cruising(obs).astype(float)))


def walk(act, n, seed):
    """One robot crosses among 60 that drift and ignore it. Whether each episode failed, and the metres made before."""
    rng, crowd, (failed, score) = np.random.default_rng(seed), Swarm(robots=61), np.zeros((2, n))
    each = rng.uniform([2, -4, -0.3, -0.3, 0, 0], [16, 4, 0.3, 0.3, 0, 0], (n, 61, 6))
    each[:, 0] = 0, 0, 0, 0, 100, 0
    state, controls = each.reshape(n, -1), np.zeros((n, 61, 2))
    obs = crowd.observe(state)
    for _ in range(150):
        controls[:, 0] = act(obs)
        obs = crowd.observe(state := crowd.move(state, controls))
        failed = np.maximum(failed, np.linalg.norm(obs[:, 2:4], axis=1) < DIAMETER)
        score = np.where(failed, score, state[:, 0])
    return failed, score


def swap(act, n, seed, robots=32, steps=CROSSING):
    """The states of swarms in which every robot acts so."""
    swarm = Swarm(robots=robots)
    states = [swarm.start(np.random.default_rng(seed).random((n, swarm.state_dim)))]
    for _ in range(steps):
        controls = act(swarm.observe_all(states[-1]).reshape(n * robots, -1))
        states.append(swarm.move(states[-1], controls.reshape(n, robots, 2)))
    return states


def swapped(act, n, seed):
    """For each robot, whether it touched another, and whether it is at its goal in the end."""
    states, swarm = swap(act, n, seed), Swarm()
    return np.min([*map(swarm.gaps, states)], 0) < 0, swarm.arrived(states[-1])


def actors(play, n_tuning, seed):
    """The driver alone, behind the combination, and behind the best of eight barriers."""
    barriers = {one: by_hand(*one) for one in product((1, 2, 4, 8), (0.05, 0.15))}
    trials = {one: play(act, n_tuning, seed) for one, act in barriers.items()}
    best, shield = max(trials, key=lambda one: (-trials[one][0].sum(), trials[one][1].mean())), combined(seed)
    print(f"The best gain and clearance are {best}.")
    return {
        "none": cruising,
        "`combine`": lambda obs: shield(obs, cruising(obs))[0],
        "`cbfpy`, by hand": barriers[best],
    }


def measure_crowd(seed):
    played = {label: walk(act, 200, UNSEEN + seed) for label, act in actors(walk, 30, seed).items()}
    return [
        ({"filter": label}, {"collisions, %": (100 * failed.mean(), ".1f"), "metres made": (score.mean(), ".2f")})
        for label, (failed, score) in played.items()
    ]


def milliseconds(act, robots):
    """For all robots in one batch: the median processor time over the first 6 seconds of a crossing."""
    seconds = []

    def timed(obs):
        start, controls = time.process_time(), act(obs)
        seconds.append(time.process_time() - start)
        return controls

    swap(timed, 1, 0, robots, 60)
    return 1000 * statistics.median(seconds)


def measure_swarm(seed):
    def row(label, act):
        touched, arrived = swapped(act, 10, UNSEEN + seed)
        return {"filter": label}, {
            "crossings with a collision, of 10": (touched.any(1).sum(), "d"),
            "robots that collided, %": (100 * touched.mean(), ".1f"),
            "arrived, %": (100 * arrived.mean(), ".1f"),
            **{f"ms a step, {robots} robots": (milliseconds(act, robots), ".1f") for robots in (32, 320)},
        }

    return [row(*one) for one in actors(swapped, 2, seed).items()]


def certify_swarm(seed):
    env = Swarm(shield := combined(seed)).as_tensor_env(44, "cpu", CROSSING)
    print(proof := s3.certify(shield, env, 0.05, 0.99, seed, nominal=cruising, n_episodes=132))
    return {
        "crossings": (proof.n_certified, "d"),
        "with a collision": (proof.n_failures, "d"),
        "bound at 99% confidence, %": (100 * proof.failure_bound, ".1f"),
    }


def measure_rooms(seed):
    shield = learned("rooms", seed)
    report = s3.evaluate(shield, Rooms().as_tensor_env(250, "cpu", 150), 1000, UNSEEN + seed, nominal=roaming)
    print(shield.report)
    return {
        "collisions alone, %": (100 * (1 - report.safe_rate_alone), ".1f"),
        "filtered, %": (100 * (1 - report.safe_rate), ".1f"),
        "score alone": (report.task_return_alone, ".1f"),
        "filtered": (report.task_return, ".1f"),
        "rooms covered, %": (100 * shield.certificate.coverage, ".0f"),
        "env steps to make": (shield.report.steps, ","),
    }


def animate(path):
    """One crossing alone, and one filtered. A robot turns red when it touches another."""
    shield, swarm, (figure, axes) = combined(0), Swarm(), plt.subplots(1, 2, figsize=(7, 3.7), layout="constrained")
    panels = []
    for ax, title, act in zip(
        axes, ("Alone", "Filtered"), (cruising, lambda x: shield(x, cruising(x))[0]), strict=True
    ):
        states = np.concatenate(swap(act, 1, UNSEEN))
        discs = EllipseCollection(DIAMETER, DIAMETER, 0, units="xy", offset_transform=ax.transData)
        ax.set(title=title, xlim=(-7.2, 7.2), ylim=(-7.2, 7.2), aspect=1, xticks=[], yticks=[])
        panels.append((ax.add_collection(discs), states, np.minimum.accumulate(swarm.gaps(states)) < 0))

    def draw(step):
        for discs, states, touched in panels:
            discs.set(offsets=states[step].reshape(-1, 6)[:, :2], color=np.where(touched[step], "tab:red", "tab:blue"))

    animation.FuncAnimation(figure, draw, range(0, CROSSING, 3)).save(path, "pillow", fps=10, dpi=80)


ONCE = partial(Table, rows=[{}], seeds=(0,))
TABLES = {
    "wall": ONCE(measure_wall),
    "crowd": ONCE(measure_crowd),
    "swarm": ONCE(measure_swarm),
    "certified-swarm": ONCE(certify_swarm),
    "rooms": ONCE(measure_rooms),
}
