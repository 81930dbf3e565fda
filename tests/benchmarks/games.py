"""What a second player and the league buy: success under a best-response attack."""

import time

import safety_sb3 as s3
from tests.benchmarks.models import STEPS, trained
from tests.benchmarks.table import Table
from tests.toys import PLANES


def with_league(algorithm, seed):
    """The model, and the share of its training that the league's rounds took."""
    cls = s3.get_learner(f"Safety{algorithm}2P")
    model = cls("MlpPolicy", s3.make_tensor_env(PLANES, 64), seed=seed, use_leaderboard=True)
    seconds, play = [], model._play_round

    def play_round(league):
        start = time.process_time()
        play(league)
        seconds.append(time.process_time() - start)

    model._play_round, start = play_round, time.process_time()
    return model.learn(STEPS[algorithm]), sum(seconds) / (time.process_time() - start)


def attacked(algorithm, players, seed):
    if players == "1P":
        calm = s3.make_tensor_env(PLANES, 64, disturbance=0)
        model, share = s3.get_learner(f"Safety{algorithm}1P")("MlpPolicy", calm, seed=seed).learn(STEPS[algorithm]), 0
    else:
        model, share = (trained("Air3D", algorithm, seed)[0], 0) if players == "2P" else with_league(algorithm, seed)
    arena = s3.make_tensor_env(PLANES, 500)
    report = s3.best_response_attack(model, arena, 500_000, 4000, seed=1000 + seed).report
    return {
        "success, idle %": (100 * s3.evaluate(model, arena, 4000, 2000 + seed, adversary="none").success_rate, ".1f"),
        "success, attacked %": (100 * report.success_rate, ".1f"),
        "false safe, attacked %": (100 * report.false_safe_rate, ".1f"),
        "league's rounds, % of training": (100 * share, ".0f"),
    }


ROWS = [{"algorithm": name, "players": players} for name in ("SAC",) for players in ("1P", "2P", "2P with league")]
TABLES = {"attack": Table(attacked, ROWS, (0,))}
