"""Ray clusters that listen on the loopback address only."""

import os
import secrets

from tests.experiments.plants import ROOT


def ray_environment():
    return os.environ | {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Ray lowers its workers' priority, and beside other tests they would starve.
        "RAY_worker_niceness": "0",
        "PYTHONPATH": str(ROOT),
    }
