"""What a second player and the league buy: success under a best-response attack."""

import time

import safety_sb3 as s3
from tests.benchmarks.safe_sets import STEPS
from tests.toys import PLANES

GAMES = {"Air3D": ("Safety", PLANES, 1.0)}


def timed_rounds(model):
    """Make the model add the CPU time of each round of its league to the list that is returned."""
    seconds, play = [], model._play_round

    def play_round(league):
        start = time.process_time()
        play(league)
        seconds.append(time.process_time() - start)

    model._play_round = play_round
    return seconds


def attacked(game, algorithm, players, seed):
    prefix, env_id, bound = GAMES[game]
    env = s3.make_tensor_env(env_id, 64, disturbance=0 if players == "1P" else bound)
    league = {"use_leaderboard": True} if "league" in players else {}
    model = s3.get_learner(f"{prefix}{algorithm}{players[:2]}")("MlpPolicy", env, seed=seed, **league)
    rounds, start = timed_rounds(model) if league else [], time.process_time()
    model.learn(STEPS[algorithm])
    training = time.process_time() - start
    arena = s3.make_tensor_env(env_id, 500, disturbance=bound)
    report = s3.best_response_attack(model, arena, 1_000_000, 4000, seed=1000 + seed).report
    return {
        "success, idle %": (100 * s3.evaluate(model, arena, 4000, 2000 + seed, adversary="none").success_rate, ".1f"),
        "success, attacked %": (100 * report.success_rate, ".1f"),
        "false safe, attacked %": (100 * report.false_safe_rate, ".1f"),
        "league's rounds, % of training": (100 * sum(rounds) / training, ".0f"),
    }


ROWS = [
    {"game": game, "algorithm": algorithm, "players": players}
    for game, algorithm in [("Air3D", "PPO"), ("Air3D", "SAC")]
    for players in ("1P", "2P", "2P with league")
]
TABLES = {"attack": (attacked, ROWS)}
