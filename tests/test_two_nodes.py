"""A certificate and a sweep on two local Ray nodes, one of which dies at work. The scenario is `main`, in a process."""

import os
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np

import safety_sb3 as s3
from safety_sb3.tensor_env import TensorWrapper
from tests.clusters import ray_environment
from tests.toys import CART, quick


class Trap(TensorWrapper):
    """On the doomed node, it says that it has begun, and waits there for the node's death."""

    def __init__(self, folder, num_envs):
        super().__init__(s3.make_tensor_env(CART, num_envs, max_episode_steps=10))
        self.folder = Path(folder)

    def step_tensor(self, actions):
        ray = sys.modules["ray"]
        if ray.is_initialized() and (self.folder / ray.get_runtime_context().get_node_id()).exists():
            (self.folder / "begun").touch()
            time.sleep(600)
        return super().step_tensor(actions)


def with_a_dying_node(cluster, folder, work):
    node, begun = cluster.add_node(num_cpus=1), folder / "begun"
    (folder / node.node_id).touch()

    def kill():
        while not begun.exists():
            time.sleep(0.05)
        cluster.remove_node(node, allow_graceful=False)

    (killer := threading.Thread(target=kill, daemon=True)).start()
    result = work()
    killer.join(30)
    begun.unlink()
    return result


def main(folder):
    import ray
    from ray.cluster_utils import Cluster

    from safety_sb3.cluster import on_this_machine

    shield = s3.BarrierFilter(quick("Safety", "SAC", s3.make_tensor_env(CART, 8)).learn(64))
    certify = partial(s3.certify, shield, partial(Trap, folder, 32), 0.6, 0.9, 0, nominal="random", n_episodes=640)
    alone = certify()
    recipe = {"learner": "SafetyPPO1P", "env": f"{__name__}:Trap", "env_kwargs": {"folder": str(folder)}, "steps": 256}
    recipe |= {"n_envs": 4, "hyperparameters": {"n_steps": 32}, "evaluation": {"episodes": 4}}
    quickly_dead = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
    with on_this_machine():
        head = {"num_cpus": 1, "include_dashboard": False, "_system_config": quickly_dead}
        cluster = Cluster(initialize_head=True, connect=True, head_node_args=head)
        assert with_a_dying_node(cluster, folder, partial(certify, workers=2)) == alone == certify(workers=1)
        assert 0 < alone.n_failures < alone.n_certified
        swept = with_a_dying_node(cluster, folder, partial(s3.sweep, recipe, folder / "sweep", seeds=[0, 1]))
        assert [(trial.status, trial.seeds) for trial in swept.trials] == [("finished", [0, 1])]
        assert np.sum([not node["Alive"] for node in ray.nodes()]) == 2
        assert {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}
        # At exit the nodes would go first, and a driver that loses its node exits with 1.
        ray.shutdown()
        cluster.shutdown()


def test_a_certificate_and_a_sweep_outlive_a_node(tmp_path):
    code = f"import pathlib, sys, {__name__} as scenario; scenario.main(pathlib.Path(sys.argv[1]))"
    arguments = [sys.executable, "-c", code, os.fspath(tmp_path)]
    result = subprocess.run(arguments, env=ray_environment(), capture_output=True, text=True, timeout=500, check=False)
    assert result.returncode == 0, result.stderr
