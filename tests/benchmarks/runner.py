"""Runs each row of each table over seeds, and prints medians and ranges as Markdown."""

import argparse
import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from tests.benchmarks import cumulative, games, how_to, overheads, safe_sets

TABLES = safe_sets.TABLES | games.TABLES | how_to.TABLES | cumulative.TABLES | overheads.TABLES


def timed(measure, row, seed):
    torch.set_num_threads(1)
    start = time.process_time()
    return measure(seed=seed, **row) | {"CPU seconds": (time.process_time() - start, ".0f")}


def cell(figures):
    values, style = [value for value, _ in figures], figures[0][1]
    median, low, high = (f"{pick(values):{style}}" for pick in (statistics.median, min, max))
    return median if low == high else f"{median} ({low} to {high})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}; by default all")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--rows", default="", metavar="REGEX", help="only rows that match, as in 'SafetySAC1P 64 '")
    args = parser.parse_args()
    if unknown := set(args.tables) - set(TABLES):
        parser.error(f"no table is named {', '.join(unknown)}; choose from {', '.join(TABLES)}")

    def wanted(row):
        return re.search(args.rows, " ".join(map(str, row.values())))

    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        jobs = {
            name: [
                (row, [pool.submit(timed, measure, row, seed) for seed in args.seeds]) for row in rows if wanted(row)
            ]
            for name, (measure, rows) in TABLES.items()
            if name in args.tables or not args.tables
        }
        for name, rows in jobs.items():
            for i, (row, futures) in enumerate(rows):
                runs = [future.result() for future in futures]
                if i == 0:
                    print(f"\n{name}\n\n| {' | '.join([*row, *runs[0]])} |\n{'|---' * (len(row) + len(runs[0]))}|")
                settings = [f"{value:,}" if isinstance(value, int) else value for value in row.values()]
                print(f"| {' | '.join(settings + [cell([run[key] for run in runs]) for key in runs[0]])} |", flush=True)
