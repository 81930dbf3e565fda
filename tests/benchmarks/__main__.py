"""Measure the tables of docs/benchmarks.md: `python -m tests.benchmarks [TABLE ...]`."""

from tests.benchmarks.runner import main

if __name__ == "__main__":
    main()
