"""Every shipped recipe, trained as `safety-sb3 train` does, and what its task has to show."""

import gymnasium as gym
import numpy as np
import onnxruntime

import safety_sb3 as s3
from tests.benchmarks import store
from tests.benchmarks.table import Table

UNSEEN = 1_000_000
"""Added to a seed, for starts that neither training nor its evaluations have drawn."""


def trained(recipe, seed):
    folder = store.path_of("run", recipe, seed)
    return s3.resume(folder) if folder.exists() else s3.train(recipe, folder, {"seed": seed})


def percent(share, digits=1):
    return 100 * float(share), f".{digits}f"


def minutes(run):
    return {"training, minutes": (run.metrics()["time/training_seconds"][-1] / 60, ".1f")}


def reference(recipe, seed):
    run = trained(recipe, seed)
    report = s3.evaluate(run.model(), run.make_env(2000), 10_000, UNSEEN + seed)
    return {"success %": percent(report.success_rate), "false safe %": percent(report.false_safe_rate, 2)} | minutes(
        run
    )


STARTS = {"standing, clear": {}, "moving, close": {"start_speed": 2, "clearance": 0}}


def bicycle(recipe, seed):
    run = trained(recipe, seed)
    model, figures = run.model(), []
    for starts, keywords in STARTS.items():
        env = s3.make_tensor_env("safety_sb3/Bicycle5D-v0", 2000, disturbance=model.n_players - 1, **keywords)
        report = s3.evaluate(model, env, 10_000, UNSEEN + seed, adversary="none")
        try:
            certificate = s3.certify(model, env, 0.01, 0.999, 2 * UNSEEN + seed, adversary="none", n_episodes=20_000)
            coverage = certificate.coverage
        except s3.CertificationError:
            coverage = 0
        columns = {
            "success %": percent(report.success_rate),
            "valued >= 0, %": percent(report.n_certified / report.n_episodes),
            "success of those, %": percent(1 - report.false_safe_rate),
            "certificate covers, %": percent(coverage),
        }
        figures.append(({"starts": starts}, columns | minutes(run)))
    return figures


def bicycle_attack(starts, recipe, seed):
    model = trained(recipe, seed).model()
    env = s3.make_tensor_env("safety_sb3/Bicycle5D-v0", 256, disturbance=1, **STARTS[starts])
    report = s3.best_response_attack(model, env, 1_500_000, 5000, seed).report
    return {"success %": percent(report.success_rate), "false safe %": percent(report.false_safe_rate)}


def drive(env_id, seed, n_episodes, session=None, accepts=lambda obs: True):
    """A uniformly random controller, behind an exported graph if there is one, with Gymnasium and onnxruntime alone."""
    envs, rng, falls, interventions, steps = [], np.random.default_rng(seed), 0, 0, 0
    for k in range(100 * n_episodes):
        env = envs.pop()[0] if envs and envs[-1][1] is None else gym.make(env_id)
        obs = env.reset(seed=UNSEEN * (seed + 1) + k)[0]
        envs.append((env, obs if accepts(obs) else None))
        if len(envs) == n_episodes and envs[-1][1] is not None:
            break
    space = envs[0][0].action_space
    while envs:
        actions = rng.uniform(space.low, space.high, (len(envs), *space.shape)).astype(np.float32)
        if session is not None:
            feed = {"obs": np.array([obs for _, obs in envs], np.float32), "action": actions}
            actions, _, intervened = session.run(None, feed)
            interventions += intervened.sum()
        results, steps = [(env, env.step(a)) for (env, _), a in zip(envs, actions, strict=True)], steps + len(envs)
        falls += sum(result[2] for _, result in results)
        envs = [(env, result[0]) for env, result in results if not (result[2] or result[3])]
    return falls, interventions / steps


ROBOTS = {"inverted-pendulum": (0.01, 0.99, 1200, 500)}
"""Epsilon, confidence, the starts of the proof, and the episodes of the test."""


def robot(recipe, seed):
    run, (epsilon, confidence, n_proof, n_test) = trained(recipe, seed), ROBOTS[recipe]
    model, rng, space = run.model(), np.random.default_rng(seed), run.model().action_space

    def random(obs):
        return rng.uniform(space.low, space.high, (len(obs), *space.shape))

    certificate = s3.certify(model, run.make_env(32), epsilon, confidence, seed, nominal=random, n_episodes=n_proof)
    s3.export_onnx(s3.ValueFilter(model, certificate=certificate), path := run.path / "filter.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    (alone, _), (filtered, rate) = (
        drive(run.recipe.env, seed, n_test, session, lambda obs: model.value(obs) >= certificate.threshold)
        for session in (None, onnxruntime.InferenceSession(path, options))
    )
    return {
        "certificate covers, %": percent(certificate.coverage, 0),
        "episodes": (n_test, "d"),
        "falls alone": (alone, "d"),
        "falls filtered": (filtered, "d"),
        "interventions, %": percent(rate, 0),
    } | minutes(run)


def crane_sweep(run):
    starts = [{"load_speed": speed} for speed in np.linspace(-1, 1, 100)]
    return s3.evaluate_starts(run.model(), run.make_env, starts)


def crane(recipe, seed):
    results = crane_sweep(run := trained(recipe, seed))
    return {
        "crashes": (int((~results.safe).sum()), "d"),
        "there for good within 60 s": (int((results.arrival <= 60).sum()), "d"),
        "latest arrival, s": (np.nanmax([*results.arrival, 0]), ".0f"),
        "least distance to an end, m": (results.lowest_margin.min(), ".2f"),
    } | minutes(run)


def klotski_steps(model, limit=300):
    """From every state, the steps that the deterministic controller needs; NaN if it never gets there."""
    from safety_sb3_tasks.puzzle import puzzle

    table = puzzle()
    states, obs = np.arange(len(table.depths)), table.corners.reshape(len(table.depths), -1).astype(np.float32)
    actions = model.predict(obs, deterministic=True, action_masks=table.successors != states[:, None])[0]
    steps = np.where(table.depths == 0, 0, np.nan)
    for _ in range(limit):
        steps = np.where(table.depths == 0, 0, steps[table.successors[states, actions]] + 1)
    return steps, table.depths


def klotski(recipe, seed):
    steps, depths = klotski_steps((run := trained(recipe, seed)).model())
    solved = ~np.isnan(steps)
    shares = [solved[(depths > 0) & (depths <= depth)].mean() for depth in range(1, depths.max() + 1)]
    return {
        "solved within depth 20, %": percent(shares[19]),
        "95% solved up to depth": (max((d + 1 for d, share in enumerate(shares) if share >= 0.95), default=0), "d"),
        "deepest solved": (int(depths[solved].max()), "d"),
        "all states, %": percent(shares[-1], 0),
        "steps from the classic start": (steps[0] if solved[0] else np.inf, ".0f"),
    } | minutes(run)


def rows(*recipes):
    return [{"recipe": recipe} for recipe in recipes]


TABLES = {
    "recipes": Table(reference, rows("double-integrator", "dubins", "air3d")),
    "bicycle": Table(bicycle, rows("bicycle", "bicycle-2p")),
    "bicycle-attack": Table(
        bicycle_attack, [{"starts": s} | row for s in STARTS for row in rows("bicycle", "bicycle-2p")]
    ),
    "pendulum-filter": Table(robot, rows("inverted-pendulum")),
    "crane": Table(crane, rows("crane")),
    "klotski": Table(klotski, rows("klotski")),
}
