"""Measure the tables of docs/benchmarks.md: `python -m tests.benchmarks [TABLE ...]`."""

import os

if __name__ == "__main__":
    # MuJoCo chooses how it draws when it is imported.
    os.environ.setdefault("MUJOCO_GL", "egl")
    from tests.benchmarks.runner import main

    main()
