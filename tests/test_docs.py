"""The reference is complete, and each table has one place."""

import inspect
import re
import runpy
from pathlib import Path

import pytest
from stable_baselines3 import PPO

import safety_sb3 as s3
from tests.benchmarks.runner import TABLES

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("plugins/*/README.md")))


def is_ours(cls, name):
    """Whether a method is public, and not an override that its base class describes."""
    return name[0] != "_" and not any(name in vars(base) for base in cls.__mro__[1:])


@pytest.mark.parametrize("name", s3.__all__)
def test_every_public_name_is_in_the_reference_with_its_parameters(name):
    reference = "".join(page.read_text() for page in (ROOT / "docs" / "reference").glob("*.md"))
    assert f"::: safety_sb3.{name}\n" in reference
    public = getattr(s3, name)
    if inspect.isclass(public):
        functions = [
            (f, f.__doc__) for key, f in vars(public).items() if inspect.isfunction(f) and is_ours(public, key)
        ]
        functions += [(vars(public)["__init__"], public.__doc__)] if "__init__" in vars(public) else []
    else:
        functions = [(public, public.__doc__)] if inspect.isfunction(public) else []
    for function, docstring in functions:
        for parameter in inspect.signature(function).parameters.keys() - {"self"}:
            assert f"{parameter}:" in docstring, (function, parameter)


def test_the_reference_shows_no_inner_path():
    reference = "".join(page.read_text() for page in (ROOT / "docs" / "reference").glob("*.md"))
    owners = set(re.findall(r"^::: safety_sb3\.(\w+)\.", reference, re.MULTILINE))
    assert owners - set(s3.__all__) == {"backups", "envs", "sdf", "testing"}


def test_each_benchmark_table_has_one_place():
    markers = re.findall(r"^<!-- (\S+) -->\n\n\|", "".join(page.read_text() for page in PAGES), re.MULTILINE)
    rows = re.findall(r"^\| (`.*?`) \|", (ROOT / "tests/benchmarks/README.md").read_text(), re.MULTILINE)
    assert sorted(markers + re.findall(r"`(.*?)`", "".join(rows))) == sorted(TABLES)


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= 30_000


def test_a_learners_table_has_the_keywords_of_all_its_bases_with_their_real_defaults():
    table = runpy.run_path(str(ROOT / "docs" / "keyword_tables.py"))["table"]("PPO2P")
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*) \|$", table, re.MULTILINE))
    assert rows.keys() >= {"history", "use_leaderboard", "adaptive_lr", "num_slices", "terminal_type"}
    assert inspect.signature(PPO).parameters.keys() - rows.keys() == {"_init_setup_model"}
    assert rows["gamma"].endswith("`0.9`; for ReachAvoid `0.99`")
