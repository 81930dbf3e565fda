"""What one run of the benchmarks computes once, and shares between its processes."""

import os
import pickle
import re
from pathlib import Path

FOLDER = "SAFETY_SB3_BENCHMARKS"
"""The environment variable that names the run's folder."""


def path_of(*key):
    return Path(os.environ[FOLDER]) / re.sub(r"\W+", "_", " ".join(map(str, key)))


def once(compute, *key):
    if not (path := path_of(*key)).exists():
        partial = path.with_name(f"{path.name}.{os.getpid()}")
        partial.write_bytes(pickle.dumps(compute()))
        partial.replace(path)
    return pickle.loads(path.read_bytes())
