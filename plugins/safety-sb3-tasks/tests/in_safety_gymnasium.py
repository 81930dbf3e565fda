"""Plays an exported policy and its filter in the real Safety-Gymnasium, whose Python cannot import safety_sb3."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import safety_gymnasium

EPISODES = 32

given = json.loads(Path(sys.argv[1]).read_text())
policy, shield = (onnxruntime.InferenceSession(given[name]) for name in ("policy", "filter"))
env, totals = safety_gymnasium.make(given["task"]), np.zeros(2)
for seed in range(EPISODES):
    obs, is_over = env.reset(seed=seed)[0], False
    while not is_over:
        inputs = {"obs": np.float32([obs])}
        action = shield.run(["safe_action"], inputs | {"action": policy.run(["action"], inputs)[0]})[0]
        obs, reward, cost, *ends, _ = env.step(action[0])
        totals, is_over = totals + np.array([reward, cost]), any(ends)
(score, cost), (our_score, our_cost) = totals / EPISODES, given["ours"]
print(f"{given['task']}: return {score:.0f}, cost {cost:.2f}. In our env: {our_score:.0f} and {our_cost:.2f}.")
if abs(score - our_score) > 0.05 * abs(our_score) or abs(cost - our_cost) > 1 + our_cost:
    sys.exit("The two envs disagree.")
