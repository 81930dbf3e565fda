"""Installed plugins, good and bad, each time in a fresh process."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


def offering(algorithm, hook="safety_sb3_algorithms", mark="@s3.hookimpl"):
    return f"import safety_sb3 as s3\n{mark}\ndef {hook}(): return [s3.AlgorithmSpec({algorithm!r}, 'far:Away')]\n"


GOOD = (
    offering("Good")
    + """
@s3.hookimpl
def safety_sb3_envs(): return [s3.EnvSpec("good/Env-v0", "far:Away")]
@s3.hookimpl
def safety_sb3_commands():
    return [s3.CommandSpec("greet", "good:greet", "Says hello."), s3.CommandSpec("lost", "far:Away")]
def greet(name: str, times: int = 1): print(name * times)
"""
)
BAD = {
    "crashes": (offering("Crashes") + "import absent", "ModuleNotFoundError: No module named 'absent'"),
    "exits": (offering("Exits") + "raise SystemExit(3)", "SystemExit: 3"),
    "raises": (offering("Raises") + "@s3.hookimpl\ndef safety_sb3_envs(): 1 / 0", "ZeroDivisionError"),
    "misspelt": (offering("Misspelt") + offering("X", "safety_sb3_mode"), "Did you mean 'safety_sb3_modes'"),
    "unmarked": (offering("Unmarked", mark=""), "not marked with @safety_sb3.hookimpl"),
    "asks": (offering("Asks").replace("()", "(config)"), "config"),
    "future": (offering("Future") + "SAFETY_SB3_API = 2", "targets plugin API 2"),
    "lawless": (offering("my_algorithm"), "breaks the naming law"),
    "usurper": (offering("SAC"), r"SAC1P is offered both by 'builtin' \(from safety-sb3\) and by 'usurper'"),
    "rival": (offering("Good"), r"Good1P is offered both by 'good' \(from dist-good\) and by 'rival'"),
    "empty": ("", "has no hook"),
}


@pytest.fixture
def run(tmp_path):
    for name, code in {"good": GOOD, **{name: code for name, (code, _) in BAD.items()}}.items():
        (info := tmp_path / f"dist_{name}-1.5.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: dist-{name}\nVersion: 1.5\n")
        (info / "entry_points.txt").write_text(f"[safety_sb3]\n{name} = {name}\n")
        (tmp_path / f"{name}.py").write_text(code)
    return lambda *args, **variables: python(*args, PYTHONPATH=str(tmp_path), **variables)


def python(*args, cwd=None, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "SAFETY_SB3_PLUGINS"}
    return subprocess.run([sys.executable, *args], env=inherited | variables, capture_output=True, text=True, cwd=cwd)


LIST = "import sys, safety_sb3 as s3; s3.list_learners(); print(*s3.list_learners(), 'torch' in sys.modules)"
CLI = ("-c", "from safety_sb3.cli import app; app()")


def test_each_bad_plugin_is_left_out_whole_with_one_warning(run):
    result = run("-W", "always", "-c", LIST)
    *names, imported_torch = result.stdout.split()
    assert ("SafetyGood1P" in names, "SafetySAC1P" in names, imported_torch) == (True, True, "False")
    for name, (_, cause) in BAD.items():
        (warning,) = re.findall(f"UserWarning: The safety_sb3 plugin '{name}'.*", result.stderr)
        assert re.search(cause, warning)
        assert f"Safety{name.title()}1P" not in names


@pytest.mark.parametrize(
    ("value", "loaded"), [("good", True), ("Dist_Good, builtin", True), ("", False), ("goood", False)]
)
def test_the_variable_limits_what_is_imported(run, value, loaded):
    result = run("-c", LIST, SAFETY_SB3_PLUGINS=value)
    assert len(result.stdout.split()) == 1 + 18 + 3 * loaded
    assert ("no such plugin" in result.stderr) if value == "goood" else not result.stderr


@pytest.mark.parametrize("first", ["import safety_sb3", "import good, safety_sb3; safety_sb3.list_learners()"])
def test_a_plugins_env_is_registered_whichever_is_imported_first(run, first):
    result = run("-c", f"{first}; import gymnasium; print(gymnasium.spec('good/Env-v0').id)", SAFETY_SB3_PLUGINS="good")
    assert (result.stdout, result.stderr) == ("good/Env-v0\n", "")


def test_an_unknown_learner_mentions_the_plugins_that_were_left_out(run):
    result = run("-c", "import safety_sb3 as s3; s3.get_learner('SafetyFuture1P')")
    assert re.search("ContractError: No learner.*'future'.*API 2", result.stderr)


def test_the_command_line(run):
    listed, plugins = run(*CLI, "list").stdout, run(*CLI, "plugins").stdout
    assert re.search(r"ReachAvoid +Good +1P +dist-good", listed)
    assert re.search(r"Safety +SAC +2P +built in", listed)
    assert "dist-good 1.5 (good)\n  algorithms: Good\n  envs: good/Env-v0\n  commands: greet, lost\n" in plugins
    assert "dist-future 1.5 (future)\n  LEFT OUT: It targets plugin API 2" in plugins
    assert "SafetyGood1P" in run(*CLI, "list", "--names").stdout.splitlines()
    assert re.search("greet +Says hello", run(*CLI, "--help").stdout)
    assert run(*CLI, "greet", "ho", "--times", "3").stdout == "hohoho\n"
    lost = run(*CLI, "lost", SAFETY_SB3_PLUGINS="good")
    assert (lost.returncode, "Reinstall dist-good" in lost.stderr, "Traceback" in lost.stderr) == (1, True, False)


def test_the_plugin_of_the_docs_page_installs_and_trains(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "plugins.md").read_text()
    files = re.findall(r'```\w+ title="(.+?)"\n(.*?)```', page, re.DOTALL)
    for name, content in files:
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(content)
    site = str(tmp_path / "site")
    offline = ("--no-index", "--no-deps", "--no-build-isolation")
    installed = python("-m", "pip", "install", *offline, "--target", site, str(tmp_path / "project"))
    assert installed.returncode == 0, installed.stderr
    tests = [f"project/{name}" for name, _ in files if name.startswith("tests/")]
    tested = python("-m", "pytest", "-q", *tests, cwd=tmp_path, PYTHONPATH=site, OMP_NUM_THREADS="1")
    assert "3 passed" in tested.stdout, tested.stdout + tested.stderr
